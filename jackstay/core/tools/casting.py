"""Gives types to arguments that a format writes without any, as `17` for a number or a string."""

from collections.abc import Iterator
from typing import Any

from jackstay.core.chat.call_format import Argument
from jackstay.core.chat.messages import Json

_TYPE_NAMES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def cast_arguments(arguments: dict[str, Argument], schema: Json) -> Json:
    """A text that reads as another value stays a string where the schema wants a string."""
    tables = [part.get("properties", {}) for part in _expand([schema], schema)]
    return {
        key: _cast(argument, _find_types([table.get(key) for table in tables], schema))
        for key, argument in arguments.items()
    }


def _cast(argument: Argument, types: set[str]) -> Any:
    if not argument.literals:
        return argument.text
    (literal,) = argument.literals
    is_wanted = "string" not in types or _TYPE_NAMES[type(literal)] & (types - {"string"})
    return literal if argument.text is None or is_wanted else argument.text


def _find_types(schemas: list[Any], root: Json) -> set[str]:
    types: set[str] = set()
    for part in _expand(schemas, root):
        named = part.get("type", [])
        types.update([named] if isinstance(named, str) else named)
        for value in [part["const"]] if "const" in part else part.get("enum", ()):
            types |= _TYPE_NAMES[type(value)]
    return types


def _expand(schemas: list[Any], root: Json) -> Iterator[Json]:
    """These schemas, with all that they combine or refer to."""
    followed: set[str] = set()
    while schemas:
        if not isinstance(schema := schemas.pop(), dict):
            continue
        yield schema
        schemas += [part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ())]
        if (ref := schema.get("$ref")) and ref not in followed:
            followed.add(ref)
            target: Any = root
            for key in ref.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            schemas.append(target)
