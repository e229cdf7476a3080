"""Learns a model's call format by looking at how its template renders probe calls."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

from jackstay.core.chat.call_format import ArgumentSyntax, CallFormat, ValueSyntax
from jackstay.core.chat.markers import Markers
from jackstay.core.chat.messages import Json, make_call
from jackstay.models.tokenizer import Tokenizer

QUESTION, _WORDS = "ProbeQuestion", "ProbeWords"
NAME, OTHER_NAME = "probe_function", "probe_other"
KEY, _OTHER_KEY = "probe_key", "probe_later_key"
_STRING, _NUMBER = "ProbeValue", 70315
_HARD_STRING = 'a "b", c\nd'
_EVERY_KIND = {KEY: _HARD_STRING, "probe_list": [1.5, "e", {"f": True}], "probe_truth": False}

RenderReply = Callable[[Json | None], str]
"""Renders `QUESTION` and an assistant's message, or with None the prompt for one.

Returns "" if the template refuses.
"""


def learn_format(tokenizer: Tokenizer, render: RenderReply) -> CallFormat | None:
    """None if calls are not rendered, or in no way that can be read back."""
    # A probe text that is missing makes `str.index` raise.
    with suppress(ValueError):
        return _Learner(tokenizer, render).learn()
    return None


class _Learner:
    def __init__(self, tokenizer: Tokenizer, render: RenderReply) -> None:
        self._render = render
        sample = render(_calling(_EVERY_KIND)) + render(_calling(_EVERY_KIND, {}))
        self._markers = Markers(tokenizer, sample)
        ends = tokenizer.hf.convert_ids_to_tokens(list(tokenizer.end_token_ids))
        self._turn_ends = [self._markers.mark(name) for name in ends if name]
        self._answer = self._reply({"role": "assistant", "content": _WORDS})

    def learn(self) -> CallFormat | None:
        call = self._reply(_calling(_EVERY_KIND))
        before_name = self._find_opening(call)
        if str(_EVERY_KIND) in call:  # The template expects JSON text, and printed a dict.
            return None
        if call.count(NAME) > 1 or any(end in before_name for end in self._turn_ends):
            return None
        text = _after(call, NAME)
        pair = self._reply(_calling(_EVERY_KIND, {})).partition(NAME)[2]
        if span := _find_json(text):
            after_name, syntax, end = text[: span[0]], None, span[1]
        else:
            after_name, syntax = "", self._learn_syntax()
            if not (end := _reads_back(syntax, text)):
                return None
        with_words = self._reply({**_calling({}), "content": _WORDS})
        after_words = with_words.partition(_WORDS)[2].partition(NAME)[0]
        return CallFormat(
            self._markers,
            before_name,
            after_name,
            between_calls=_before(pair[end:], OTHER_NAME) if OTHER_NAME in pair else None,
            example=self._make_example(before_name),
            follows_words_directly=after_words == before_name and not before_name[:1].isspace(),
            syntax=syntax,
        )

    def _reply(self, message: Json | None) -> str:
        return self._markers.mark(self._render(message)).partition(QUESTION)[2]

    def _find_opening(self, call: str) -> str:
        """What a call has before its name, past all that any reply begins with."""
        opening = _before(call, NAME)
        starts = (_common_start(opening, text) for text in (self._reply(None), self._answer))
        return opening[max(map(len, starts)) :]

    def _body(self, *calls: Json) -> str:
        """What follows the first call's name, without the end of the turn."""
        text = _after(self._reply(_calling(*calls)), NAME)
        for end in (*self._turn_ends, _after(self._answer, _WORDS)):
            text = text.partition(end)[0] if end else text
        return text

    def _call_body(self, arguments: Json) -> str:
        """What follows a call's name, without what closes a whole list of calls."""
        alone = self._body(arguments)
        if OTHER_NAME not in self._reply(_calling(arguments, {})):
            return alone.rstrip()
        return _common_start(alone, self._body(arguments, {})).rstrip()

    def _learn_syntax(self) -> ArgumentSyntax:
        strings_are_bare = _HARD_STRING in self._body({KEY: _HARD_STRING})
        literal = self._learn_value(_NUMBER)
        return ArgumentSyntax(
            before_first_key=_before(self._body({KEY: _NUMBER}), KEY),
            no_arguments=self._call_body({}),
            string=self._learn_value(_STRING) if strings_are_bare else literal,
            literal=literal,
            strings_are_bare=strings_are_bare,
        )

    def _learn_value(self, value: str | int) -> ValueSyntax:
        one, two = self._call_body({KEY: value}), self._body({KEY: value, _OTHER_KEY: value})
        syntax = ValueSyntax(
            opening=_before(_after(one, KEY), str(value)),
            before_next_key=_before(_after(two, str(value)), _OTHER_KEY),
            closing=_after(one, str(value)),
        )
        if not all(text.strip() for text in syntax):
            raise ValueError("nothing marks where a value begins or ends")
        return syntax

    def _make_example(self, before_name: str) -> str:
        body = self._body({KEY: _STRING}).replace(KEY, "parameter").replace(_STRING, "value")
        return f"{before_name}function_name{body}".strip()


def _calling(*calls: Json) -> Json:
    """An assistant's turn with a call for each of these arguments."""
    named = zip((NAME, OTHER_NAME), calls, strict=False)
    made = [make_call(f"call{at:05d}", *call) for at, call in enumerate(named)]
    return {"role": "assistant", "content": "", "tool_calls": made}


def _find_json(text: str) -> tuple[int, int] | None:
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            if value == _EVERY_KIND:
                return brace.start(), end
    return None


def _reads_back(syntax: ArgumentSyntax, text: str) -> int:
    """Where the probe call ends, or 0 if the syntax does not find its arguments in it."""
    arguments, end = syntax.read(text) or ({}, 0)
    is_same = arguments.keys() == _EVERY_KIND.keys() and all(
        value in (arguments[key].text, *arguments[key].literals)
        for key, value in _EVERY_KIND.items()
    )
    return end if is_same else 0


def _common_start(text: str, other: str) -> str:
    """It never ends inside a word or a tag."""
    pieces = (re.findall(r"(?s)<[^<>\s]*>|\w+|.", one) for one in (text, other))
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(*pieces, strict=False))
    return "".join(piece for piece, _ in pairs)


def _before(text: str, part: str) -> str:
    return text[: text.index(part)]


def _after(text: str, part: str) -> str:
    return text[text.index(part) + len(part) :]
