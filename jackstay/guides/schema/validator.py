"""The final check for JSON: jsonschema-rs, kept offline and within a time limit."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import jsonschema_rs

from jackstay.errors import CheckFailedError, GuideError
from jackstay.guides.grammar.regex_reader import read_regex
from jackstay.guides.limits import OutOfTimeError, check_time, compute_time_left_s
from jackstay.guides.patterns import Pattern
from jackstay.guides.schema.document import (
    REFERENCES,
    Document,
    Node,
    find_draft,
    load_json,
    refuse_constant,
)
from jackstay.guides.schema.formats import KNOWN_FORMATS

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
_PATTERN_OPTIONS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)
_MAX_FLOAT_CHARS = 16
_MAX_MESSAGE_CHARS = 300


class _Clock:
    """A keyword that fails once time is up: references can make validation exponential."""

    def __init__(self, *_: Any) -> None:
        pass

    def validate(self, _instance: Any) -> None:
        if compute_time_left_s() < 0:
            raise ValueError("out of time")


class SchemaValidator:
    """Without `$schema`, a schema is read in the newest draft in which it is well formed."""

    def __init__(self, source: str) -> None:
        schema = load_json(source, "the schema")
        if not isinstance(schema, dict | bool):
            raise GuideError("a schema must be a JSON object")
        errors = []
        for draft in _list_readings(schema):
            self.document = Document(schema, draft)
            try:
                self._validator = self._build(draft)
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

    def _build(self, draft: int) -> Any:
        document = self.document
        patterns: dict[str, Pattern] = {}

        class PatternKeyword:
            """Stands in for the library's own, so that masks and check read a regex alike."""

            def __init__(self, _parent: Any, source: str, path: list[str | int]) -> None:
                self._source = source
                if source not in patterns:
                    parsed = document.read_pattern(source, _point(path))
                    patterns[source] = Pattern(parsed, whole=False)

            def validate(self, instance: Any) -> None:
                if isinstance(instance, str) and not patterns[self._source].is_in(instance):
                    raise ValueError(f"{json.dumps(instance)} does not match {self._source}")

        key_patterns = set()
        for node in document.list_reachable():
            if not node.keywords.keys().isdisjoint(_BRANCHING):
                node.schema[_CLOCK_KEYWORD] = True
            if isinstance(source := node.keywords.get("pattern"), str):
                document.read_pattern(source, f"{node.place}/pattern")
            if isinstance(sources := node.keywords.get("patternProperties"), dict):
                key_patterns |= {
                    s for s in sources if document.read_pattern(s, node.place).unmasked
                }
        self._key_probes = [
            _VALIDATORS[2020]({"pattern": source}, pattern_options=_PATTERN_OPTIONS)
            for source in key_patterns
        ]
        return _VALIDATORS[draft](
            document.root.schema,
            offline=True,
            validate_formats=True,
            formats=KNOWN_FORMATS,
            keywords={"pattern": PatternKeyword, _CLOCK_KEYWORD: _Clock},
            pattern_options=_PATTERN_OPTIONS,
        )

    def check(self, text: str) -> None:
        value = _parse_reply(text, self._probe_keys if self._key_probes else None)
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

    def _probe_keys(self, members: dict[str, Any]) -> dict[str, Any]:
        """Under `patternProperties`, the library takes a regex that gave up for a mismatch."""
        for probe, key in itertools.product(self._key_probes, members):
            if compute_time_left_s() < 0 or any(
                isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded)
                for error in probe.iter_errors(key)
            ):
                raise OutOfTimeError("a regex of `patternProperties` takes too long on a key")
        return members


def _list_readings(schema: Any) -> Iterator[int]:
    """The drafts to try, with the schema mended in place when they have all failed."""
    drafts = list(_VALIDATORS)
    if declared := find_draft(schema):
        # Drafts 4 to 7 mean the same by what they share, and real schemas mix them.
        drafts = [declared, *(each for each in (7, 6, 4) if declared <= 7 and each != declared)]
    if isinstance(schema, dict):
        schema.pop("$schema", None)
    yield from drafts
    if isinstance(schema, dict) and _mend(list(Document(schema, 2020).root.walk())):
        yield from drafts


def _mend(nodes: list[Node]) -> bool:
    """Undo two slips that other validators put up with. True if there were any."""
    num_mended = 0
    for node in nodes:
        # Tools that bundle schemas often leave an id on each part, and still refer from the root.
        for key in ("id", "$id") if node is not nodes[0] else ():
            if isinstance(node.schema.get(key), str) and not node.schema[key].startswith("#"):
                del node.schema[key]
                num_mended += 1
        # The library refuses needless escapes and the like, which `pattern` never shows it.
        patterns = node.schema.get("patternProperties")
        for source in list(patterns) if isinstance(patterns, dict) else ():
            if not KNOWN_FORMATS["regex"](source):
                with suppress(GuideError):
                    plain = read_regex(source).plain.replace(r"(?:\A)", "^").replace(r"(?:\z)", "$")
                    patterns[plain] = patterns.pop(source)
                    num_mended += 1
    return num_mended > 0


def _parse_reply(text: str, object_hook: Callable[[dict[str, Any]], Any] | None) -> Any:
    def parse_float(literal: str) -> float | Decimal:
        fits = len(literal) <= _MAX_FLOAT_CHARS and math.isfinite(float(literal))
        return float(literal) if fits else Decimal(literal)

    try:
        return json.loads(
            text, object_hook=object_hook, parse_float=parse_float, parse_constant=refuse_constant
        )
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise CheckFailedError(f"the text is not valid JSON: {error}") from None


def _point(path: list[str | int]) -> str:
    return "/".join(["#", *map(str, path)])


def _explain(error: jsonschema_rs.ValidationError) -> str:
    message = error.message.replace(f',"{_CLOCK_KEYWORD}":true', "")
    if len(message) <= _MAX_MESSAGE_CHARS:
        return message
    return f"{message[: _MAX_MESSAGE_CHARS // 2]} ... {message[-_MAX_MESSAGE_CHARS // 2 :]}"
