"""Results as a chart: one panel for each concurrency, one bar for each server and workload."""

from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jackstay.bench.results import Cell, Results
from jackstay.bench.table import describe

_OUR_COLOURS = ["#0b6e99", "#5fb3d4", "#1b9e77"]
_PEER_COLOURS = ["#7d7d7d", "#c2b8a3", "#a98fb5", "#d9a066"]
_INK, _FAINT_INK = "#1f2328", "#59636e"
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.color": _INK,
    "text.parse_math": False,
    "figure.constrained_layout.h_pad": 0.12,
    "figure.constrained_layout.w_pad": 0.12,
    "svg.hashsalt": "jackstay",  # The same results give the same ids.
}


def draw_chart(results: Results, path: Path) -> None:
    ours, peers = cycle(_OUR_COLOURS), cycle(_PEER_COLOURS)
    colours = {name: next(peers if name in results.peers else ours) for name in results.servers}
    panels: dict[int, list[Cell]] = {}
    for cell in results.cells:
        panels.setdefault(cell.concurrency, []).append(cell)
    num_rows = len(results.cells) // len(panels) * (len(colours) + 1)
    with mpl.rc_context(_STYLE):
        size = (max(10, 5.2 * len(panels)), 2 + 0.22 * num_rows)
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle("Valid replies per second", x=0.01, ha="left", size=15, weight="bold")
        (row,) = figure.subplots(1, len(panels), squeeze=False, sharey=True)
        for axes, cells in zip(row, panels.values(), strict=True):
            _draw_panel(axes, cells, colours)
        row[0].invert_yaxis()
        handles, names = row[0].containers, list(colours)
        figure.legend(handles, names, loc="upper right", ncols=len(colours), frameon=False)
        footer = "\n".join(describe(summary) for summary in results.summaries if summary.is_guided)
        figure.supxlabel(footer, x=0.01, ha="left", size=9.5, color=_FAINT_INK)
        figure.savefig(path, dpi=160)


def _draw_panel(axes: Axes, cells: list[Cell], colours: dict[str, str]) -> None:
    stride = len(colours) + 1
    for offset, (name, colour) in enumerate(colours.items()):
        measurements = [cell.servers[name] for cell in cells]
        rates = [measurement.valid_per_s for measurement in measurements]
        positions = range(offset, stride * len(cells), stride)
        bars = axes.barh(positions, rates, height=0.86, color=colour)
        labels = [
            f"{m.valid_per_s:.2f}" + (f"  ({m.ratio:.1f}×)" if m.ratio else "")
            for m in measurements
        ]
        is_ours = any(measurement.ratio for measurement in measurements)
        axes.bar_label(bars, labels, padding=4, size=9, color=_INK if is_ours else _FAINT_INK)
    middles = [stride * at + (len(colours) - 1) / 2 for at in range(len(cells))]
    axes.set_yticks(middles, [cell.workload for cell in cells], size=11)
    axes.set_title(f"{cells[0].concurrency} in flight", loc="left", size=11, color=_FAINT_INK)
    axes.set_xticks([])
    axes.margins(x=0.28, y=0.02)
    axes.tick_params(length=0, pad=8)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color("#d0d7de")
