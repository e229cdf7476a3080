"""OpenAPI's `nullable: true`, rewritten as plain JSON Schema for both the masks and the check."""

from typing import Any
from urllib.parse import unquote

from jackstay.guides.limits import MAX_NESTING, tick
from jackstay.guides.schema.document import CONSTRAINTS, REFERENCES, Document

_FLAGS = ("nullable", "x-nullable")
_MAY_REFUSE_NULL = frozenset(("const", "allOf", "anyOf", "oneOf", "not", "if", *REFERENCES))
"""Besides `type` and `enum`."""


def spell_out_nullable(schema: dict[str, Any]) -> None:
    """In place. Null is allowed even beside an `enum` or a `$ref`, as generators mean it to be."""
    nodes = list(Document(schema, 2020).root.walk())
    wrapped = set()
    for node in nodes:
        part = node.schema
        if not any(part.get(flag) is True for flag in _FLAGS):
            continue
        if isinstance(part.get("type"), str) and _MAY_REFUSE_NULL.isdisjoint(part):
            part["type"] = list(dict.fromkeys([part["type"], "null"]))
            if isinstance(part.get("enum"), list) and None not in part["enum"]:
                part["enum"].append(None)
        else:
            wrapped.add(node)
    places = {node.place for node in wrapped}
    for node in nodes:
        if isinstance(reference := node.schema.get("$ref"), str):
            node.schema["$ref"] = _redirect(reference, places)
    for node in wrapped:
        moved = {key: node.schema.pop(key) for key in list(node.schema) if key in CONSTRAINTS}
        node.schema["anyOf"] = [moved, {"type": "null"}]


def _redirect(reference: str, wrapped_places: set[str]) -> str:
    """A pointer must follow the keywords that move into an `anyOf`."""
    place, *steps = reference.split("/", MAX_NESTING)
    redirected = [place]
    for step in steps:
        tick()
        if place in wrapped_places and step in CONSTRAINTS:
            redirected += ["anyOf", "0"]
        redirected.append(step)
        place += f"/{unquote(step)}"
    return "/".join(redirected)
