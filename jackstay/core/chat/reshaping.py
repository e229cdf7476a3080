"""A chat, rewritten so that a template with limited abilities renders every part of it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Literal

from jackstay.core.chat.messages import Json, join_paragraphs, make_call
from jackstay.core.chat.tool_prompt import tell_of_calls

IdStyle = Literal["given", "short", "named"]

_USER_FILLER = "Go on."


@dataclass(frozen=True, slots=True)
class CallStyle:
    """The way in which a template takes the calls of earlier turns."""

    ids: IdStyle = "given"
    """Mistral's templates want nine letters and digits. Kimi's show the function only in the id."""
    arguments_as_text: bool = False
    no_content: Literal[""] | None = ""
    """The content of a turn that only calls."""
    has_parallel_calls: bool = False
    keeps_words: bool = False
    """Whether it renders what the assistant says in a turn that also calls."""


@dataclass(frozen=True, slots=True)
class Abilities:
    """What a template renders without refusing or dropping it."""

    has_assistant: bool = True
    has_system: bool = False
    has_many_systems: bool = False
    repeats_roles: bool = False
    """Whether user and assistant need not take turns."""
    shows_tools: bool = False
    call_style: CallStyle | None = None
    """None if it renders no calls and results."""


def reshape(messages: list[Json], abilities: Abilities, instruction: str = "") -> list[Json]:
    """`instruction` is added to the system message. `messages` is left as it is."""
    style = abilities.call_style
    turns = list(_fit_calls(messages, style)) if style else tell_of_calls(messages)
    if not abilities.has_assistant:
        turns = [_quote(turn) if turn["role"] == "assistant" else turn for turn in turns]
    if instruction:
        turns = _gather_system(turns, instruction)
    if not abilities.has_many_systems:
        turns = _gather_system(turns)
        num_kept = 1 if abilities.has_system else 0
        turns = turns[:num_kept] + _fold_system_into_user(turns[num_kept:])
    return turns if abilities.repeats_roles else _alternate(turns)


def _fit_calls(messages: list[Json], style: CallStyle) -> Iterator[Json]:
    """Each result follows its call, since most templates pair them by order alone."""
    results = {m["tool_call_id"]: m for m in messages if "tool_call_id" in m}
    num_calls = 0
    for message in messages:
        if "tool_call_id" in message:
            continue
        if message["role"] == "tool":  # It answers no call, which many templates refuse.
            yield from tell_of_calls([message])
        elif calls := message.get("tool_calls"):
            rest = message
            if message["content"] and not style.keeps_words:
                yield {"role": "assistant", "content": message["content"]}
                rest = {**message, "content": ""}
            for group in [calls] if style.has_parallel_calls else [[call] for call in calls]:
                fitted = [_fit_call(call, num_calls + at, style) for at, call in enumerate(group)]
                num_calls += len(group)
                yield {**rest, "content": rest["content"] or style.no_content, "tool_calls": fitted}
                rest = {"role": "assistant", "content": ""}
                for call, new in zip(group, fitted, strict=True):
                    if result := results.get(call["id"]):
                        yield {**result, "tool_call_id": new["id"]}
        else:
            yield message


def _fit_call(call: Json, number: int, style: CallStyle) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    ids = {"given": call["id"], "short": f"call{number:05d}", "named": f"functions.{name}:{number}"}
    if style.arguments_as_text:
        arguments = json.dumps(arguments, ensure_ascii=False)
    return make_call(ids[style.ids], name, arguments)


def _quote(answer: Json) -> Json:
    return {"role": "user", "content": f"Your answer was: {answer['content']}"}


def _gather_system(turns: list[Json], addition: str = "") -> list[Json]:
    """Make one message of the system messages that open the chat."""
    opening = list(takewhile(lambda turn: turn["role"] == "system", turns))
    if len(opening) < 2 and not addition:
        return turns
    content = join_paragraphs(*(turn["content"] for turn in opening), addition)
    return [{"role": "system", "content": content}, *turns[len(opening) :]]


def _fold_system_into_user(turns: list[Json]) -> list[Json]:
    folded = []
    for is_users_side, group in groupby(turns, lambda turn: turn["role"] in ("system", "user")):
        members = list(group)
        if is_users_side and any(turn["role"] == "system" for turn in members):
            members = [_merge("user", members)]
        folded += members
    return folded


def _alternate(turns: list[Json]) -> list[Json]:
    """Make user and assistant take turns, the user first. Calls and results count as neither."""
    alternating = []
    expected = "user"
    for role, group in groupby(
        turns, lambda turn: "call" if "tool_calls" in turn else turn["role"]
    ):
        if role in ("assistant", "call") and expected == "user":
            alternating.append({"role": "user", "content": _USER_FILLER})
            expected = "assistant"
        elif role == "user" and expected == "assistant":
            alternating.append({"role": "assistant", "content": ""})
        if role in ("user", "assistant"):
            alternating.append(_merge(role, list(group)))
            expected = "assistant" if role == "user" else "user"
        else:
            alternating += group
    return alternating


def _merge(role: str, turns: list[Json]) -> Json:
    return {**turns[-1], "role": role, "content": join_paragraphs(*(t["content"] for t in turns))}
