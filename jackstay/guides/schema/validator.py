"""The final check for JSON: jsonschema-rs, kept offline and within a time limit."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import jsonschema_rs

from jackstay.errors import CheckFailedError, GuideError
from jackstay.guides.limits import OutOfTimeError, check_time, compute_time_left_s, tick
from jackstay.guides.patterns import Pattern
from jackstay.guides.schema.document import (
    REFERENCES,
    Document,
    Node,
    escape_pointer_step,
    find_draft,
    load_json,
    refuse_constant,
)
from jackstay.guides.schema.formats import KNOWN_FORMATS
from jackstay.guides.schema.nullable import spell_out_nullable
from jackstay.guides.schema.quotes import QuoteSource
from jackstay.guides.schema.versions import list_candidate_drafts, loses_keywords
from jackstay.guides.translation import QUOTE
from jackstay.types import QuoteSpan

_VALIDATORS: dict[int, Any] = {
    2020: jsonschema_rs.Draft202012Validator,
    2019: jsonschema_rs.Draft201909Validator,
    7: jsonschema_rs.Draft7Validator,
    6: jsonschema_rs.Draft6Validator,
    4: jsonschema_rs.Draft4Validator,
}
_CLOCK_KEYWORD = "x-jackstay-clock"
_BRANCHING = frozenset(
    (
        "allOf",
        "anyOf",
        "oneOf",
        "if",
        "patternProperties",
        "contains",
        "dependencies",
        "dependentSchemas",
        *REFERENCES,
    )
)
"""The keywords with which one value can be visited more than once."""
_PREPARED = _BRANCHING | {"format", "pattern"}
_PATTERN_OPTIONS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)
_MAX_MESSAGE_CHARS = 300

_Members = list[tuple[str, Any]]


class _Clock:
    """A keyword that fails once time is up: references can make validation exponential."""

    def __init__(self, *_: Any) -> None:
        pass

    def validate(self, _instance: Any) -> None:
        if compute_time_left_s() < 0:
            raise ValueError("out of time")


class _PatternKeyword(NamedTuple):
    """Stands in for the library's own, so that masks and check read a regex alike."""

    source: str
    pattern: Pattern

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not self.pattern.is_in(instance):
            raise ValueError(f"{json.dumps(instance)} does not match {self.source}")


class SchemaValidator:
    """A schema that is malformed in its draft is read in an older one, if that loses nothing."""

    def __init__(self, source: str, quote_source: QuoteSource | None) -> None:
        self._quote_source = quote_source
        schema = load_json(source, "the schema")
        if not isinstance(schema, dict | bool):
            raise GuideError("a schema must be a JSON object")
        if isinstance(schema, dict) and "nullable" in source:
            spell_out_nullable(schema)
        errors = []
        meant = find_draft(schema) or 2020
        for draft in list_candidate_drafts(schema):
            document = Document(schema, draft)
            try:
                nodes = document.list_reachable()
                if draft == meant or not any(loses_keywords(node, meant) for node in nodes):
                    self._validator = self._build(document, nodes, draft)
                    self._schema, self._draft, self._documents = schema, draft, [document]
                    return
            except jsonschema_rs.ValidationError as error:
                problem = _explain(error)
                if error.instance_path[-1:] == ["type"] and error.kind.name == "anyOf":
                    problem = f"{json.dumps(error.instance)[:100]} is not a type of JSON Schema"
                errors.append(f"bad schema at {_point(error.instance_path)}: {problem}")
            except (GuideError, ValueError, jsonschema_rs.ReferencingError) as error:
                errors.append(str(error))
            # Running out of time may have come back from the library as any of these.
            check_time()
        raise GuideError(errors[0])

    def take_document(self) -> Document:
        """Not kept: the nodes of a full cache would stall the garbage collector."""
        try:
            return self._documents.pop()
        except IndexError:
            return Document(self._schema, self._draft)

    def _build(self, document: Document, nodes: list[Node], draft: int) -> Any:
        patterns: dict[str, _PatternKeyword] = {}
        read_pattern = document.read_pattern

        def make_pattern(_parent: Any, source: str, path: list[str | int]) -> _PatternKeyword:
            if source not in patterns:
                parsed = read_pattern(source, _point(path))
                patterns[source] = _PatternKeyword(source, Pattern(parsed, whole=False))
            return patterns[source]

        key_patterns, formats = set(), {}
        for node in nodes:
            if _PREPARED.isdisjoint(keywords := node.keywords):
                continue
            if not _BRANCHING.isdisjoint(keywords):
                node.schema[_CLOCK_KEYWORD] = True
            if isinstance(name := keywords.get("format"), str) and name in KNOWN_FORMATS:
                formats[name] = KNOWN_FORMATS[name]
            if isinstance(source := keywords.get("pattern"), str):
                read_pattern(source, f"{node.place}/pattern")
            if isinstance(sources := keywords.get("patternProperties"), dict):
                key_patterns |= {s for s in sources if read_pattern(s, node.place).unmasked}
        self.has_quotes = QUOTE in formats
        if self.has_quotes and self._quote_source:
            formats[QUOTE] = self._quote_source.has
        self._key_probes = [
            _VALIDATORS[2020]({"pattern": source}, pattern_options=_PATTERN_OPTIONS)
            for source in key_patterns
        ]
        return _VALIDATORS[draft](
            document.root.schema,
            offline=True,
            validate_formats=True,
            formats=formats,
            keywords={"pattern": make_pattern, _CLOCK_KEYWORD: _Clock},
            pattern_options=_PATTERN_OPTIONS,
        )

    def check(self, text: str) -> None:
        self._validate(_parse_reply(text, self._make_object))

    def find_quotes(self, text: str) -> list[QuoteSpan]:
        """For a text that has passed the check."""
        if not self.has_quotes or not self._quote_source:
            return []
        value = _parse_reply(text, dict)
        pointers = {
            note["instanceLocation"]
            for note in self._validator.evaluate(value).annotations()
            if note["annotations"] == QUOTE and note["schemaLocation"].endswith("/format")
        }
        return [
            QuoteSpan(pointer=pointer, start=start, end=start + len(string))
            for pointer, string in _list_strings(value)
            if pointer in pointers and (start := self._quote_source.find(string)) is not None
        ]

    def _make_object(self, members: _Members) -> dict[str, Any]:
        if len(value := dict(members)) < len(members):
            [(key, _)] = Counter(key for key, _ in members).most_common(1)
            raise CheckFailedError(f"the text repeats the key {json.dumps(key[:100])}")
        self._probe_keys(value)
        return value

    def _validate(self, value: Any) -> None:
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            keyword = error.kind.name
            if keyword == "falseSchema" and error.schema_path:
                keyword = str(error.schema_path[-1])
            raise CheckFailedError(
                f"the text breaks `{keyword}` at {_point(error.instance_path)}: {_explain(error)}"
            ) from None
        except ValueError as error:
            raise CheckFailedError(f"the text cannot be checked: {error}") from None

    def _probe_keys(self, members: dict[str, Any]) -> None:
        """Under `patternProperties`, the library takes a regex that gave up for a mismatch."""
        for probe, key in itertools.product(self._key_probes, members):
            if compute_time_left_s() < 0 or any(
                isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded)
                for error in probe.iter_errors(key)
            ):
                raise OutOfTimeError("a regex of `patternProperties` takes too long on a key")


def _parse_reply(text: str, make_object: Callable[[_Members], Any]) -> Any:
    def parse_float(literal: str) -> float | Decimal:
        number, exact = float(literal), Decimal(literal)
        return number if Decimal(repr(number)) == exact else exact

    try:
        return json.loads(
            text,
            object_pairs_hook=make_object,
            parse_float=parse_float,
            parse_constant=refuse_constant,
        )
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise CheckFailedError(f"the text is not valid JSON: {error}") from None


def read_strings(text: str) -> list[str]:
    """The string values of a reply."""
    return [string for _, string in _list_strings(_parse_reply(text, dict))]


def _list_strings(value: Any, pointer: str = "") -> Iterator[tuple[str, str]]:
    """Each string in a JSON value, after its pointer."""
    tick()
    if isinstance(value, str):
        yield pointer, value
    elif isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _list_strings(part, f"{pointer}/{escape_pointer_step(key)}")


def _point(path: list[str | int]) -> str:
    return "/".join(["#", *map(str, path)])


def _explain(error: jsonschema_rs.ValidationError) -> str:
    message = error.message.replace(f',"{_CLOCK_KEYWORD}":true', "")
    if len(message) <= _MAX_MESSAGE_CHARS:
        return message
    return f"{message[: _MAX_MESSAGE_CHARS // 2]} ... {message[-_MAX_MESSAGE_CHARS // 2 :]}"
