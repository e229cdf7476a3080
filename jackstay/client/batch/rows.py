"""Reading JSONL and CSV as people save them. An unclear row is reported, never guessed at."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jackstay.client.batch.template import fold
from jackstay.errors import RequestError

MAX_ROW_CHARS = 16 * 2**20

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
"""For a file of one column: a spreadsheet that saves with `;` puts no quotes around a comma."""
_NUM_HEAD_LINES = 60
_MAX_TITLE_ROWS = 20


class Row(NamedTuple):
    line: int
    content: Any
    """A dict of columns. In a row with a problem, whatever could be read."""
    problem: str | None = None


def read_rows(path: Path, wanted_columns: Iterable[str], notes: list[str]) -> Iterator[Row]:
    """The rows that are not empty. `wanted_columns` tell a CSV's header from a title above it.

    What the user should know about how the file was read is added to `notes`.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = _bounded_lines(file)
            head = _read_head(lines)
            if _is_json(path, head):
                yield from _json_rows(chain(head, lines))
            else:
                yield from _csv_rows(head, lines, set(map(fold, wanted_columns)), notes)
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not UTF-8 text: save it as CSV UTF-8 or as JSONL") from None
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    except RequestError as error:
        raise RequestError(f"{path}: {error}") from None


def _bounded_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise RequestError(f"line {number} is longer than {MAX_ROW_CHARS:,} characters")
        yield line


def _read_head(lines: Iterator[str]) -> list[str]:
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    return [*head, *islice(lines, _NUM_HEAD_LINES)]


def _is_json(path: Path, head: list[str]) -> bool:
    if (suffix := path.suffix.lower()) in (".csv", ".tsv"):
        return False
    return suffix in (".jsonl", ".ndjson", ".json") or "".join(head).lstrip().startswith("{")


def _json_rows(lines: Iterable[str]) -> Iterator[Row]:
    is_first = True
    for number, line in enumerate(lines, 1):
        # Files that were joined with `cat` have a byte order mark at each seam.
        if not (text := line.removeprefix("\ufeff").strip()):
            continue
        if is_first and (text == "{" or text.startswith("[")):
            raise RequestError(
                "JSONL has one object on each line, with no array around them: "
                "convert with jq -c '.[]' for an array, or jq -c . for indented objects"
            )
        is_first = False
        try:
            content = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            yield Row(number, text, f"not valid JSON: {error}")
        else:
            yield Row(number, content, None if isinstance(content, dict) else "not a JSON object")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {_most_repeated(key for key, _ in pairs)!r} is there twice")
    return content


def _finite(text: str) -> float:
    if abs(number := float(text)) == float("inf"):
        raise ValueError(f"{text} is out of range")
    return number


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys,
    parse_float=_finite,
    parse_constant=lambda text: None if text == "NaN" else _finite(text),  # pandas' missing value
)


class _Layout(NamedTuple):
    delimiter: str
    num_title_lines: int
    is_spaced: bool
    """Whether a space follows each delimiter, as in `id, text`."""


def _csv_rows(
    head: list[str], rest: Iterator[str], wanted: set[str], notes: list[str]
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    if (layout := _find_layout(head, wanted)) is None:
        return
    if not all(map(_is_blank, head[: layout.num_title_lines])):
        notes.append(f"line {layout.num_title_lines + 1} is the header; what is above is skipped")
    reader = csv.reader(
        chain(head[layout.num_title_lines :], rest),
        delimiter=layout.delimiter,
        skipinitialspace=layout.is_spaced,
        strict=True,
    )
    line = layout.num_title_lines + 1
    columns: list[str] = []
    try:
        for cells in reader:
            if not columns:
                columns = _column_names(cells)
            elif any(map(str.strip, cells)):
                yield _csv_row(line, cells, columns)
            line = layout.num_title_lines + reader.line_num + 1
    except csv.Error as error:
        raise RequestError(
            f"the row that starts on line {line} has a stray or unclosed quote ({error}): "
            'put the cell in quotes, and write each quote inside it as ""'
        ) from None


def _csv_row(line: int, cells: list[str], columns: list[str]) -> Row:
    if len(cells) < len(columns) or any(map(str.strip, cells[len(columns) :])):
        problem = (
            f"the header has {len(columns)} cells and this row has {len(cells)}; "
            "a cell that holds the delimiter or a line break must be in quotes"
        )
        return Row(line, cells, problem)
    return Row(line, dict(zip(columns, cells, strict=False)))


def _column_names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    if len(set(names)) < len(names):
        raise RequestError(f"the header names {_most_repeated(names)!r} twice: rename one of them")
    return names


def _find_layout(head: list[str], wanted: set[str]) -> _Layout | None:
    """The delimiter and the row that make the best header; among equals, the first."""
    candidates = []
    for delimiter in _DELIMITERS:
        records = _sample_records(head, delimiter)
        widest_above = 0
        for position, (start, cells) in enumerate(records[:_MAX_TITLE_ROWS]):
            num_filled = sum(1 for cell in cells if cell.strip())
            num_wanted = len(wanted & set(map(fold, cells)))
            follows_gap = start > 0 and _is_blank(head[start - 1])
            if 1 < widest_above >= num_filled and num_wanted < 2 and not follows_gap:
                continue  # What is above is no title, so this is data.
            widest_above = num_filled
            below = [len(other) for _, other in records[position + 1 :]]
            merit = (
                num_wanted,
                2 * below.count(len(cells)) >= len(below) > 0,
                any(map(str.strip, cells[1:])),  # A title fills the first cell alone.
                -start,
            )
            is_spaced = f"{delimiter} " in head[start]
            separator = delimiter if len(cells) > 1 else _NO_DELIMITER
            candidates.append((merit, _Layout(separator, start, is_spaced)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _sample_records(head: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The records that are not empty, each with the number of lines before it."""
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    records, start = [], 0
    with suppress(csv.Error):
        for cells in reader:
            if not _is_blank("".join(cells)):
                records.append((start, cells))
            start = reader.line_num
    return records


def _is_blank(line: str) -> bool:
    return not line.strip(f"{_DELIMITERS} \r\n")


def _most_repeated(names: Iterable[str]) -> str:
    return Counter(names).most_common(1)[0][0]
