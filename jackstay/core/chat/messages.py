"""The inputs `messages` and `tools`, read into the one form that the rest of the core uses.

A message has a `role` and a text `content`. An assistant's may have `tool_calls`, each with an `id`
and its arguments as a dict. A result names its call in `tool_call_id` and its function in `name`.
"""

from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic_core import from_json
from typing_extensions import TypedDict

from jackstay.core.validation import explain
from jackstay.errors import RequestError

Json = dict[str, Any]

# Templates differ in the key under which they look for a turn's thinking.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# The keywords of a schema that hold plain values, and those that hold schemas by name.
_VALUE_KEYWORDS = ("const", "default", "enum", "examples")
_TABLE_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


class _TextPart(TypedDict):
    type: Literal["text"]
    text: str


class _CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[Json | str | None]


class _Call(TypedDict):
    id: NotRequired[str | int | None]
    function: _CalledFunction


@with_config(ConfigDict(extra="allow"))
class _Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[_TextPart] | None]
    tool_calls: NotRequired[list[_Call] | None]
    tool_call_id: NotRequired[str | int | None]


@with_config(ConfigDict(extra="allow"))
class _Function(TypedDict):
    name: str
    description: NotRequired[str | None]
    parameters: NotRequired[Json | None]


class _Tool(TypedDict):
    function: _Function


_MESSAGES = TypeAdapter(list[_Message])
_TOOLS = TypeAdapter(list[_Tool])


def read_messages(text: str) -> list[Json]:
    messages = [_read_message(message) for message in parse_input("messages", _MESSAGES, text)]
    if not messages:
        raise RequestError("`messages` is empty.")
    _pair_results_with_calls(messages)
    return messages


def read_tools(text: str) -> list[Json]:
    tools = parse_input("tools", _TOOLS, text)
    return [{"type": "function", "function": _drop_null_keywords(t["function"])} for t in tools]


def parse_input(name: str, adapter: TypeAdapter[Any], text: str) -> Any:
    """Read an input that holds JSON."""
    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        raise RequestError(explain(error, name)) from None


def make_call(id_: str, name: str, arguments: Json | str) -> Json:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _read_message(given: Json) -> Json:
    message = _without_nulls(given)
    content = message.get("content", "")
    message["content"] = (
        content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    )
    if message["role"] == "developer":
        message["role"] = "system"
    # Some templates go by whether a key is there, so an empty one is left out.
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant":
            raise RequestError("`messages`: only an assistant's message has `tool_calls`.")
        message["tool_calls"] = [_read_call(_without_nulls(call)) for call in calls]
    thoughts = [message.pop(key, None) for key in _REASONING_KEYS]
    if thought := next(filter(None, thoughts), None):
        message.update(dict.fromkeys(_REASONING_KEYS, thought))
    return message


def _read_call(call: Json) -> Json:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            parsed = from_json(arguments)
        except ValueError:  # Such as a call that `max_tokens` cut.
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else {"malformed_arguments": arguments}
    return make_call(str(call.get("id", "")), call["function"]["name"], arguments)


def _pair_results_with_calls(messages: list[Json]) -> None:
    """Give every call an id of its own. Results that share an id, or have none, go in order."""
    used_ids: set[str] = set()
    # The latest turn's unanswered calls, by the id that they came with, the first one last.
    waiting: dict[str, list[Json]] = {}

    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = {}
            for call in reversed(calls):
                waiting.setdefault(call["id"], []).append(call)
            for call in calls:
                while not call["id"] or call["id"] in used_ids:
                    call["id"] += f"call{len(used_ids):05d}"
                used_ids.add(call["id"])
        elif message["role"] == "tool":
            given_id = str(message.pop("tool_call_id", ""))
            if answered := waiting.get(given_id):
                call = answered.pop()
                message.update(tool_call_id=call["id"], name=call["function"]["name"])


def _drop_null_keywords(schema: Any, are_keys_names: bool = False) -> Any:
    """Clients in typed languages write `"required": null` for a keyword that they do not set."""
    if isinstance(schema, list):
        return [_drop_null_keywords(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if are_keys_names:
        return {
            name: _drop_null_keywords({} if part is None else part) for name, part in schema.items()
        }
    return {
        key: part if key in _VALUE_KEYWORDS else _drop_null_keywords(part, key in _TABLE_KEYWORDS)
        for key, part in schema.items()
        if part is not None or key in ("const", "default")
    }


def _without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}
