"""Tools, calls and results as plain turns, for a chat template that knows nothing of them."""

import json
from itertools import groupby
from typing import Any

Message = dict[str, Any]

# Not the usual "name": a small model confuses that key with a parameter of the same name.
_INSTRUCTION = (
    "You can call these functions:\n{functions}\n"
    'To call one, reply with only {{"function": <function name>, "arguments": <JSON object>}}. '
    "If none is needed, or you have its result, answer in plain words."
)
_USER_SIDE = ("user", "tool")
_AFTER_RESULTS = "Answer in plain words, unless you need another call."


def spell_out_tools(messages: list[Message], tools: list[Message] | None) -> list[Message]:
    """Rewrite a chat so that it holds only the roles and keys that every template renders."""
    turns = _tell_of_calls(messages)
    if not tools:
        return turns
    if messages[-1]["role"] == "tool":
        turns[-1] = _extended(turns[-1], f"\n{_AFTER_RESULTS}")
    functions = "\n".join(_describe(tool["function"]) for tool in tools)
    instruction = _INSTRUCTION.format(functions=functions)
    if turns[0]["role"] == "system":
        return [_extended(turns[0], f"\n\n{instruction}"), *turns[1:]]
    return [{"role": "system", "content": instruction}, *turns]


def _describe(function: Message) -> str:
    details = {key: value for key, value in function.items() if key != "name"}
    return _as_json({"function": function["name"], **details})


def _tell_of_calls(messages: list[Message]) -> list[Message]:
    """Calls and results become the user's words: a small model repeats a call that it sees itself
    make. They join the user's turns around them, because many templates insist on alternation.
    """
    turns: list[Message] = []
    for is_users, group in groupby(_split_off_notes(messages), lambda m: m["role"] in _USER_SIDE):
        members = list(group)
        if is_users and any(member["role"] == "tool" for member in members):
            members = [{"role": "user", "content": "\n\n".join(m["content"] for m in members)}]
        turns += members
    return turns


def _split_off_notes(messages: list[Message]) -> list[Message]:
    """Give each call, together with its result, one message of the role "tool"."""
    split: list[Message] = []
    unanswered: dict[str, Message] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            if message.get("content"):
                split.append({"role": message["role"], "content": message["content"]})
            for call in calls:
                name, arguments = call["function"]["name"], _as_json(call["function"]["arguments"])
                split.append({"role": "tool", "content": f"You called {name} with {arguments}."})
                if "id" in call:
                    unanswered[str(call["id"])] = split[-1]
        elif message["role"] != "tool":
            split.append(message)
        elif note := unanswered.pop(str(message.get("tool_call_id")), None):
            note["content"] += f" Its result: {message['content']}"
        else:
            split.append({"role": "tool", "content": f"Result: {message['content']}"})
    return split


def _extended(turn: Message, text: str) -> Message:
    return {**turn, "content": turn["content"] + text}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
