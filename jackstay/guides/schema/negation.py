"""Turns `not` inside out: a value breaks a schema if it breaks any one keyword."""

from collections.abc import Iterator
from typing import Any

from jackstay.guides.schema.document import Document, Node
from jackstay.guides.schema.formats import KNOWN_FORMATS
from jackstay.guides.schema.keywords import (
    describe_value,
    read_bounds,
    read_types,
    spell_out_conditions,
    split_items,
)
from jackstay.guides.schema.shape import ALL_TYPES

_COUNTS = {"Length": "string", "Items": "array", "Properties": "object"}
_UNMASKED = {
    "multipleOf": "number",
    "uniqueItems": "array",
    "unevaluatedItems": "array",
    "patternProperties": "object",
    "unevaluatedProperties": "object",
}


def negate(node: Node, document: Document) -> Node:
    if "breaches" not in node.rewrites:
        breaches = [True] if node.schema is False else list(_list_breaches(node, document))
        node.make("breaches", {"anyOf": breaches})
    return node.rewrites["breaches"]


def _list_breaches(node: Node, document: Document) -> Iterator[Any]:
    for is_low, bound in read_bounds(node):
        side = "Maximum" if is_low else "Minimum"
        yield {"type": "number", side.lower() if bound.is_open else f"exclusive{side}": bound.value}
    for _, condition in spell_out_conditions(node):
        yield {"not": condition}
    yield from _list_array_breaches(node)
    yield from _list_object_breaches(node)
    for keyword, value in node.keywords.items():
        if keyword[3:] in _COUNTS and keyword.startswith("max"):
            yield {"type": _COUNTS[keyword[3:]], f"min{keyword[3:]}": value + 1}
        elif keyword[3:] in _COUNTS and value > 0:
            yield {"type": _COUNTS[keyword[3:]], f"max{keyword[3:]}": value - 1}
        elif keyword in _UNMASKED and value is not (keyword != "uniqueItems") and value != {}:
            yield {"type": _UNMASKED[keyword], "unmasked": keyword}
        else:
            yield from _list_keyword_breaches(node, keyword, document)


def _list_keyword_breaches(node: Node, keyword: str, document: Document) -> Iterator[Any]:
    value = node.keywords[keyword]
    match keyword:
        case "type":
            yield {"type": sorted(ALL_TYPES - read_types(value))}
        case "enum" | "const":
            values = value if keyword == "enum" else [value]
            compound = [each for each in values if isinstance(each, dict | list)]
            yield {
                "notEnum": [each for each in values if not isinstance(each, dict | list)],
                "allOf": [{"not": describe_value(each)} for each in compound],
            }
        case "notEnum":
            yield {"enum": value}
        case "pattern" | "notPattern":
            yield {"type": "string", "notPattern" if keyword == "pattern" else "pattern": value}
        case "format" if value in KNOWN_FORMATS:
            yield {"type": "string", "unmasked": keyword}
        case "$ref":
            yield {"not": document.resolve(node)}
        case "$dynamicRef" | "$recursiveRef":
            yield {"unmasked": keyword}
        case "not":
            yield node.child("not")
        case "allOf":
            yield from ({"not": part} for part in node.children(keyword))
        case "anyOf":
            yield {"allOf": [{"not": part} for part in node.children(keyword)]}
        case "oneOf":
            parts = node.children(keyword)
            yield {"allOf": [{"not": part} for part in parts]}
            for index, part in enumerate(parts[:-1]):
                yield {"allOf": [part, {"anyOf": parts[index + 1 :]}]}


def _list_array_breaches(node: Node) -> Iterator[Any]:
    prefix, rest = split_items(node)
    for index, item in enumerate(prefix):
        breach = [*[True] * index, item.negation]
        yield {"type": "array", "minItems": index + 1, "prefixItems": breach}
    if rest and rest.schema is False:
        yield {"type": "array", "minItems": len(prefix) + 1}
    elif rest and rest.keywords:
        yield {
            "type": "array",
            **({"unmasked": "items"} if prefix else {"contains": rest.negation}),
        }
    if "minContains" in node.keywords or "maxContains" in node.keywords:
        yield {"type": "array", "unmasked": "contains"}
    elif "contains" in node.keywords:
        yield {"type": "array", "items": node.child("contains").negation}


def _list_object_breaches(node: Node) -> Iterator[Any]:
    for key in node.keywords.get("required", ()):
        yield {"type": "object", "properties": {key: False}}
    for key in node.keywords.get("properties", ()):
        member = node.child("properties", key)
        if member.keywords or member.schema is False:
            yield {"type": "object", "required": [key], "properties": {key: member.negation}}
    if node.keywords.get("additionalProperties", True) not in (True, {}):
        yield {"type": "object", "breaksAdditionalPropertiesOf": node}
    if "propertyNames" in node.keywords:
        yield {"type": "object", "unmasked": "propertyNames"}
