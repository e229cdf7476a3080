"""Results for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from jackstay.bench.results import Measurement, Results, Summary

_HEADINGS = [
    "in\nflight",
    "valid\nper s",
    "ratio",
    "valid",
    "tokens\nper reply",
    "first\ntoken ms",
    "p50\nms",
    "p90\nms",
    "p99\nms",
]


def print_results(results: Results) -> None:
    # Wide enough for any name: a figure is never cut to fit a terminal.
    console = Console(width=1000, markup=False, highlight=False, emoji=False)
    figures = [Column(heading, justify="right") for heading in _HEADINGS]
    table = Table(
        "workload", "server", *figures, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1)
    )
    for cell in results.cells:
        for name, measurement in cell.servers.items():
            table.add_row(cell.workload, name, str(cell.concurrency), *_figures(measurement))
        table.add_section()
    console.print(table)
    for line in _notes(results):
        console.print(line)


def describe(summary: Summary) -> str:
    cells = f"{summary.num_cells} {'guided' if summary.is_guided else 'unguided'} cell"
    return (
        f"{summary.server}: {summary.geometric_mean:.2f}× the best rival, as the geometric mean "
        f"of {cells}{'s' * (summary.num_cells > 1)} (lowest {summary.lowest:.2f}×)"
    )


def _figures(m: Measurement) -> list[str]:
    first, latency = m.first_token_s, m.latency_s
    seconds = [first.p50 if first else None]
    seconds += [latency.p50, latency.p90, latency.p99] if latency else [None] * 3
    return [
        f"{m.valid_per_s:.2f}",
        "" if m.ratio is None else f"{m.ratio:.2f}×",
        f"{round(m.valid_share * m.num_requests)}/{m.num_requests}",
        f"{m.tokens_per_reply:.1f}" if m.tokens_per_reply else "",
        *("" if value is None else f"{value * 1000:.0f}" for value in seconds),
    ]


def _notes(results: Results) -> list[str]:
    faults = [
        f"{name}, {cell.workload} at {cell.concurrency}: {count} not valid: {fault}"
        for cell in results.cells
        for name, measurement in cell.servers.items()
        for fault, count in list(measurement.faults.items())[:3]
    ]
    calls = [
        f"{c.server}, {c.workload}: {c.num_right} of {c.num_calls} calls right "
        f"({c.num_right / c.num_calls:.1%})"
        for c in results.right_calls
    ]
    return [*faults, *calls, *map(describe, results.summaries)]
