"""The lines of a text file, each of a bounded length."""

from collections.abc import Iterator
from typing import TextIO

from jackstay.client.batch.inputs.row import MAX_ROW_CHARS
from jackstay.errors import RequestError


def read_lines(file: TextIO) -> Iterator[str]:
    """Each call starts from the top of the file."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise RequestError(f"line {number} is longer than {MAX_ROW_CHARS:,} characters")
        yield line
