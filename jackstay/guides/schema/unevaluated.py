"""`unevaluatedProperties`, as the `additionalProperties` of all the schemas beside it."""

from collections.abc import Iterator
from typing import Any

from jackstay.guides.limits import tick
from jackstay.guides.schema.document import Document, Node
from jackstay.guides.schema.keywords import OBJECT, read_members
from jackstay.guides.schema.shape import Shape
from jackstay.guides.translation import Keyword

_MEMBER_KEYWORDS = frozenset(
    ("properties", "patternProperties", "additionalProperties", "unevaluatedProperties")
)
_DYNAMIC_REFERENCES = frozenset(("$dynamicRef", "$recursiveRef"))


def limit_unevaluated(shape: Shape, owner: Node, document: Document) -> None:
    """Add the `unevaluatedProperties` of `owner` to a shape that is otherwise complete.

    A schema under `anyOf` or a condition evaluates keys only if the value fits it. The masks
    suppose that it may, and leave the rest to the final check.
    """
    certain, possible = _list_evaluators(owner, shape.failed_branches, document)
    if any(_evaluates_all(node, owner) for node in certain):
        return
    if any(not _MEMBER_KEYWORDS.isdisjoint(node.keywords) for node in possible):
        shape.leave_out(Keyword("unevaluatedProperties", owner.place), OBJECT)
    nodes = [*certain, *possible]
    if any(
        _evaluates_all(node, owner) or _DYNAMIC_REFERENCES & node.keywords.keys() for node in nodes
    ):
        return
    others = owner.child("unevaluatedProperties")
    patterns = {p: True for node in nodes for p in node.keywords.get("patternProperties", ())}
    ways: dict[str, list[Any]] = {}
    for node in nodes:
        for key in node.keywords.get("properties", ()):
            is_evaluated = node in certain or bool(patterns)
            ways.setdefault(key, [others]).append(is_evaluated or node.child("properties", key))
    rule = {
        "properties": {key: True in each or {"anyOf": each} for key, each in ways.items()},
        "patternProperties": patterns,
        "additionalProperties": others,
    }
    made = owner.make(("unevaluated", shape.failed_branches), rule)
    shape.member_rules += (read_members(made, document),)


def _evaluates_all(node: Node, owner: Node) -> bool:
    keywords = node.keywords
    return keywords.get("additionalProperties", False) is not False or (
        node is not owner and keywords.get("unevaluatedProperties", False) is not False
    )


def _list_evaluators(
    owner: Node, failed: frozenset[Node], document: Document
) -> tuple[dict[Node, None], list[Node]]:
    """The schemas that certainly apply to the owner's value, and those that may."""
    certain: dict[Node, None] = {}
    possible: dict[Node, None] = {}
    stack = [(owner, True)]
    while stack:
        tick()
        node, is_certain = stack.pop()
        found = certain if is_certain else possible
        if node not in found and node not in failed:
            found[node] = None
            stack += [(part, is_certain and always) for part, always in _list_parts(node, document)]
    return certain, [node for node in possible if node not in certain]


def _list_parts(node: Node, document: Document) -> Iterator[tuple[Node, bool]]:
    """The schemas for the same value, each with whether it applies whenever `node` does."""
    for keyword, value in node.keywords.items():
        if keyword == "$ref":
            yield document.resolve(node), True
        elif keyword in ("allOf", "oneOf", "anyOf"):
            # Of a `oneOf`, the shape has ruled out all branches but one.
            yield from ((part, keyword != "anyOf") for part in node.children(keyword))
        elif keyword in ("if", "then", "else"):
            yield node.child(keyword), False
        elif keyword in ("dependentSchemas", "dependencies"):
            keys = (key for key in value if not isinstance(value[key], list))
            yield from ((node.child(keyword, key), False) for key in keys)
