"""A sheet of an Excel or OpenDocument workbook."""

from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from jackstay.client.batch.inputs.header import (
    NUM_SAMPLE_LINES,
    Merit,
    Record,
    describe_skipped_title,
    name_columns,
    rate_headers,
)
from jackstay.client.batch.inputs.row import Row
from jackstay.client.batch.values import to_json_types, to_text
from jackstay.errors import RequestError

_MAX_EXACT_INTEGER = 2**53


def read_workbook(file: IO[bytes], wanted: set[str], notes: list[str]) -> Iterator[Row]:
    """The rows of the first visible sheet among those that name the most wanted columns."""
    try:
        workbook = CalamineWorkbook.from_filelike(file)
        sheets = [
            workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
            for sheet in workbook.sheets_metadata
            if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        ]
    except CalamineError as error:
        raise RequestError(f"not a workbook that can be read: {error}") from None
    found = [(*best, sheet) for sheet in sheets if (best := _find_header(sheet, wanted))]
    if not found:
        return
    _, header, sheet = max(found, key=lambda each: each[0].num_wanted)
    if len(found) > 1:
        notes.append(f"only the sheet {sheet.name!r} is read, of {len(found)} that hold data")
    columns = name_columns(header.cells)
    for start, cells in _filled_rows(sheet):
        if start > header.start:
            yield Row(start + 1, dict(zip(columns, cells, strict=True)), unit="sheet row")
        elif start < header.start and (note := _title_note(header)) not in notes:
            notes.append(note)


def _title_note(header: Record) -> str:
    return describe_skipped_title(f"sheet row {header.start + 1}")


def _find_header(sheet: CalamineSheet, wanted: set[str]) -> tuple[Merit, Record] | None:
    records: list[Record] = []
    for start, cells in islice(_filled_rows(sheet), NUM_SAMPLE_LINES):
        follows_gap = bool(records) and records[-1].start < start - 1
        records.append(Record(start, list(map(to_text, cells)), follows_gap))
    return max(rate_headers(records, wanted), key=lambda rated: rated[0], default=None)


def _filled_rows(sheet: CalamineSheet) -> Iterator[tuple[int, list[Any]]]:
    """Each row that is not empty, with the number of rows above it."""
    if sheet.start is None:
        return
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for start, row in enumerate(rows):
        cells = list(map(_read_cell, row))
        if any(to_text(cell).strip() for cell in cells):
            yield start, cells


def _read_cell(cell: Any) -> Any:
    if isinstance(cell, CellError):
        return cell.value
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= _MAX_EXACT_INTEGER:
        return int(cell)  # A workbook stores every number as a float.
    return to_json_types(cell)
