"""A report as a chart: for each field, its confusion matrix and its accuracy by confidence."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jackstay.client.batch.labelling.metrics import FieldMetrics
from jackstay.client.batch.labelling.report import Report
from jackstay.client.batch.labelling.report_text import show
from jackstay.client.batch.private_files import open_binary
from jackstay.errors import RequestError, SetupError
from jackstay.extras import require_packages

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_FIELDS = 8
_MAX_LABELS = 80
_MAX_LABEL_CHARS = 36
_COLOUR = "#0b6e99"
_STYLE: dict[Any, Any] = {"font.size": 10, "text.parse_math": False, "axes.titlelocation": "left"}


def check_chart_name(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise RequestError(f"cannot draw a chart in {path}: name a .png, .svg or .pdf file")
    require_packages(["matplotlib"], "chart", "--chart")


def draw_chart(report: Report, path: Path, *, private: bool) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    judged = [(at, field) for at, field in report.fields.items() if field.num_judged][:_MAX_FIELDS]
    if not judged:
        raise RequestError(f"no row so far has a right answer, so {path} was not drawn")
    labels = [_choose_labels(field) for _, field in judged]
    heights_in = [max(4.5, 2.5 + 0.18 * len(each)) for each in labels]
    with mpl.rc_context(_STYLE):
        widths_in = [max(heights_in) + 0.5, 5.5]
        figure = Figure(figsize=(sum(widths_in), sum(heights_in)), layout="constrained")
        grid = figure.subplots(
            len(judged), 2, squeeze=False, width_ratios=widths_in, height_ratios=heights_in
        )
        for (pointer, field), names, (left, right) in zip(judged, labels, grid, strict=True):
            name = pointer[1:] or "output"
            left.set_title(
                f"{name}: {field.accuracy:.1%} of {field.num_judged:,} rows right",
                weight="bold",
            )
            _draw_confusion(left, field, names)
            _draw_curve(right, field)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_binary(path, "wb", private=private) as file:
                figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error}") from None


def _choose_labels(field: FieldMetrics) -> list[str]:
    """In alphabetical order. Of very many, those that are missed most often."""
    scores = field.label_scores if field.has_labels else {}
    by_misses = sorted(scores, key=lambda at: field.confusion[at, at] - scores[at].num_gold)
    return sorted(by_misses[:_MAX_LABELS])


def _draw_confusion(axes: "Axes", field: FieldMetrics, labels: list[str]) -> None:
    if not labels:
        _leave_empty(axes, "no fixed labels, so no confusion matrix")
        return
    counts = np.array([[field.confusion[gold, given] for given in labels] for gold in labels])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    size = 10 if len(labels) <= 12 else 7
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", size=size, c=colour)
    names = [show(label)[:_MAX_LABEL_CHARS] for label in labels]
    axes.set_xticks(
        range(len(names)), names, size=size, rotation=60, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(range(len(names)), names, size=size)
    axes.set(xlabel="output", ylabel="gold", anchor="N")


def _draw_curve(axes: "Axes", field: FieldMetrics) -> None:
    if not (cutoffs := field.cutoffs):
        _leave_empty(axes, "the server gave no confidence")
        return
    confidences, shares, accuracies = 100 * np.array(cutoffs).T
    axes.plot(confidences / 100, accuracies, ".-", c=_COLOUR, ms=3, label="accuracy of rows kept")
    axes.plot(confidences / 100, shares, ".--", c="#7d7d7d", ms=3, label="rows kept")
    axes.set(xlabel="keep rows with at least this confidence", ylabel="%", ylim=(0, 102))
    axes.set(title="Accuracy by confidence", box_aspect=0.8, anchor="N")
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)


def _leave_empty(axes: "Axes", reason: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, reason, ha="center", color="#59636e", transform=axes.transAxes)
