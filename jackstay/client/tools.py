"""Tools as typed Python functions, and the calls that a model makes of them."""

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import docstring_parser
from pydantic import TypeAdapter
from pydantic_core import to_json

from jackstay.client.outputs import index_quotes
from jackstay.errors import GuideError, RequestError
from jackstay.guides.schema.python_types import describe_type
from jackstay.types import CallPiece

Message = dict[str, Any]
Tool = Callable[..., Any] | Mapping[str, Any]
"""A typed function, a Pydantic model, or a dict in OpenAI's shape."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    """They satisfy the function's schema."""
    function: Callable[..., Any] | None = field(default=None, repr=False, compare=False)
    """None for a tool that was given as a dict."""
    quotes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Where the quotes among the arguments stand in their source, as in `Reply.quotes`."""

    def run(self) -> Any:
        """Call the function, with each argument converted to its parameter's type."""
        if self.function is None:
            raise RequestError(f"the tool {self.name} is a dict, so there is no function to run")
        return _adapt(self.function).validate_json(json.dumps(self.arguments))

    def result(self, value: Any) -> Message:
        """The message that tells the model what the call returned."""
        content = value if isinstance(value, str) else to_json(value, fallback=str).decode()
        return {"role": "tool", "tool_call_id": self.id, "content": content}

    def as_openai(self) -> Message:
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


def tool_inputs(tools: Sequence[Tool], choice: str) -> dict[str, Any]:
    """`choice` is "auto", "required", "none" or a function's name."""
    try:
        inputs: dict[str, Any] = {
            "tools": json.dumps(list(map(_describe, tools)), ensure_ascii=False)
        }
    except TypeError as error:
        raise RequestError(f"tools: {error}") from None
    if choice in ("auto", "required", "none"):
        return inputs | {"tool_choice": choice}
    named = {"tool_choice": "required", "allowed_tools": [choice], "parallel_tool_calls": False}
    return inputs | named


def read_calls(pieces: list[CallPiece], tools: Sequence[Tool]) -> list[ToolCall]:
    functions = {tool.__name__: tool for tool in tools if callable(tool)}
    return [
        ToolCall(
            call["id"],
            call["name"],
            json.loads(call["arguments"]),
            functions.get(call["name"]),
            index_quotes(call.get("quotes", ())),
        )
        for call in pieces
    ]


async def answer_call(call: ToolCall) -> Message:
    """Run a call. A function that blocks holds up no other request."""
    value = await asyncio.to_thread(call.run)
    return call.result(await value if inspect.isawaitable(value) else value)


def _adapt(function: Any) -> TypeAdapter[Any]:
    """To Pydantic a function is the type of its arguments, and validating them calls it."""
    return TypeAdapter(function)


def _describe(tool: Tool) -> Mapping[str, Any]:
    if isinstance(tool, Mapping):
        return dict(tool)
    if not getattr(tool, "__name__", "").isidentifier():
        raise RequestError(f"a tool is a dict, or a function or class with a name, not {tool!r}")
    try:
        schema = describe_type(tool)
    except GuideError as error:
        raise RequestError(f"the tool {tool.__name__} has no JSON schema: {error}") from None
    doc = docstring_parser.parse(tool.__doc__ or "")
    descriptions = {param.arg_name: param.description for param in doc.params}
    schema.pop("description", None)
    for name, parameter in schema.get("properties", {}).items():
        parameter.pop("title", None)  # It only repeats the name.
        if descriptions.get(name):
            parameter.setdefault("description", descriptions[name])
    described = {"description": doc.description.strip()} if doc.description else {}
    function = {"name": tool.__name__, **described, "parameters": schema}
    return {"type": "function", "function": function}
