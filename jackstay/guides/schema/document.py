"""A schema's parts, each with its place and its draft, and what their references lead to."""

import json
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
_SINCE_DRAFT = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains"), 2019),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems", "$recursiveRef"), 2019),
    **dict.fromkeys(("prefixItems", "$dynamicRef"), 2020),
}
CONSTRAINTS = frozenset(
    [
        *("$ref", "type", "enum", "allOf", "anyOf", "oneOf", "not"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minLength", "maxLength", "pattern", "format"),
        *("items", "additionalItems", "minItems", "maxItems", "uniqueItems"),
        *("properties", "patternProperties", "additionalProperties", "required"),
        *("minProperties", "maxProperties", "dependencies", *_SINCE_DRAFT),
    ]
)


def refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON value")


def load_json(source: str, what: str) -> Any:
    """Parse the JSON of a guide, within the limit on nesting."""
    try:
        value = json.loads(source, parse_constant=refuse_constant)
        if "\\ud" in source or "\\uD" in source:
            json.dumps(value, ensure_ascii=False).encode()
    except ValueError as error:
        raise GuideError(f"{what} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [
            part
            for parent in level
            if isinstance(parent, dict | list)
            for part in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return value
    raise GuideError(f"{what} is nested more than {MAX_NESTING} levels deep")


def find_draft(schema: Any) -> int | None:
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    return next((draft for name, draft in DRAFTS.items() if name in str(uri)), None)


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
        if "$schema" in schema and ("$id" in schema or "id" in schema):
            self.draft = find_draft(schema) or self.draft
        if self.draft <= 7 and isinstance(schema.get("$ref"), str):
            self.keywords = {"$ref": schema["$ref"]}
            return
        if self.identifier:
            self.base = _join(self.base, self.identifier)[0]
        self.keywords = {
            key: value
            for key, value in schema.items()
            if key in CONSTRAINTS and _SINCE_DRAFT.get(key, 0) <= self.draft
        }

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
                    place += "/" + str(step).replace("~", "~0").replace("/", "~1")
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
            if key in _DATA or not isinstance(value, dict | list):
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
        self._patterns: dict[str, Regex] = {}

    @lazy
    def _named(self) -> dict[tuple[str, str], Node]:
        """The nodes that have a URI or an anchor."""
        return _index(self.root)

    @lazy
    def _by_identity(self) -> dict[int, Node]:
        return {id(node.schema): node for node in self.root.walk()}

    def resolve(self, node: Node, keyword: str = "$ref") -> Node:
        """The target of a reference, which must lie in this document."""
        if keyword not in node.rewrites:
            reference = node.keywords[keyword]
            try:
                node.rewrites[keyword] = self._find(*_join(node.base, reference))
            except (LookupError, TypeError, ValueError, jsonschema_rs.ReferencingError):
                raise GuideError(
                    f"bad schema at {node.place}: {keyword} {reference} leads to nothing in the "
                    "schema (files and URLs are never opened)"
                ) from None
        return node.rewrites[keyword]

    def _find(self, uri: str, fragment: str) -> Node:
        if uri.startswith(_METASCHEMA_HOSTS) and (uri, "") not in self._named:
            metaschema = Node(_load_metaschema(uri), f"{uri}#", 2020, uri, is_made=False)
            self._named.update({(uri, ""): metaschema} | _index(metaschema))
        if fragment and not fragment.startswith("/"):
            return self._named[uri, fragment]
        resource = self.root if uri == self.root.base else self._named[uri, ""]
        target = resource.schema
        path: list[str | int] = []
        for step in unquote(fragment).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            path.append(int(name) if isinstance(target, list) else name)
            target = target[path[-1]]
        if not isinstance(target, dict | bool):
            raise TypeError
        return self._by_identity.get(id(target)) or resource.child(*path)

    def list_reachable(self) -> list[Node]:
        """The parts that can apply to a value, which unused definitions cannot."""
        nodes = {self.root: None}
        stack = [self.root]
        while stack:
            node = stack.pop()
            parts = node.list_parts(node.keywords) if node.keywords else []
            references = [key for key in REFERENCES if isinstance(node.keywords.get(key), str)]
            parts += [self.resolve(node, key) for key in references]
            stack += [part for part in parts if part not in nodes]
            nodes.update(dict.fromkeys(parts))
        return list(nodes)

    def read_pattern(self, source: str, place: str) -> Regex:
        if source not in self._patterns:
            try:
                self._patterns[source] = read_regex(source)
            except OutOfTimeError:
                raise
            except GuideError as error:
                raise GuideError(f"bad schema at {place}: {error}") from None
        return self._patterns[source]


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
