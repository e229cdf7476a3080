"""The calls that a request allows, and the schema of each function's arguments."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from jackstay.core.chat.call_format import CallFormat
from jackstay.core.chat.messages import Json
from jackstay.core.tools.opening import OpeningPatterns
from jackstay.errors import RequestError
from jackstay.guides import Guide
from jackstay.types import FUNCTION_NAME, Request

MAX_CALLS = 16

# A schema with none of these says nothing of keys, which for a function means that it takes none.
_ABOUT_KEYS = ("properties", "patternProperties", "required", "$ref", "allOf", "anyOf", "oneOf")


@dataclass(frozen=True, slots=True)
class Toolbox:
    schemas: dict[str, Json]
    """By the function's name."""
    guides: dict[str, Guide]
    must_call: bool
    max_calls: int
    call_format: CallFormat
    openings: OpeningPatterns

    def name_guides(self) -> dict[str, Guide]:
        """The guides by what an error calls them. A malformed one is refused at once, and not on
        the day when its function is called.
        """
        return {f"tools: the parameters of {name}": guide for name, guide in self.guides.items()}


def make_toolbox(request: Request, tools: Sequence[Json], call_format: CallFormat) -> Toolbox:
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if not functions:
        raise RequestError("`tool_choice` needs a function in `tools`.")
    if malformed := [name for name in functions if not re.fullmatch(FUNCTION_NAME, name)]:
        raise RequestError(f"`tools`: {malformed[0][:200]!r} does not match {FUNCTION_NAME}.")
    if len(functions) < len(tools):
        raise RequestError("Two functions in `tools` have the same name.")
    names = request.allowed_tools or functions
    if unknown := [name for name in names if name not in functions]:
        raise RequestError(f"`tools` has no function named {unknown[0][:200]!r}.")
    schemas = {name: _read_schema(name, functions[name].get("parameters", {})) for name in names}
    max_calls = 1 if request.parallel_tool_calls is False else MAX_CALLS
    return Toolbox(
        schemas,
        guides={name: _make_guide(schema, request) for name, schema in schemas.items()},
        must_call=request.tool_choice == "required",
        max_calls=max_calls,
        call_format=call_format,
        openings=OpeningPatterns(call_format, schemas),
    )


def _make_guide(schema: Json, request: Request) -> Guide:
    source = json.dumps(schema, ensure_ascii=False)
    return Guide.from_wire("json_schema", source, bool(request.extra_properties))


def _read_schema(name: str, parameters: Json) -> Json:
    if parameters.get("type", "object") != "object":
        raise RequestError(f'`tools`: the parameters of {name} must have the "type" "object".')
    schema = {"type": "object", **parameters}
    if not any(map(schema.get, _ABOUT_KEYS)):
        schema.setdefault("additionalProperties", False)
    return schema
