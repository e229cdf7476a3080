"""The final check for JSON: jsonschema-rs, kept offline and within a time limit."""

import json
import math
from decimal import Decimal
from typing import Any

import jsonschema_rs

from jackstay.errors import CheckFailedError, GuideError
from jackstay.guides.limits import OutOfTimeError, compute_time_left_s
from jackstay.guides.patterns import Pattern
from jackstay.guides.schema.document import REFERENCES, Document, find_draft, load_json
from jackstay.guides.schema.formats import KNOWN_FORMATS

_VALIDATORS: dict[int, Any] = {
    2020: jsonschema_rs.Draft202012Validator,
    2019: jsonschema_rs.Draft201909Validator,
    7: jsonschema_rs.Draft7Validator,
    6: jsonschema_rs.Draft6Validator,
    4: jsonschema_rs.Draft4Validator,
}
_CLOCK_KEYWORD = "x-jackstay-clock"
_BRANCHING = frozenset(("allOf", "anyOf", "oneOf", "if", "not", *REFERENCES))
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
        try:
            self._read(schema)
        except OutOfTimeError:
            raise
        except GuideError as error:
            if not _drop_inner_identifiers(schema):
                raise
            try:
                self._read(schema)
            except GuideError:
                raise error from None

    def _read(self, schema: Any) -> None:
        declared = find_draft(schema)
        errors = []
        for draft in [declared] if declared else _VALIDATORS:
            self.document = Document(schema, draft)
            try:
                self._validator = self._build(draft)
                return
            except jsonschema_rs.ValidationError as error:
                problem = _explain(error)
                if error.instance_path[-1:] == ["type"] and error.kind.name == "anyOf":
                    problem = f"{json.dumps(error.instance)[:100]} is not a type of JSON Schema"
                errors.append(f"bad schema at {_point(error.instance_path)}: {problem}")
            except OutOfTimeError:
                raise
            except (GuideError, ValueError, jsonschema_rs.ReferencingError) as error:
                errors.append(str(error))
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

        schema = document.root.schema
        if isinstance(schema, dict):
            if find_draft(schema) is None:
                schema.pop("$schema", None)
            for node in list(document.root.walk()):
                if not node.keywords.keys().isdisjoint(_BRANCHING):
                    node.schema[_CLOCK_KEYWORD] = True
        return _VALIDATORS[draft](
            schema,
            offline=True,
            validate_formats=True,
            formats=KNOWN_FORMATS,
            keywords={"pattern": PatternKeyword, _CLOCK_KEYWORD: _Clock},
            pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000),
        )

    def check(self, text: str) -> None:
        value = parse_reply(text)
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


def _drop_inner_identifiers(schema: Any) -> bool:
    """Tools that bundle schemas often leave an `id` on each part, and still refer from the root."""
    inner = list(Document(schema, 2020).root.walk())[1:] if isinstance(schema, dict) else []
    found = [
        (node.schema, key)
        for node in inner
        for key in ("id", "$id")
        if isinstance(node.schema.get(key), str) and not node.schema[key].startswith("#")
    ]
    for part, key in found:
        del part[key]
    return bool(found)


def parse_reply(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON value")

    def parse_float(literal: str) -> float | Decimal:
        return number if math.isfinite(number := float(literal)) else Decimal(literal)

    try:
        return json.loads(text, parse_float=parse_float, parse_constant=refuse)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise CheckFailedError(f"the text is not valid JSON: {error}") from None


def _point(path: list[str | int]) -> str:
    return "/".join(["#", *map(str, path)])


def _explain(error: jsonschema_rs.ValidationError) -> str:
    message = error.message.replace(f',"{_CLOCK_KEYWORD}":true', "")
    if len(message) <= _MAX_MESSAGE_CHARS:
        return message
    return f"{message[: _MAX_MESSAGE_CHARS // 2]} ... {message[-_MAX_MESSAGE_CHARS // 2 :]}"
