"""Tools, calls and results as plain turns, for a chat template that knows nothing of them."""

import json
from itertools import groupby

from jackstay.core.chat.messages import Json, join_paragraphs

_INSTRUCTION = (
    "You can call these functions:\n{functions}\n"
    "To call one, reply with only {example}. "
    "If none is needed, or you have its result, answer in plain words."
)
_AFTER_RESULTS = "Answer in plain words, unless you need another call."


def describe_tools(tools: list[Json], example: str) -> str:
    """The functions, and how to call one."""
    functions = "\n".join(_describe(tool["function"]) for tool in tools)
    return _INSTRUCTION.format(functions=functions, example=example)


def tell_of_calls(messages: list[Json]) -> list[Json]:
    """Calls and results become the user's words: a small model repeats a call that it sees itself
    make. They join the user's turns around them, because many templates insist on alternation.
    """
    turns: list[Json] = []
    for is_users, group in groupby(_note_calls(messages), lambda m: m["role"] in ("user", "tool")):
        members = list(group)
        if is_users and any(member["role"] == "tool" for member in members):
            closing = _AFTER_RESULTS if members[-1]["role"] == "tool" else ""
            content = join_paragraphs(*(member["content"] for member in members), closing)
            members = [{"role": "user", "content": content}]
        turns += members
    return turns


def _note_calls(messages: list[Json]) -> list[Json]:
    """Give each call, together with its result, one message of the role "tool"."""
    results = {m["tool_call_id"]: m["content"] for m in messages if "tool_call_id" in m}
    noted = []
    for message in messages:
        if calls := message.get("tool_calls"):
            if message["content"]:
                noted.append({"role": "assistant", "content": message["content"]})
            notes = (_note(call["function"], results.get(call["id"])) for call in calls)
            noted += [{"role": "tool", "content": note} for note in notes]
        elif message["role"] != "tool":
            noted.append(message)
        elif "tool_call_id" not in message:
            noted.append({"role": "tool", "content": f"Result: {message['content']}"})
    return noted


def _note(function: Json, result: str | None) -> str:
    note = f"You called {function['name']} with {_as_json(function['arguments'])}."
    return note if result is None else f"{note} Its result: {result}"


def _describe(function: Json) -> str:
    details = {key: value for key, value in function.items() if key != "name"}
    return _as_json({"function": function["name"], **details})


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
