"""Spots where a model, writing freely, begins to call a tool."""

from collections.abc import Container
from typing import NamedTuple

import regex

from jackstay.frontends.openai.messages import FUNCTION_NAME

# Every repeat is bounded, so that little text is ever held back or searched twice.
_GAP = r"\s{0,16}"
_MARKER = r"<tool_call>|<function_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<\|tool_call\|>"
_BARE_CALL = (
    rf'(?:```\w{{0,16}}{_GAP})?(?:\[{_GAP})?\{{{_GAP}(?:"type":{_GAP}"function",{_GAP})?'
    rf'"(?:name|function)":{_GAP}"(?<name>{FUNCTION_NAME})"'
)
_OPENING = regex.compile(
    rf"{_GAP}(?:(?<marker>{_MARKER})|{_BARE_CALL}|<function=(?<name>{FUNCTION_NAME})>)"
)
# Anywhere but at the very start, this is more likely to be code that the user asked for.
_PYTHON_CALL = regex.compile(rf"{_GAP}\[?(?<name>{FUNCTION_NAME})\(")


class Opening(NamedTuple):
    marker: str = ""
    """What the model was trained to write before a call, if anything."""
    name: str | None = None
    """The function, if the model got as far as naming it."""


class OpeningScanner:
    """Passes text on as it streams, but for what may turn out to open a call."""

    def __init__(self, names: Container[str]) -> None:
        self._names = names
        self._held = ""
        self._is_at_start = True
        self.opening: Opening | None = None

    def feed(self, text: str, is_last: bool) -> str:
        """Return the text that is now known to come before any call."""
        text = self._held + text
        if self._is_at_start and (call := _PYTHON_CALL.match(text, partial=not is_last)):
            if call.partial:
                self._held = text
                return ""
            if call["name"] in self._names:
                self.opening = Opening(name=call["name"])
                return ""
        self._is_at_start = False
        match = _OPENING.search(text)
        while match and match["name"] and match["name"] not in self._names:
            match = _OPENING.search(text, match.end())  # Just JSON that has a "name".
        if match:
            self.opening = Opening(match["marker"] or "", match["name"])
            return text[: match.start()]
        end = len(text) if is_last else _start_of_unfinished_opening(text)
        self._held = text[end:]
        return text[:end]


def _start_of_unfinished_opening(text: str) -> int:
    matches = _OPENING.finditer(text, partial=True)
    return next((match.start() for match in matches if match.partial), len(text))
