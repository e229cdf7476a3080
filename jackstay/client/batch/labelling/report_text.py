"""A report as plain text."""

from collections.abc import Iterable, Iterator

from jackstay.client.batch.labelling.metrics import FieldMetrics

_DOMINANT_SHARE = 0.9
_MIN_ROWS_TO_WARN = 10
_NUM_CONFUSIONS = 10
_KEPT_SHARES = (0.1, 0.25, 0.5, 0.75, 0.9, 1)
_LINE_WIDTH = 100


def describe_counts(fields: dict[str, FieldMetrics]) -> Iterator[str]:
    for pointer, field in fields.items():
        if not field.has_labels or not (total := field.counts.total()):
            continue
        unused = [(label, 0) for label in field.labels if label not in field.counts]
        counts = [f"{show(label)} {n:,}" for label, n in [*field.counts.most_common(), *unused]]
        yield from _wrap(f"{pointer[1:] or 'labels'}:", counts)
        ((label, count),) = field.counts.most_common(1)
        if (
            len(field.labels) != 1
            and _DOMINANT_SHARE * total <= count
            and total >= _MIN_ROWS_TO_WARN
        ):
            place = f" as their {pointer[1:]}" if pointer else ""
            remedies = "--examples" if pointer or not field.labels else "--examples or --calibrate"
            yield (
                f"warning: nearly all rows ({count:,} of {total:,}) got the one label {label!r}"
                f"{place}. Unless you expect that, the model is not doing the task: read some "
                f"rows, and try {remedies}"
            )


def describe_accuracy(fields: dict[str, FieldMetrics]) -> Iterator[str]:
    for pointer, field in fields.items():
        if not field.num_judged:
            continue
        score = f"{_percent(field.accuracy)} ({field.num_right:,} of {field.num_judged:,} rows)"
        yield f"\naccuracy of {pointer[1:]}: {score}" if pointer else f"accuracy: {score}"
        if field.has_labels:
            yield from _describe_labels(field)
        yield from _describe_cutoffs(field)


def show(label: str) -> str:
    """A cell may hold line breaks and a terminal's escape codes."""
    return (label if label.isprintable() else repr(label)) or "(none)"


def _describe_labels(field: FieldMetrics) -> Iterator[str]:
    scores = field.label_scores
    if strangers := [
        label for label in scores if field.labels and label and label not in field.labels
    ]:
        yield f"the guide lacks {len(strangers):,} of the gold labels, such as {strangers[0]!r}"
    yield from _table(
        ("precision", "recall", "rows", "label"),
        (
            (_percent(score.precision), _percent(score.recall), f"{score.num_gold:,}", show(label))
            for label, score in scores.items()
        ),
    )
    mistakes = [(pair, n) for pair, n in field.confusion.most_common() if pair[0] != pair[1]]
    yield from _table(
        ("rows", "commonest confusions (gold -> output)"),
        (
            (f"{count:,}", f"{show(gold)} -> {show(given)}")
            for (gold, given), count in mistakes[:_NUM_CONFUSIONS]
        ),
    )


def _describe_cutoffs(field: FieldMetrics) -> Iterator[str]:
    if not (cutoffs := field.cutoffs):
        return
    chosen = [
        next((each for each in cutoffs if each.share >= s), cutoffs[-1]) for s in _KEPT_SHARES
    ]
    yield from _table(
        ("rows kept", "accuracy", "confidence at least"),
        (
            (_percent(each.share), _percent(each.accuracy), f"{each.confidence:.4f}")
            for each in dict.fromkeys(chosen)
        ),
    )


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    """Numbers to the right, and the last column as it is. Without rows, nothing."""
    if len(lines := [header, *rows]) == 1:
        return
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    yield ""
    for *numbers, last in lines:
        yield "  ".join(["", *map(str.rjust, numbers, widths), last])


def _wrap(line: str, items: list[str]) -> Iterator[str]:
    """Unlike `textwrap`, it breaks no label that has spaces."""
    for item in items:
        if len(line) + len(item) + 2 > _LINE_WIDTH:
            yield line
            line = " "
        line += f" {item},"
    yield line.removesuffix(",")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
