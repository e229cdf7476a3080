"""A batch's results as lines of bytes: JSONL, or CSV that a spreadsheet reads as text."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jackstay.client.batch.columns import Columns
from jackstay.client.batch.parquet import is_parquet, require_pyarrow
from jackstay.client.batch.results import Result
from jackstay.client.batch.values import to_json
from jackstay.errors import RequestError

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OTHER_SUFFIXES = (".xlsx", ".xls", ".ods", ".gz", ".zip")
# JSON may hold these as they are, but some readers end a line at them.
_LINE_SEPARATORS = re.compile("[\x85\u2028\u2029]")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


class JsonLines:
    header = b""

    def encode(self, result: Result) -> bytes:
        fields = {"index": str(result.index), "input": to_json(result.input)}
        if answer := result.answer:
            fields["output"] = answer.output_json
            fields |= {name: to_json(value) for name, value in answer.details.items()}
        else:
            fields["error"] = to_json(result.error)
        text = ", ".join(f'"{name}": {value}' for name, value in fields.items())
        escaped = _LINE_SEPARATORS.sub(lambda at: f"\\u{ord(at[0]):04x}", text)
        return _to_bytes(f"{{{escaped}}}\n")


class Table:
    def __init__(self, delimiter: str, columns: Columns) -> None:
        self._delimiter = delimiter
        self._columns = columns
        # Without the byte order mark, Excel reads UTF-8 as a legacy code page.
        self.header = "\ufeff".encode() + self._line(columns.names)

    def encode(self, result: Result) -> bytes:
        return self._line(self._columns.cells(result))

    def _line(self, values: Iterable[Any]) -> bytes:
        line = io.StringIO()
        # Quoted, a cell stays whole in a spreadsheet that expects another delimiter.
        writer = csv.writer(line, delimiter=self._delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, values))
        return _to_bytes(line.getvalue())


LineFormat = JsonLines | Table


def check_name(path: Path) -> None:
    """Refuse a name that asks for a format that cannot be written."""
    if str(path) == "-" or path.suffix.lower() in _OTHER_SUFFIXES:
        raise RequestError(f"cannot write to {path}: name a .jsonl, .csv, .tsv or .parquet file")
    if is_parquet(path):
        require_pyarrow()


def has_columns(path: Path) -> bool:
    return path.suffix.lower() in _DELIMITERS or is_parquet(path)


def choose_line_format(path: Path, columns: Columns) -> LineFormat:
    delimiter = _DELIMITERS.get(path.suffix.lower())
    return Table(delimiter, columns) if delimiter else JsonLines()


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | bool):
        return to_json(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _to_bytes(text: str) -> bytes:
    """Half a surrogate pair, which JSON input may hold, goes back to the escape that it was."""
    return text.encode(errors="backslashreplace")
