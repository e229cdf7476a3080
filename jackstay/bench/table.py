"""Results for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from jackstay.bench.results import Answers, Measurement, Results, Summary
from jackstay.bench.schedule import MIN_CELL_ROWS

_HEADINGS = [
    "in\nflight",
    "valid\nper s",
    "ratio",
    "valid",
    "right",
    "distinct",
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
        "" if m.num_right is None else str(m.num_right),
        str(m.num_distinct),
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
    few = [
        f"{cell.workload} at {cell.concurrency}: only {count} requests, too few to publish"
        for cell in results.cells
        if (count := min(m.num_requests for m in cell.servers.values())) < MIN_CELL_ROWS
    ]
    return [
        *faults,
        *few,
        *map(_describe_answers, results.answers),
        *map(describe, results.summaries),
    ]


def _describe_answers(answers: Answers) -> str:
    parts = [f"{answers.num_distinct} distinct of {answers.num_replies} replies"]
    if answers.num_graded:
        share = answers.num_right / answers.num_graded
        parts.insert(0, f"{answers.num_right} of {answers.num_graded} right ({share:.1%})")
    if answers.is_monotonous:
        parts.append("NEARLY ALL THE SAME, so the rate says little of real work")
    return f"{answers.server}, {answers.workload}: {', '.join(parts)}"
