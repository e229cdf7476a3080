"""A schema's parts, each with its place and its draft, and what their references lead to."""

import json
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

from jackstay.errors import GuideError
from jackstay.guides.grammar.regex_reader import Regex, read_regex
from jackstay.guides.lazy import lazy
from jackstay.guides.limits import MAX_NESTING, OutOfTimeError, tick

DRAFTS = {"draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019, "2020-12": 2020}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_METASCHEMA_HOSTS = ("http://json-schema.org/", "https://json-schema.org/")
_NAMED_SCHEMAS = frozenset(
    ["properties", "patternProperties", "definitions", "$defs", "dependencies", "dependentSchemas"]
)
_DATA = frozenset(("enum", "const", "default", "examples"))
_CONTAINERS = (dict, list)
_SINCE_DRAFT = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains"), 2019),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems", "$recursiveRef"), 2019),
    **dict.fromkeys(("prefixItems", "$dynamicRef"), 2020),
}
_APPLICATORS = frozenset(
    [
        *(*REFERENCES, "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
        *("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"),
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
        *("propertyNames", "dependencies", "dependentSchemas"),
    ]
)
"""The keywords that lead to other schemas."""
CONSTRAINTS = _APPLICATORS.union(
    ("type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    ("minLength", "maxLength", "pattern", "format", "minItems", "maxItems", "uniqueItems"),
    ("required", "minProperties", "maxProperties", *_SINCE_DRAFT),
)
CONSTRAINTS_OF = {
    draft: frozenset(key for key in CONSTRAINTS if _SINCE_DRAFT.get(key, 0) <= draft)
    for draft in DRAFTS.values()
}


def refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON value")


def _parse_finite(literal: str) -> float:
    if math.isinf(number := float(literal)):
        raise GuideError(f"the number {literal[:50]} is too large for a float")
    return number


_DECODER = json.JSONDecoder(parse_float=_parse_finite, parse_constant=refuse_constant)


def load_json(source: str, what: str) -> Any:
    """Parse the JSON of a guide, within the limit on nesting."""
    try:
        value = _DECODER.decode(source)
        if "\\ud" in source or "\\uD" in source:
            json.dumps(value, ensure_ascii=False).encode()
    except ValueError as error:
        raise GuideError(f"{what} is not valid JSON: {error}") from None
    if source.count("{") + source.count("[") <= MAX_NESTING:
        return value
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        level = [
            part
            for parent in level
            for part in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(part, _CONTAINERS)
        ]
        if not level:
            return value
    raise GuideError(f"{what} is nested more than {MAX_NESTING} levels deep")


def find_draft(schema: Any) -> int | None:
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    return next((DRAFTS[name] for name in DRAFTS if name in str(uri)), None) if uri else None


def escape_pointer_step(key: str | int) -> str:
    return str(key).replace("~", "~0").replace("/", "~1")


class Node:
    """A schema or a part of one. One that was made by a rewrite may hold other nodes."""

    def __init__(self, schema: Any, place: str, draft: int, base: str, is_made: bool) -> None:
        self.schema = schema
        self.place = place
        self.is_made = is_made
        self.draft, self.base = draft, base
        self.keywords: dict[str, Any] = {}
        """The keywords that constrain a value in this draft."""
        self.rewrites: dict[Any, Node] = {}
        self._children: dict[tuple[str | int, ...], Node] = {}
        if is_made and isinstance(schema, dict):
            self.keywords = schema
        elif isinstance(schema, dict):
            self._read_keywords()

    def _read_keywords(self) -> None:
        schema = self.schema
        has_identifier = "$id" in schema or "id" in schema
        if has_identifier and "$schema" in schema:
            self.draft = find_draft(schema) or self.draft
        if self.draft <= 7 and isinstance(schema.get("$ref"), str):
            self.keywords["$ref"] = schema["$ref"]
            return
        if has_identifier and self.identifier:
            self.base = _join(self.base, self.identifier)[0]
        known = CONSTRAINTS_OF[self.draft]
        for key in schema:
            if key in known:
                self.keywords[key] = schema[key]

    @property
    def identifier(self) -> str:
        value = self.schema.get("id" if self.draft == 4 else "$id")
        return value if isinstance(value, str) else ""

    def child(self, *path: str | int) -> "Node":
        if (node := self._children.get(path)) is None:
            tick()
            schema, place = self.schema, self.place
            for step in path:
                schema = schema[step]
                if not self.is_made:
                    place += "/" + escape_pointer_step(step)
            if not isinstance(node := schema, Node):
                node = Node(schema, place, self.draft, self.base, self.is_made)
            self._children[path] = node
        return node

    def children(self, keyword: str) -> list["Node"]:
        return [self.child(keyword, index) for index in range(len(self.schema[keyword]))]

    def make(self, purpose: Any, schema: dict[str, Any]) -> "Node":
        """A schema that stands for this one in a rewrite. Each purpose gets one node for good."""
        if purpose not in self.rewrites:
            self.rewrites[purpose] = Node(schema, self.place, 2020, self.base, is_made=True)
        return self.rewrites[purpose]

    @property
    def negation(self) -> "Node":
        return self.make("negation", {"not": self})

    def list_parts(self, keywords: dict[str, Any]) -> list["Node"]:
        """The objects directly under these keywords that may be schemas."""
        parts = []
        for key, value in keywords.items():
            if not isinstance(value, _CONTAINERS) or key in _DATA:
                continue
            if isinstance(value, dict) and key not in _NAMED_SCHEMAS:
                parts.append(self.child(key))
            else:
                inner = value.items() if isinstance(value, dict) else enumerate(value)
                parts += [self.child(key, at) for at, part in inner if isinstance(part, dict)]
        return parts

    def walk(self) -> Iterator["Node"]:
        """This node and every object below it that may be a schema."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += node.list_parts(node.schema)


class Document:
    def __init__(self, schema: Any, draft: int) -> None:
        self.root = Node(schema, "#", draft, "", is_made=False)
        self.read_pattern = _Patterns().read
        self._targets: dict[tuple[str, str], Node] = {}

    @lazy
    def _named(self) -> dict[tuple[str, str], Node]:
        """The nodes that have a URI or an anchor."""
        return _index(self.root)

    @lazy
    def has_unevaluated(self) -> bool:
        return any("unevaluatedProperties" in node.keywords for node in self.list_reachable())

    def resolve(self, node: Node, keyword: str = "$ref") -> Node:
        """The target of a reference, which must lie in this document."""
        reference = node.keywords[keyword]
        if (key := (node.base, reference)) not in self._targets:
            try:
                self._targets[key] = self._find(*_join(node.base, reference))
            except (LookupError, TypeError, ValueError, jsonschema_rs.ReferencingError):
                raise GuideError(
                    f"bad schema at {node.place}: {keyword} {reference} leads to nothing in the "
                    "schema (files and URLs are never opened)"
                ) from None
        return self._targets[key]

    def is_overridable(self, reference: str) -> bool:
        """Whether a `$dynamicRef` may lead to another part than `resolve` finds."""
        anchor = reference.partition("#")[2]
        return (
            len({n for n in self._named.values() if n.schema.get("$dynamicAnchor") == anchor}) > 1
        )

    def _find(self, uri: str, fragment: str) -> Node:
        if uri.startswith(_METASCHEMA_HOSTS) and (uri, "") not in self._named:
            metaschema = Node(_load_metaschema(uri), f"{uri}#", 2020, uri, is_made=False)
            self._named.update({(uri, ""): metaschema} | _index(metaschema))
        if fragment and not fragment.startswith("/"):
            return self._named[uri, fragment]
        node = self.root if uri == self.root.base else self._named[uri, ""]
        steps = (s.replace("~1", "/").replace("~0", "~") for s in unquote(fragment).split("/")[1:])
        # In the same strides as `list_parts`, so that each part has one node.
        for step in steps:
            key = int(step) if isinstance(node.schema, list) else step
            is_list = isinstance(node.schema[key], list)
            if (is_list or key in _NAMED_SCHEMAS) and (inner := next(steps, None)) is not None:
                node = node.child(key, int(inner) if is_list else inner)
            else:
                node = node.child(key)
        if not isinstance(node.schema, dict | bool):
            raise TypeError
        return node

    def list_reachable(self) -> list[Node]:
        """The parts that can apply to a value, which unused definitions cannot."""
        nodes, seen = [self.root], {self.root}
        for node in nodes:
            if _APPLICATORS.isdisjoint(keywords := node.keywords):
                continue
            parts = node.list_parts(keywords)
            for key in REFERENCES:
                if isinstance(keywords.get(key), str):
                    parts.append(self.resolve(node, key))
            nodes += [part for part in dict.fromkeys(parts) if part not in seen]
            seen.update(parts)
        return nodes


class _Patterns:
    """The regexes of one schema, each read once."""

    def __init__(self) -> None:
        self._regexes: dict[str, Regex] = {}

    def read(self, source: str, place: str) -> Regex:
        if source not in self._regexes:
            try:
                self._regexes[source] = read_regex(source)
            except OutOfTimeError:
                raise
            except GuideError as error:
                raise GuideError(f"bad schema at {place}: {error}") from None
        return self._regexes[source]


def _index(root: Node) -> dict[tuple[str, str], Node]:
    named = {(root.base, ""): root}
    for node in root.walk():
        if node.identifier:
            named.setdefault((node.base, urldefrag(node.identifier).fragment), node)
        for key in ("$anchor", "$dynamicAnchor"):
            if isinstance(anchor := node.schema.get(key), str):
                named.setdefault((node.base, anchor), node)
    return named


def _load_metaschema(uri: str) -> Any:
    """From the copies that the validator carries."""

    def refuse(_uri: str) -> Any:
        raise LookupError

    registry = jsonschema_rs.Registry([("urn:user", {"$ref": uri})], retriever=refuse)
    return registry.resolver("urn:user").lookup(uri).contents


def _join(base: str, reference: str) -> tuple[str, str]:
    uri, _, fragment = reference.partition("#")
    return (urljoin(base, uri) if uri else base), fragment
