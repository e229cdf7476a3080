"""Tools, calls and results as plain turns, for a chat template that knows nothing of them."""

import json
from collections.abc import Iterator
from itertools import groupby

from jackstay.core.chat.messages import Json, join_paragraphs

_INSTRUCTION = (
    "You can call these functions:\n{functions}\n"
    "To call one, reply with only {example}. "
    "If none is needed, or you have its result, answer in plain words."
)
_AFTER_RESULTS = "Now answer me in plain words."


def describe_tools(tools: list[Json], example: str) -> str:
    """The functions, and how to call one."""
    functions = "\n".join(_describe(tool["function"]) for tool in tools)
    return _INSTRUCTION.format(functions=functions, example=example)


def tell_of_calls(messages: list[Json]) -> list[Json]:
    """Calls become the assistant's text, in the format that our prompt teaches, and results the
    user's. Those join the user's turns around them, because many templates insist on alternation.
    """
    turns: list[Json] = []
    for is_users, group in groupby(_spell_calls(messages), lambda m: m["role"] in ("user", "tool")):
        members = list(group)
        if is_users and any(member["role"] == "tool" for member in members):
            closing = _AFTER_RESULTS if members[-1]["role"] == "tool" else ""
            content = join_paragraphs(*(member["content"] for member in members), closing)
            members = [{"role": "user", "content": content}]
        turns += members
    return turns


def _spell_calls(messages: list[Json]) -> Iterator[Json]:
    results = {m["tool_call_id"]: m["content"] for m in messages if "tool_call_id" in m}
    for message in messages:
        if calls := message.get("tool_calls"):
            lines = [message["content"], *(_spell_call(call["function"]) for call in calls)]
            yield {"role": "assistant", "content": "\n".join(filter(None, lines))}
            for number, call in enumerate(calls, 1):
                if call["id"] in results:
                    label = f"Result {number}" if len(calls) > 1 else "Result"
                    yield {"role": "tool", "content": f"{label}: {results[call['id']]}"}
        elif message["role"] != "tool":
            yield message
        elif "tool_call_id" not in message:
            yield {"role": "tool", "content": f"Result: {message['content']}"}


def _spell_call(function: Json) -> str:
    return _as_json({"function": function["name"], "arguments": function["arguments"]})


def _describe(function: Json) -> str:
    details = {key: value for key, value in function.items() if key != "name"}
    return _as_json({"function": function["name"], **details})


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
