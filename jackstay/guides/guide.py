"""A guide: what a reply must look like, as a plain value."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, get_args

from jackstay.errors import CheckFailedError, GuideError
from jackstay.guides.lazy import lazy
from jackstay.guides.limits import (
    MAX_CHECK_S,
    MAX_COMPILE_S,
    MAX_GUIDE_BYTES,
    MAX_QUOTE_SOURCE_CHARS,
    compute_time_left_s,
    reserve_time,
    time_limit,
)
from jackstay.guides.schema.options import SchemaOptions

if TYPE_CHECKING:
    from jackstay.guides.kinds import ParsedGuide
    from jackstay.types import QuoteSpan

Kind = Literal["json", "json_schema", "regex", "ebnf_grammar", "lark", "choice"]
_T = TypeVar("_T")

# The JSON libraries cannot be interrupted. They parse in linear time, and may then compare every
# part of a text with every part of a schema.
_PARSE_S_PER_CHAR = 1e-7
_COMPARE_S = 1e-10

_INSTRUCTIONS: dict[Kind, str] = {
    "json": "Answer with JSON only.",
    "json_schema": "Answer with JSON only, following this JSON Schema:\n",
    "regex": "Answer only with text that matches this regular expression:\n",
    "ebnf_grammar": "Answer only with text that follows this EBNF grammar:\n",
    "lark": "Answer only with text that follows this Lark grammar:\n",
    "choice": "Answer with exactly one of these options, without the quotes:\n",
}


@dataclass(frozen=True)
class Guide:
    """Make one with a constructor below; each raises `GuideError` for a malformed guide."""

    kind: Kind
    source: str = ""
    extra_properties: bool = False
    """Whether an object that lists `properties` may have the other keys that its schema allows."""
    quote_source: str | None = field(default=None, repr=False)
    """The text of which each string with `"format": "quote"` must be a span. See `quoting`."""
    keeps_key_order: bool = False
    """For a retry: where the masks would let a listed key repeat, keys come as they are listed."""
    failed_reply: str | None = field(default=None, repr=False)
    """For a retry: of a source too long for the masks, they take the passages most like this."""

    @classmethod
    def json(cls) -> "Guide":
        """Any JSON object or array."""
        return cls("json")

    @classmethod
    def json_schema(cls, schema: Any, extra_properties: bool = False) -> "Guide":
        """`schema` is a dict, JSON text, a Pydantic model or any type that Pydantic describes."""
        return cls._parse("json_schema", _to_schema_text(schema), extra_properties)

    @classmethod
    def regex(cls, pattern: str) -> "Guide":
        """The whole reply matches. `\\d`, `\\w` and `\\s` are ASCII."""
        return cls._parse("regex", pattern)

    @classmethod
    def ebnf(cls, grammar: str) -> "Guide":
        """A grammar that starts at the rule `root`."""
        return cls._parse("ebnf_grammar", grammar)

    @classmethod
    def lark(cls, grammar: str) -> "Guide":
        """A grammar in llguidance's dialect of Lark. Its syntax is checked when it is compiled."""
        return cls._parse("lark", grammar)

    @classmethod
    def choice(cls, options: Iterable[str]) -> "Guide":
        """Exactly one of these texts."""
        if isinstance(options, str):
            raise GuideError("a choice takes a list of options, not one string")
        return cls._parse("choice", _dump(list(options), "the options"))

    @classmethod
    def from_wire(cls, kind: str, source: str | None, extra_properties: bool = False) -> "Guide":
        """Takes no time: what the source says is only read when the guide is used."""
        if kind not in get_args(Kind):
            kinds = ", ".join(get_args(Kind))
            raise GuideError(f"unknown guide type {kind[:50]!r}; the types are {kinds}")
        if kind == "json":
            if source and source.strip():
                raise GuideError("the guide type json takes no guide; for a schema use json_schema")
            return cls.json()
        if not isinstance(source, str) or not source:
            raise GuideError(f"the {kind} guide is empty: it must be a text")
        num_bytes = len(_encode(source, "the guide"))
        if num_bytes > MAX_GUIDE_BYTES:
            raise GuideError(f"the guide has {num_bytes} bytes; the limit is {MAX_GUIDE_BYTES}")
        if kind != "regex":
            source = source.removeprefix("\ufeff")
        return cls(cast(Kind, kind), source, extra_properties and kind == "json_schema")

    @classmethod
    def _parse(cls, kind: Kind, source: str, extra_properties: bool = False) -> "Guide":
        guide = cls.from_wire(kind, source, extra_properties)
        _ = guide.parsed
        return guide

    def quoting(self, source: str) -> "Guide":
        """The same guide, with the text that its quotes come from."""
        if len(source) > MAX_QUOTE_SOURCE_CHARS:
            raise GuideError(
                f"the source of quotes has {len(source)} characters; the limit is "
                f"{MAX_QUOTE_SOURCE_CHARS}. Give a shorter `quote_source`"
            )
        _encode(source, "the source of quotes")
        return replace(self, quote_source=source)

    @property
    def _options(self) -> SchemaOptions:
        return SchemaOptions(
            self.extra_properties, self.quote_source, self.keeps_key_order, self.failed_reply
        )

    @lazy
    def parsed(self) -> "ParsedGuide":
        """The parsed source, from which both the masks and the final check are made."""
        from jackstay.guides.kinds import parse_guide

        reserve_time(len(self.source) * _PARSE_S_PER_CHAR)
        with time_limit(MAX_COMPILE_S):
            return parse_guide(self.kind, self.source, self._options)

    def check(self, text: str) -> None:
        """The final check: raise `CheckFailedError`, naming what the text breaks."""
        self._inspect(text, self.parsed.check)

    def find_quotes(self, text: str) -> list["QuoteSpan"]:
        """Where the quotes of a text that has passed the check stand in `quote_source`."""
        return self._inspect(text, self.parsed.find_quotes)

    def _inspect(self, text: str, read: Callable[[str], _T]) -> _T:
        reserve_time(len(text) * (_PARSE_S_PER_CHAR + len(self.source) * _COMPARE_S))
        try:
            text.encode()
            with time_limit(MAX_CHECK_S):
                try:
                    return read(text)
                finally:
                    # A pattern that timed out looks like one that did not match, which under
                    # `not` would be a pass.
                    if compute_time_left_s() < 0:
                        raise GuideError(f"it takes more than {MAX_CHECK_S:g} seconds")
        except (GuideError, UnicodeEncodeError) as error:
            raise CheckFailedError(f"the text could not be checked: {error}") from None

    def matches(self, text: str) -> bool:
        try:
            self.check(text)
        except CheckFailedError:
            return False
        return True

    def describe(self) -> str:
        """An instruction that tells the model what the guide asks for."""
        return _INSTRUCTIONS[self.kind] + self.source

    def __reduce__(self) -> tuple[Any, ...]:
        return Guide, (self.kind, self.source, *self._options)


def _to_schema_text(schema: Any) -> str:
    if isinstance(schema, str):
        return schema
    if not isinstance(schema, dict | bool):
        from jackstay.guides.schema.python_types import describe_type

        schema = describe_type(schema)
    return _dump(schema, "the schema")


def _encode(text: str, what: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise GuideError(f"{what} is not valid Unicode at position {error.start}") from None


def _dump(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise GuideError(f"{what} cannot be written as JSON: {error}") from None
