"""What the keywords of every draft mean, each read in one place."""

from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from jackstay.guides.grammar.automaton import Automaton
from jackstay.guides.schema.document import Document, Node
from jackstay.guides.schema.formats import KNOWN_FORMATS
from jackstay.guides.schema.shape import (
    NUMBERS,
    Bound,
    ItemRule,
    MemberRule,
    PatternRule,
    Scalar,
    Shape,
)
from jackstay.guides.translation import Keyword

ARRAY, OBJECT = frozenset(["array"]), frozenset(["object"])

_BOUNDS = frozenset(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"))
_MINIMA = {"minLength": "min_length", "minItems": "min_items", "minProperties": "min_members"}
_MAXIMA = {"maxLength": "max_length", "maxItems": "max_items", "maxProperties": "max_members"}
_MEMBER_KEYWORDS = ("properties", "patternProperties", "additionalProperties")


def read_types(value: str | list[str]) -> frozenset[str]:
    return _read_types(value) if isinstance(value, str) else _read_types(*value)


@lru_cache(maxsize=256)
def _read_types(*names: str) -> frozenset[str]:
    return frozenset(names) - {"number"} | (NUMBERS if "number" in names else frozenset())


def read_bounds(node: Node) -> Iterator[tuple[bool, Bound]]:
    """Each bound on numbers, after whether it is a lower one."""
    for side in ("Minimum", "Maximum"):
        closed, open_ = node.keywords.get(side.lower()), node.keywords.get(f"exclusive{side}")
        if closed is not None:
            yield side == "Minimum", Bound(Decimal(str(closed)), is_open=open_ is True)
        if open_ is not None and not isinstance(open_, bool):
            yield side == "Minimum", Bound(Decimal(str(open_)), is_open=True)


def split_items(node: Node) -> ItemRule:
    is_listed = isinstance(node.keywords.get("items"), list)
    prefix, rest = ("items", "additionalItems") if is_listed else ("prefixItems", "items")
    return ItemRule(
        tuple(node.children(prefix)) if prefix in node.keywords else (),
        node.child(rest) if rest in node.keywords else None,
    )


def read_members(node: Node, document: Document) -> MemberRule:
    keywords = node.keywords
    patterns = {}
    for source in keywords.get("patternProperties", ()):
        regex = document.read_pattern(source, node.place)
        patterns[regex] = (Automaton([regex.anywhere]), node.child("patternProperties", source))
    return MemberRule(
        node,
        {key: node.child("properties", key) for key in keywords.get("properties", ())},
        patterns,
        node.child("additionalProperties") if "additionalProperties" in keywords else None,
    )


def describe_value(value: Any) -> dict[str, Any]:
    """The schema of just this value, with `const` only for scalars."""
    if isinstance(value, list):
        items = [describe_value(item) for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        return {
            "type": "object",
            "properties": {key: describe_value(member) for key, member in value.items()},
            "required": list(value),
            "additionalProperties": False,
        }
    return {"const": value}


def spell_out_conditions(node: Node) -> Iterator[tuple[str, Node]]:
    """`if` and the dependencies, each as an `anyOf`, after its keyword."""
    keywords = node.keywords
    if "if" in keywords and ("then" in keywords or "else" in keywords):
        test = node.child("if")
        then, otherwise = (node.child(key) if key in keywords else True for key in ("then", "else"))
        cases = [{"allOf": [test, then]}, {"allOf": [otherwise, test.negation]}]
        yield "if", node.make("if", {"anyOf": cases})
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        for key, need in keywords.get(keyword, {}).items():
            then_ = {"required": need} if isinstance(need, list) else node.child(keyword, key)
            present = {"type": "object", "required": [key], "allOf": [then_]}
            absent = {"properties": {key: False}}
            yield keyword, node.make((keyword, key), {"anyOf": [absent, present]})


def constrain(shape: Shape, node: Node, keyword: str, document: Document) -> None:
    """Add a keyword that offers no alternatives."""
    value = node.keywords[keyword]
    if keyword == "type":
        shape.types &= read_types(value)
    elif keyword in _MEMBER_KEYWORDS:
        if keyword == next(key for key in _MEMBER_KEYWORDS if key in node.keywords):
            shape.member_rules += (read_members(node, document),)
    elif keyword == "required":
        shape.required = tuple(dict.fromkeys([*shape.required, *value]))
    elif keyword in _MINIMA:
        setattr(shape, _MINIMA[keyword], max(getattr(shape, _MINIMA[keyword]), int(value)))
    elif keyword in _MAXIMA:
        limit = getattr(shape, _MAXIMA[keyword])
        setattr(shape, _MAXIMA[keyword], int(value if limit is None else min(limit, value)))
    elif keyword in _BOUNDS:
        for is_low, bound in read_bounds(node):
            if is_low:
                shape.low = max(shape.low or bound, bound)
            else:
                shape.high = min(shape.high or bound, bound, key=lambda b: (b.value, not b.is_open))
    else:
        _constrain_further(shape, node, keyword, document)


def _constrain_further(shape: Shape, node: Node, keyword: str, document: Document) -> None:
    value, origin = node.keywords[keyword], Keyword(keyword, node.place)
    match keyword:
        case "notEnum":
            shape.excluded |= frozenset(map(Scalar.of, value))
        case "multipleOf":
            shape.divisors += ((Decimal(str(value)), node.place),)
        case "pattern" | "notPattern":
            regex = document.read_pattern(value, node.place)
            shape.patterns += (PatternRule(regex, keyword == "pattern", node.place),)
        case "format" if value in KNOWN_FORMATS:
            shape.formats += ((value, node.place),)
        case "items" | "prefixItems":
            shape.item_rules += (split_items(node),)
        case "uniqueItems" if value:
            shape.unique_at = node.place
        case "contains" if node.keywords.get("minContains", 1) > 0:
            shape.contained += (node.child(keyword),)
        case "minContains" | "maxContains" if "contains" in node.keywords:
            if keyword == "maxContains" or value > 1:
                shape.leave_out(origin, ARRAY)
        case "unevaluatedItems" if value is not True:
            shape.leave_out(origin, ARRAY)
        case "propertyNames":
            shape.key_schemas += (node.child(keyword),)
        case "unevaluatedProperties":
            shape.unevaluated += (node,)
        case "unmasked":
            shape.leave_out(Keyword(value, node.place))
