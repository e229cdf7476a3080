"""Finding a table's header below any title, and naming its columns."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from jackstay.client.batch.template import fold
from jackstay.errors import RequestError

NUM_SAMPLE_LINES = 60

_MAX_TITLE_ROWS = 20


class Record(NamedTuple):
    start: int
    """How many lines come before it."""
    cells: list[str]
    follows_gap: bool


class Merit(NamedTuple):
    """How much a record looks like the header. The fields are in order of importance."""

    num_wanted: int
    fits_rows_below: bool
    fills_later_cells: bool
    """A title fills the first cell alone."""
    earliness: int


def rate_headers(records: list[Record], wanted: set[str]) -> Iterator[tuple[Merit, Record]]:
    """Those of a table's first records that could be its header. None of `records` is empty."""
    widest_above = 0
    for position, record in enumerate(records[:_MAX_TITLE_ROWS]):
        cells = record.cells
        num_filled = sum(1 for cell in cells if cell.strip())
        num_wanted = len(wanted & set(map(fold, cells)))
        if 1 < widest_above >= num_filled and num_wanted < 2 and not record.follows_gap:
            continue  # The row above is too wide for a title, so this one is data.
        widest_above = num_filled
        widths_below = [len(other.cells) for other in records[position + 1 :]]
        fits = 2 * widths_below.count(len(cells)) >= len(widths_below) > 0
        yield Merit(num_wanted, fits, any(map(str.strip, cells[1:])), -record.start), record


def name_columns(cells: list[str]) -> list[str]:
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise RequestError(f"the header names {name!r} twice: rename one of them")
    return names


def describe_skipped_title(place: str) -> str:
    return f"{place} is the header; what is above is skipped"
