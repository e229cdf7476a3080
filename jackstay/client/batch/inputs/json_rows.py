"""JSONL, and a JSON array of objects."""

import codecs
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

import ijson

from jackstay.client.batch.inputs.row import Row, row_of_record
from jackstay.client.batch.values import parse_number, to_json_types
from jackstay.errors import RequestError


def read_json_lines(lines: Iterable[str]) -> Iterator[Row]:
    is_first = True
    for number, line in enumerate(lines, 1):
        # Files that were joined with `cat` have a byte order mark at each seam.
        if not (text := line.removeprefix("\ufeff").strip()):
            continue
        if is_first and text == "{":
            raise RequestError(
                "JSONL has one object on each line: convert indented objects with jq -c ., "
                "or put them in an array"
            )
        is_first = False
        try:
            content = to_json_types(_DECODER.decode(text))
        except (ValueError, RecursionError) as error:
            yield Row(number, text, f"not valid JSON: {error}")
        else:
            yield Row(number, content, None if isinstance(content, dict) else "not a JSON object")


def read_json_array(file: IO[bytes]) -> Iterator[Row]:
    """Parsed as a stream, so that the array need not fit in memory."""
    file.seek(0)
    if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        file.seek(0)
    repeated_keys: list[str] = []

    class Object(dict[str, Any]):
        def __setitem__(self, key: str, value: Any) -> None:
            if key in self:  # ijson's C code would swallow an exception from here.
                repeated_keys.append(key)
            super().__setitem__(key, value)

    number = 0
    try:
        for number, item in enumerate(ijson.items(file, "item", map_type=Object), 1):
            if repeated_keys:
                raise RequestError(_describe_repeat(repeated_keys[0]))
            yield row_of_record(number, item, "item")
    except (ijson.JSONError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise RequestError(f"not a valid JSON array after {number:,} items: {cause}") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError(_describe_repeat(Counter(key for key, _ in pairs).most_common(1)[0][0]))
    return content


def _describe_repeat(key: str) -> str:
    return f"the key {key!r} is there twice in one object"


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=parse_number)
