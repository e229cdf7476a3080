"""CSV and TSV: finding the delimiter, the header and whether quotes enclose cells."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, islice
from typing import Literal, NamedTuple, TextIO

from jackstay.client.batch.inputs.header import (
    NUM_SAMPLE_LINES,
    Record,
    describe_skipped_title,
    name_columns,
    rate_headers,
)
from jackstay.client.batch.inputs.lines import read_lines
from jackstay.client.batch.inputs.row import MAX_ROW_CHARS, Row
from jackstay.errors import RequestError

Quoting = Literal["auto", "quoted", "plain"]
"""Whether a TSV's quotes enclose cells, as Excel writes them, or are plain text."""

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
"""For a file of one column: a spreadsheet that saves with `;` puts no quotes around a comma."""
_TSV_CELL = r'(?: *"(?:[^"]++|"")*+"|[^"\t]*+)'
_STRICT_TSV_RECORD = re.compile(rf"{_TSV_CELL}(?:\t{_TSV_CELL})*+[\r\n]*")


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    num_title_lines: int
    is_spaced: bool
    """Whether a space follows each delimiter, as in `id, text`."""
    is_quoted: bool = True


class _QuotingError(RequestError):
    pass


class _Shape(NamedTuple):
    """What reading a whole file in one way gives."""

    num_rows: int
    is_rectangular: bool
    has_stray_quote: bool
    first_joined_line: int | None
    """Where the first row that spans several lines starts."""


def read_delimited(
    file: TextIO, wanted: set[str], notes: list[str], quoting: Quoting, *, is_named_tsv: bool
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    head = _read_head(file)
    if (layout := _find_layout(head, wanted)) is None:
        return
    if not all(map(_is_blank, head[: layout.num_title_lines])):
        notes.append(describe_skipped_title(f"line {layout.num_title_lines + 1}"))
    if layout.delimiter == "\t" or (is_named_tsv and layout.delimiter == _NO_DELIMITER):
        is_quoted = _is_quoted_tsv(file, layout) if quoting == "auto" else quoting == "quoted"
        layout = replace(layout, is_quoted=is_quoted)
    for row, _ in _parse(file, layout):
        yield row


def _is_quoted_tsv(file: TextIO, layout: _Layout) -> bool:
    """Spreadsheets quote a TSV's cells and most programs do not, so the whole file decides."""
    try:
        quoted = _measure(file, layout)
    except _QuotingError:
        return False
    if not quoted.has_stray_quote and quoted.first_joined_line is None:
        return True
    plain = _measure(file, replace(layout, is_quoted=False))
    if quoted.has_stray_quote:
        return quoted.is_rectangular and not plain.is_rectangular
    if quoted.is_rectangular and plain.is_rectangular and quoted.num_rows != plain.num_rows:
        raise RequestError(
            f"the quote on line {quoted.first_joined_line} may open a cell of several lines "
            f"({quoted.num_rows:,} rows in all) or be plain text ({plain.num_rows:,} rows): "
            "say which with --quoting quoted or --quoting plain"
        )
    return True


def _measure(file: TextIO, layout: _Layout) -> _Shape:
    num_rows, is_rectangular, has_stray_quote, first_joined_line = 0, True, False, None
    for row, lines in _parse(file, layout):
        num_rows += 1
        is_rectangular &= row.problem is None
        has_stray_quote |= not _STRICT_TSV_RECORD.fullmatch("".join(lines))
        if len(lines) > 1:
            first_joined_line = first_joined_line or row.number
    return _Shape(num_rows, is_rectangular, has_stray_quote, first_joined_line)


def _parse(file: TextIO, layout: _Layout) -> Iterator[tuple[Row, list[str]]]:
    """Each row below the header, with the lines that it was read from."""
    lines: list[str] = []

    def feed() -> Iterator[str]:
        for line in islice(read_lines(file), layout.num_title_lines, None):
            lines.append(line)
            yield line

    reader = csv.reader(
        feed(),
        delimiter=layout.delimiter,
        skipinitialspace=layout.is_spaced,
        quoting=csv.QUOTE_MINIMAL if layout.is_quoted else csv.QUOTE_NONE,
        strict=True,
    )
    number = layout.num_title_lines + 1
    columns: list[str] = []
    try:
        for cells in reader:
            if not columns:
                columns = name_columns(_drop_last_blanks(cells))
            elif any(map(str.strip, cells)):
                yield _make_row(number, cells, columns), lines
            number += len(lines)
            lines = []
    except csv.Error as error:
        raise _QuotingError(
            f"the row that starts on line {number} has a stray or unclosed quote ({error}): "
            'put the cell in quotes, and write each quote inside it as ""'
        ) from None


def _make_row(number: int, cells: list[str], columns: list[str]) -> Row:
    if len(cells) < len(columns) or any(map(str.strip, cells[len(columns) :])):
        problem = (
            f"the header has {len(columns)} cells and this row has {len(cells)}; "
            "a cell that holds the delimiter or a line break must be in quotes"
        )
        return Row(number, cells, problem)
    return Row(number, dict(zip(columns, cells, strict=False)))


def _drop_last_blanks(cells: list[str]) -> list[str]:
    return list(dropwhile(lambda cell: not cell.strip(), reversed(cells)))[::-1] or cells


def _read_head(file: TextIO) -> list[str]:
    """The first lines, not counting the blank ones that the file starts with."""
    lines, head = read_lines(file), []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    return [*head, *islice(lines, NUM_SAMPLE_LINES)]


def _find_layout(head: list[str], wanted: set[str]) -> _Layout | None:
    """The delimiter and the row that make the best header; among equals, the first."""
    candidates = []
    for delimiter in _DELIMITERS:
        for merit, header in rate_headers(_sample_records(head, delimiter), wanted):
            is_spaced = f"{delimiter} " in head[header.start]
            separator = delimiter if len(header.cells) > 1 else _NO_DELIMITER
            candidates.append((merit, _Layout(separator, header.start, is_spaced)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _sample_records(head: list[str], delimiter: str) -> list[Record]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    records, start = [], 0
    with suppress(csv.Error):
        for cells in reader:
            if not _is_blank("".join(cells)):
                records.append(Record(start, cells, start > 0 and _is_blank(head[start - 1])))
            start = reader.line_num
    return records


def _is_blank(line: str) -> bool:
    return not line.strip(f"{_DELIMITERS} \r\n")
