"""A batch's results as bytes: JSONL, or CSV that a spreadsheet reads as text."""

import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jackstay.client.batch.journal import Result
from jackstay.errors import RequestError

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OTHER_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip")
# JSON may hold these as they are, but some readers end a line at them.
_LINE_SEPARATORS = re.compile("[\x85\u2028\u2029]")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


class JsonLines:
    header = b""

    def encode(self, result: Result) -> bytes:
        name = "output" if result.error is None else "error"
        outcome = f'"{name}": {result.output_json or _to_json(result.error)}'
        text = f'{{"index": {result.index}, "input": {_to_json(result.input)}, {outcome}}}'
        return _to_bytes(_LINE_SEPARATORS.sub(lambda at: f"\\u{ord(at[0]):04x}", text) + "\n")


class Table:
    """`index`, the input's columns, `output`, an `output.NAME` for each property, and `error`."""

    def __init__(self, delimiter: str, columns: list[str], properties: list[str]) -> None:
        self._delimiter = delimiter
        self._columns = columns
        self._properties = properties
        ours = ["output", *(f"output.{name}" for name in properties), "error"]
        taken = {"index", *ours}
        theirs = []
        for name in columns:
            while name in taken:
                name = f"input.{name}"
            taken.add(name)
            theirs.append(name)
        # Without the byte order mark, Excel reads UTF-8 as a legacy code page.
        self.header = "\ufeff".encode() + self._line(["index", *theirs, *ours])

    def encode(self, result: Result) -> bytes:
        error = result.error
        if not isinstance(result.input, dict):
            error = f"{error}; it reads: {_to_json(result.input)}"
        inputs = _pick(result.input, self._columns)
        output = json.loads(result.output_json or "null")
        whole = result.output_json if isinstance(output, dict | list) else output
        return self._line([result.index, *inputs, whole, *_pick(output, self._properties), error])

    def _line(self, values: Iterable[Any]) -> bytes:
        line = io.StringIO()
        # Quoted, a cell stays whole in a spreadsheet that expects another delimiter.
        writer = csv.writer(line, delimiter=self._delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, values))
        return _to_bytes(line.getvalue())


def check_name(path: Path) -> None:
    """Refuse a name that asks for something other than JSONL or a table in a file."""
    if str(path) == "-" or path.suffix.lower() in _OTHER_SUFFIXES:
        raise RequestError(f"cannot write to {path}: name a .jsonl, .csv or .tsv file")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _DELIMITERS


def choose_format(path: Path, columns: list[str], properties: list[str]) -> JsonLines | Table:
    if is_table(path):
        return Table(_DELIMITERS[path.suffix.lower()], columns, properties)
    return JsonLines()


def _pick(value: Any, names: list[str]) -> list[Any]:
    return [value.get(name) if isinstance(value, dict) else None for name in names]


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | bool):
        return _to_json(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _to_bytes(text: str) -> bytes:
    """Half a surrogate pair, which JSON input may hold, goes back to the escape that it was."""
    return text.encode(errors="backslashreplace")
