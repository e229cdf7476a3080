"""Parquet in and out, a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any

from jackstay.client.batch.columns import Columns
from jackstay.client.batch.results import Result
from jackstay.client.batch.values import to_text
from jackstay.errors import RequestError
from jackstay.extras import require_packages

_NUM_ROWS_AT_ONCE = 2048


def is_parquet(path: object) -> bool:
    return isinstance(path, Path) and path.suffix.lower() in (".parquet", ".pq")


def require_pyarrow() -> None:
    require_packages(["pyarrow"], "parquet", "Parquet")


def read_records(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    require_pyarrow()
    import pyarrow as pa

    try:
        for batch in _read_batches(file):
            yield from batch.to_pylist()
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise RequestError(f"not a Parquet file that can be read: {error}") from None


def write_parquet(
    file: IO[bytes], columns: Columns, results: Callable[[], Iterable[Result]], source: object
) -> None:
    """Where the input `source` is Parquet too, its columns are copied with their own types."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = _find_types(columns, results())
    originals = _read_batches(source) if is_parquet(source) else None
    rows, writer = map(columns.cells, results()), None
    while True:
        original = next(originals, None) if originals else None
        if not (chunk := list(islice(rows, len(original) if original else _NUM_ROWS_AT_ONCE))):
            break
        arrays = [
            pa.array(map(_to_string, cells) if kind == "string" else cells, kind)
            for kind, cells in zip(types, zip(*chunk, strict=True), strict=True)
        ]
        if original:
            for position, name in enumerate(columns.inputs, 1):
                arrays[position] = original[name][: len(chunk)]
        batch = pa.record_batch(arrays, names=columns.names)
        writer = writer or pq.ParquetWriter(file, batch.schema)
        writer.write_batch(batch)
    if writer:
        writer.close()


def _read_batches(source: Any) -> Iterator[Any]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
        yield from filter(len, file.iter_batches(_NUM_ROWS_AT_ONCE))


def _find_types(columns: Columns, results: Iterable[Result]) -> list[str]:
    """For each column, the narrowest type that changes none of its values."""
    fitting = [["null", "bool", "int64", "float64", "string"] for _ in columns.names]
    for cells in map(columns.cells, results):
        for kinds, cell in zip(fitting, cells, strict=True):
            if cell is not None:
                kinds[:] = [kind for kind in kinds if _fits(cell, kind)]
    return ["string" if kinds[0] == "null" else kinds[0] for kinds in fitting]


def _fits(value: Any, kind: str) -> bool:
    match kind:
        case "bool":
            return isinstance(value, bool)
        case "int64":
            return type(value) is int and abs(value) < 2**63
        case "float64" if isinstance(value, float):
            return Decimal(repr(value)) == Decimal(repr(float(value)))
        case "float64":
            return type(value) is int and abs(value) <= 2**53
    return kind == "string"


def _to_string(value: Any) -> str | None:
    return None if value is None else to_text(value).encode(errors="backslashreplace").decode()
