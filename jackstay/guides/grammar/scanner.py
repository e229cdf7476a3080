"""What the readers of regexes and of EBNF share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from jackstay.errors import GuideError
from jackstay.guides.grammar.expr import MAX_CODE_POINT
from jackstay.guides.limits import MAX_NESTING, tick

CONTROL_ESCAPES = {"a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "e": 27, "0": 0}

_SURROGATE_PAIR = re.compile(r"u([dD][89abAB][\da-fA-F]{2})\\u([dD][c-fC-F][\da-fA-F]{2})", re.A)
_HEX_ESCAPE = re.compile(
    r"[xu]\{([\da-fA-F]{1,6})\}|x([\da-fA-F]{2})|u([\da-fA-F]{4})|U([\da-fA-F]{8})", re.A
)


class Scanner:
    def __init__(self, source: str) -> None:
        self.source = source
        self.position = 0
        self.depth = 0

    def describe(self, position: int) -> str:
        raise NotImplementedError

    def fail(self, problem: str, position: int | None = None) -> GuideError:
        place = self.describe(self.position if position is None else position)
        return GuideError(f"{place}: {problem}")

    def peek(self) -> str:
        return self.source[self.position : self.position + 1]

    def take(self) -> str:
        tick()
        char = self.peek()
        self.position += len(char)
        return char

    def skip(self, literal: str) -> bool:
        found = self.source.startswith(literal, self.position)
        self.position += found * len(literal)
        return found

    def scan(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        tick()
        if match := pattern.match(self.source, self.position):
            self.position = match.end()
        return match

    def scan_hex_escape(self) -> int | None:
        """Read what follows the backslash of `\\x41`, `\\u0041` and their like."""
        if pair := self.scan(_SURROGATE_PAIR):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if not (match := self.scan(_HEX_ESCAPE)):
            return None
        code_point = int(next(filter(None, match.groups())), 16)
        if code_point > MAX_CODE_POINT:
            raise self.fail(f"\\{match[0]} is no character", match.start() - 1)
        return code_point

    def to_counts(self, match: re.Match[str]) -> tuple[int, int | None]:
        """The least and the most repetitions of a quantifier with groups `low`, `comma`, `high`."""
        if match[0][0] != "{":
            return {"*": (0, None), "+": (1, None), "?": (0, 1)}[match[0][0]]
        if max(len(match["low"]), len(match["high"])) > 18:
            raise self.fail("the count is too large", match.start())
        low = int(match["low"] or 0)
        high = (int(match["high"]) if match["high"] else None) if match["comma"] else low
        if high is not None and high < low:
            raise self.fail(f"the counts of {match[0]} are out of order", match.start())
        return low, high

    @contextmanager
    def group(self, start: int) -> Iterator[None]:
        """Read up to and including the parenthesis that closes the one at `start`."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise self.fail(f"groups are nested more than {MAX_NESTING} deep", start)
        yield
        if not self.skip(")"):
            raise self.fail("this ( is never closed", start)
        self.depth -= 1
