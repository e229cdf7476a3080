"""From the type that a caller asks for to a guide, and from a reply's text back to that type."""

import json
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import Field, TypeAdapter, ValidationError

from jackstay.errors import CheckFailedError, GuideError
from jackstay.guides import Guide
from jackstay.types import QuoteSpan

Quote = Annotated[str, Field(json_schema_extra={"format": "quote"})]
"""A string that can only be a span of the source text."""


@dataclass(frozen=True)
class OutputType:
    guide: Guide | None
    parse: Callable[[str], Any]


def is_json(guide: Guide | None) -> bool:
    return guide is not None and guide.kind in ("json", "json_schema")


def index_quotes(quotes: Iterable[QuoteSpan]) -> dict[str, tuple[int, int]]:
    return {quote["pointer"]: (quote["start"], quote["end"]) for quote in quotes}


def read_output(wanted: Any) -> OutputType:
    """`wanted` is a `Guide`, or any type that Pydantic knows. `str` and None mean free text."""
    if wanted is None or wanted is str:
        return OutputType(None, str)
    if isinstance(wanted, Guide):
        return OutputType(wanted, _parse_json if is_json(wanted) else str)
    if isinstance(wanted, str) or not isinstance(wanted, Hashable):
        raise GuideError(
            f"expected a type or a Guide, not a {type(wanted).__name__}: "
            "wrap it in Guide.json_schema(), Guide.choice() or Guide.regex()"
        )
    return _read_type(wanted)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:  # Python limits digits and nesting.
        raise CheckFailedError(f"the reply cannot be parsed: {error}") from None


@lru_cache(maxsize=256)
def _read_type(wanted: Any) -> OutputType:
    if labels := _labels(wanted):
        return OutputType(Guide.choice(list(labels)), labels.__getitem__)
    guide, adapter = Guide.json_schema(wanted), TypeAdapter(wanted)

    def parse(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:  # A model's own validators know more than its schema.
            raise CheckFailedError(f"the reply {text!r} fails validation: {error}") from error

    return OutputType(guide, parse)


def _labels(wanted: Any) -> dict[str, Any] | None:
    """An Enum or Literal of strings is a choice, which the model writes without quotes."""
    if get_origin(wanted) is Literal:
        members = get_args(wanted)
    elif isinstance(wanted, type) and issubclass(wanted, Enum):
        members = tuple(wanted)
    else:
        return None
    labels = [member.value if isinstance(member, Enum) else member for member in members]
    if all(isinstance(label, str) for label in labels):
        return dict(zip(labels, members, strict=True))
    return None
