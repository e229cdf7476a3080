"""One row of a batch's input, whatever the file's format."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from jackstay.client.batch.values import to_json_types

MAX_ROW_CHARS = 16 * 2**20


class Row(NamedTuple):
    number: int
    """Its position in the file, counted from 1 in `unit`s."""
    content: Any
    """A dict of columns. In a row with a problem, whatever could be read."""
    problem: str | None = None
    unit: str = "line"

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"


def row_of_record(number: int, record: Any, unit: str) -> Row:
    try:
        content = to_json_types(record)
    except ValueError as error:
        return Row(number, reprlib.repr(record), str(error), unit)
    return Row(number, content, None if isinstance(record, Mapping) else "not a JSON object", unit)
