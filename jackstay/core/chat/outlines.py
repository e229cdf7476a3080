"""A chat's outline: its roles and calls without their texts. Probe chats are made from outlines.

An outline has a word for each message. Its letter is the role, a capital if the message has text.
After `a` comes the number of calls, and after `t` which of the chat's calls the result answers.
So `S U a2 T0 T1` is a system message, a question, two calls and their results.
"""

import re
from itertools import count

from jackstay.core.chat.messages import Json, make_call

_ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
_PROBE_TEXT = re.compile(r"probe\d+x")


def outline_of(messages: list[Json]) -> str:
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    numbers = {call["id"]: number for number, call in enumerate(calls)}
    words = []
    for message in messages:
        letter = message["role"][0].upper() if message["content"] else message["role"][0]
        number = numbers.get(message.get("tool_call_id"), len(message.get("tool_calls", ())) or "")
        words.append(f"{letter}{number}")
    return " ".join(words)


def make_probe_chat(outline: str) -> list[Json]:
    """A chat of this outline, in which each text, name and argument is a word of its own."""
    texts = (f"probe{number}x" for number in count())
    messages: list[Json] = []
    calls: list[Json] = []
    for word in outline.split():
        letter, number = word[0], word[1:]
        message: Json = {"role": _ROLES[letter.lower()], "content": ""}
        if letter.isupper():
            message["content"] = next(texts)
        if number and message["role"] == "tool":
            call = calls[int(number)]
            message.update(tool_call_id=call["id"], name=call["function"]["name"])
        elif number:
            ids = (f"call_{len(calls) + at:024d}" for at in range(int(number)))
            new = [make_call(id_, next(texts), {"key": next(texts)}) for id_ in ids]
            message["tool_calls"] = new
            calls += new
        messages.append(message)
    return messages


def keeps_every_text(probe_chat: list[Json], rendered: str) -> bool:
    texts = set(_PROBE_TEXT.findall(str(probe_chat)))
    return bool(rendered) and texts <= set(_PROBE_TEXT.findall(rendered))
