"""Tools, calls and results as plain turns, for a chat template that knows nothing of them."""

import json
from typing import Any

Message = dict[str, Any]

# Not the usual "name": a small model confuses that key with a parameter of the same name.
_INSTRUCTION = (
    "You can call these functions:\n{functions}\n"
    'To call one, reply with only {{"function": <function name>, "arguments": <JSON object>}}. '
    "If none is needed, or you have its result, answer in plain words."
)


def spell_out_tools(messages: list[Message], tools: list[Message] | None) -> list[Message]:
    """Rewrite a chat so that it holds only the roles and keys that every template renders."""
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        turn = _result_turn(message) if is_result else _with_calls_as_text(message)
        # Many templates insist that user and assistant alternate.
        if follows_result and turn["role"] == "user":
            turn = {**turn, "content": f"{turns.pop()['content']}\n{turn['content']}"}
        turns.append(turn)
        follows_result = is_result
    if not tools:
        return turns
    functions = "\n".join(_as_json(tool.get("function", tool)) for tool in tools)
    instruction = _INSTRUCTION.format(functions=functions)
    if turns and turns[0]["role"] == "system":
        return [{**turns[0], "content": f"{turns[0]['content']}\n\n{instruction}"}, *turns[1:]]
    return [{"role": "system", "content": instruction}, *turns]


def _result_turn(message: Message) -> Message:
    name = message.get("name") or "the function"
    return {"role": "user", "content": f"Result of {name}: {message['content']}"}


def _with_calls_as_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [_as_json({"function": f["name"], "arguments": f["arguments"]}) for f in functions]
    return {
        "role": message["role"],
        "content": "\n".join(filter(None, [message.get("content"), *calls])),
    }


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
