"""Reading rows as people save them. An unclear row is reported, never guessed at."""

import io
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, TextIO

from jackstay.client.batch.inputs.delimited import Quoting, read_delimited
from jackstay.client.batch.inputs.json_rows import read_json_array, read_json_lines
from jackstay.client.batch.inputs.lines import read_lines
from jackstay.client.batch.inputs.row import Row, row_of_record
from jackstay.client.batch.inputs.workbook import read_workbook
from jackstay.client.batch.parquet import is_parquet, read_records
from jackstay.client.batch.template import fold
from jackstay.errors import RequestError

Source = Path | Sequence[Mapping[str, Any]]
"""A file, or the rows themselves."""

_JSON_START = re.compile(r"\s*(\[\s*)?\{")
_NUM_START_CHARS = 4096


def read_rows(
    source: Source, wanted_columns: Iterable[str], notes: list[str], quoting: Quoting = "auto"
) -> Iterator[Row]:
    """The rows that are not empty. `wanted_columns` tell a table's header from a title above it.

    What the user should know about how the file was read is added to `notes`.
    """
    if not isinstance(source, Path):
        yield from _number(source)
        return
    wanted, suffix = set(map(fold, wanted_columns)), source.suffix.lower()
    try:
        with _open_seekable(source) as file:
            if is_parquet(source):
                yield from _number(read_records(file))
            elif suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
                yield from read_workbook(file, wanted, notes)
            else:
                with io.TextIOWrapper(file, encoding="utf-8-sig", newline="") as text:
                    yield from _read_text(text, suffix, wanted, notes, quoting)
    except UnicodeDecodeError:
        message = f"{source} is not UTF-8 text: save it as CSV UTF-8 or as JSONL"
        raise RequestError(message) from None
    except OSError as error:
        raise RequestError(f"cannot read {source}: {error.strerror or error}") from None
    except RequestError as error:
        raise RequestError(f"{source}: {error}") from None


def _number(records: Iterable[Any]) -> Iterator[Row]:
    return (row_of_record(number, record, "record") for number, record in enumerate(records, 1))


def _read_text(
    file: TextIO, suffix: str, wanted: set[str], notes: list[str], quoting: Quoting
) -> Iterator[Row]:
    start = file.read(_NUM_START_CHARS)
    is_named_json = suffix in (".jsonl", ".ndjson", ".json")
    if suffix in (".csv", ".tsv") or not (is_named_json or _JSON_START.match(start)):
        return read_delimited(file, wanted, notes, quoting, is_named_tsv=suffix == ".tsv")
    if start.lstrip().startswith("["):
        return read_json_array(file.buffer)
    return read_json_lines(read_lines(file))


@contextmanager
def _open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """Some formats take several passes, so a pipe is copied to a private file with no name."""
    with path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def name_of(source: Source, otherwise: str) -> str:
    return str(source) if isinstance(source, Path) else otherwise
