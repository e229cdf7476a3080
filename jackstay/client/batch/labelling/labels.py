"""Which labels and fields a guide declares."""

import json
from collections.abc import Iterator
from typing import Any

from jackstay.client.batch.values import pointer_to, to_text
from jackstay.guides import Guide

_MAX_SCHEMAS_VISITED = 2000


def list_choices(guide: Guide | None) -> list[str]:
    if guide is None or guide.kind != "choice":
        return []
    return list(dict.fromkeys(json.loads(guide.source)))


def list_properties(guide: Guide | None) -> dict[str, Any]:
    """The schema of each top-level property."""
    root = _read_schema(guide)
    properties = root.get("properties", {})
    return {name: _follow_ref(schema, root) for name, schema in properties.items()}


def find_labels(guide: Guide | None) -> dict[str, list[str]]:
    """The options of a choice, or of each enum and boolean in a schema, by JSON pointer."""
    if choices := list_choices(guide):
        return {"": [choice.strip() for choice in choices]}
    labels: dict[str, list[str]] = {}
    for pointer, schema in _walk(_read_schema(guide)):
        is_boolean = schema.get("type") == "boolean"
        if members := schema.get("enum", [True, False] if is_boolean else None):
            labels.setdefault(pointer, []).extend(to_text(each).strip() for each in members)
    return labels


def _read_schema(guide: Guide | None) -> dict[str, Any]:
    schema = json.loads(guide.source) if guide and guide.kind == "json_schema" else None
    return schema if isinstance(schema, dict) else {}


def _walk(root: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Breadth first, and only so far, since a schema may refer to itself."""
    queue = [("", root)]
    for pointer, entry in queue:
        if isinstance(schema := _follow_ref(entry, root), dict):
            yield pointer, schema
            for name, each in schema.get("properties", {}).items():
                queue.append((pointer_to(name, pointer), each))
            queue += [(pointer, each) for each in schema.get("anyOf", ())]
            del queue[_MAX_SCHEMAS_VISITED:]


def _follow_ref(schema: Any, root: dict[str, Any]) -> Any:
    """Pydantic puts each Enum and nested model under `$defs`."""
    if not isinstance(schema, dict) or "$ref" not in schema:
        return schema
    section, _, name = schema["$ref"].removeprefix("#/").partition("/")
    return root[section].get(name) if section in root.keys() & {"$defs", "definitions"} else None
