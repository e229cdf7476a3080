"""Tells where a model that writes freely begins a call, and where it only mentions one.

A call begins with the whole opening of the model's format, up to the name of a function that the
request allows and the start of its arguments. It stands outside code, and where a call may stand.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import regex

from jackstay.core.chat.call_format import GAP, CallFormat, any_of, loosely

_BARE_JSON = re.compile(r'[\s\[]*\{\s*"(name|function)":\s*"')
# A model that was not trained on a format with a marker varies the JSON that it is shown.
_BARE_START = (
    rf'(?:\[{GAP})?\{{{GAP}(?:"type":{GAP}"function",{GAP})?"(?:name|function)"{GAP}:{GAP}"'
)
_BARE_ARGUMENTS_KEY = rf'"{GAP},{GAP}"(?:arguments|parameters)"{GAP}:'
_BARE_WRAPPER = rf"(?:<tool_call>{GAP}|(?<=^{GAP})```(?:json)?{GAP})?"
_BARE_SEPARATOR = rf"\}}[\s,;\]]{{0,16}}(?:</tool_call>{GAP})?(?:<tool_call>{GAP})?"
# Code in a fence or in backticks, each with its end. Backticks reach no further than their line,
# and only as long a fence, with no language after it, closes a fence.
_CODE = re.compile(
    r"(?P<fence>`{3,}+|(?<!\S)~{3,}+)(?s:.*?)"
    r"(?:(?<![`~])(?P=fence)[`~]*+(?!\w)|(?P<open_fence>\Z))"
    r"|(?P<ticks>`++).*?(?:(?<!`)(?P=ticks)(?!`)|\n|(?P<open_ticks>\Z))"
)
_SENTENCE_ENDS = tuple(".!?。！？")
_QUOTES = tuple("\"'“‘«")


class Opening(NamedTuple):
    name: str
    text: str
    """All that the model wrote, up to where the function's arguments begin."""


class OpeningPatterns:
    def __init__(self, call_format: CallFormat, names: Iterable[str]) -> None:
        self.call_format = call_format
        name = f"(?<name>{any_of(names)})"
        start, separator = loosely(call_format.before_name), call_format.between_calls
        later_start = separator and loosely(separator)
        self.is_bare = bool(_BARE_JSON.fullmatch(call_format.before_name))
        if call_format.syntax:
            syntax = call_format.syntax
            starts = (syntax.before_first_key, syntax.no_arguments)
            rest = f"(?={GAP}(?:{'|'.join(map(loosely, starts))}))"
        elif call_format.after_name.strip():
            rest = GAP + loosely(call_format.after_name)
        else:
            rest = rf"{regex.escape(call_format.after_name)}(?=\{{)"
        if self.is_bare:
            start, later_start = _BARE_WRAPPER + _BARE_START, _BARE_SEPARATOR + _BARE_START
            rest = f"(?:{rest}|{_BARE_ARGUMENTS_KEY})"
        self.first = regex.compile(f"{GAP}(?<call>{start}{GAP}{name}){rest}")
        self.later = regex.compile(f"{GAP}{later_start}{GAP}{name}{rest}") if later_start else None
        """What follows one call's arguments if there is another."""


class OpeningScanner:
    """Passes text on as it streams, but for what may turn out to open a call."""

    def __init__(self, patterns: OpeningPatterns, prefix: str = "") -> None:
        """`prefix` is how the reply began, before the text that is fed."""
        self._patterns = patterns
        self._text = prefix
        self._start = self._num_passed = len(prefix)
        self.opening: Opening | None = None

    def feed(self, text: str, is_last: bool) -> str:
        """Return the text that is now known to come before any call."""
        self._text += text
        start, end = self._num_passed, len(self._text)
        for match in self._patterns.first.finditer(self._text, start):
            if self._is_call(match):
                self.opening = Opening(match["name"], self._text[self._start : match.end()])
                return self._text[start : match.start()]
        if not is_last:
            matches = self._patterns.first.finditer(self._text, start, partial=True)
            end = next((match.start() for match in matches if match.partial), end)
        self._num_passed = end
        return self._text[start:end]

    def _is_call(self, match: regex.Match[str]) -> bool:
        before, call_format = self._text[: match.start("call")], self._patterns.call_format
        if not call_format.before_name:
            return not before.strip()
        line = before.rpartition("\n")[2]
        if _ends_in_code(before) or line.endswith(_QUOTES):
            return False
        if self._patterns.is_bare and not match["call"].startswith("<"):
            return not line.strip()
        starts_sentence = not line.strip() or line.rstrip().endswith(_SENTENCE_ENDS)
        return starts_sentence or call_format.follows_words_directly


def _ends_in_code(text: str) -> bool:
    return any(code.lastgroup in ("open_fence", "open_ticks") for code in _CODE.finditer(text))
