"""The values in a row: JSON's own types, with each number kept digit for digit."""

import base64
import json
import math
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Self

from pydantic_core import to_jsonable_python

MAX_DEPTH = 100


class ExactNumber(float):
    """Computes as a float, and prints as it was written. A float alone keeps 17 digits."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __repr__(self) -> str:
        return self._text


def parse_number(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else ExactNumber(text)


def from_json(text: str) -> Any:
    return json.loads(text, parse_float=parse_number)


def to_json(value: Any, *, ensure_ascii: bool = False) -> str:
    """What `json.dumps` writes, except that an `ExactNumber` keeps its digits."""

    def write(value: Any) -> str:
        if isinstance(value, ExactNumber):
            return repr(value)
        if isinstance(value, dict):
            return f"{{{', '.join(f'{write(str(k))}: {write(v)}' for k, v in value.items())}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(write, value))}]"
        return encode(value)

    encode = json.JSONEncoder(ensure_ascii=ensure_ascii).encode
    return write(value)


def to_text(value: Any) -> str:
    """Text stays as it is, null is empty, and any other value is JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else to_json(value)


def normalize_text(text: str) -> str:
    """The same for texts that differ only in case, in spacing or in their Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def to_json_types(value: Any, depth: int = 0) -> Any:
    """Convert what a reader or a caller gives. Raises ValueError for what JSON cannot hold."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json_types(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(each, depth + 1) for each in value]
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return to_json_types(value.tolist(), depth + 1)
    if (value != value) is not False:  # NaN, and the NaT and NA of pandas, all mean "missing".
        return None
    if isinstance(value, float | Decimal):
        if math.isinf(value):
            raise ValueError(f"{value} is out of range")
        return value if isinstance(value, float) else from_json(str(value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return to_jsonable_python(value, fallback=str)


def pointer_to(key: str, parent: str = "") -> str:
    """The JSON pointer of a key in the object at `parent`."""
    return f"{parent}/{key.replace('~', '~0').replace('/', '~1')}"
