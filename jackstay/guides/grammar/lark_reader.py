"""Reads just enough of a Lark grammar to refuse what llguidance would accept and then trip on."""

import json
import re

from jackstay.errors import GuideError
from jackstay.guides.grammar.expr import (
    NOTHING,
    Expr,
    Rule,
    TooLongError,
    alt,
    optional,
    repeat,
    seq,
    text,
)
from jackstay.guides.grammar.regex_reader import read_regex
from jackstay.guides.grammar.rules import inline, prune
from jackstay.guides.grammar.scanner import Scanner
from jackstay.guides.limits import OutOfTimeError, tick

_SPACE = re.compile(r"(?:\s|(?:#|//)[^\n]*+)*+")
_NAME = r"[A-Za-z_][\w-]*+(?:::(?:_|\w++(?:\([^)]*+\))?))?"
_DEFINITION = re.compile(rf"[?!]?({_NAME})(?:\.-?\d++)?[ \t]*+(\[[^\]\n]*+\])?[ \t]*+:(?!:)")
_REFERENCE = re.compile(_NAME)
_LITERAL = re.compile(
    r'"(?P<string>(?:[^"\\\n]|\\.)*+)"i?|/(?P<regex>(?:[^/\\]|\\.)++)/[a-z]*+', re.S
)
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]++>")
_EMBEDDED_JSON = re.compile(r"%(?!lark)\w++\s*+(?=\{)")
_STATEMENT = re.compile(r"%(?:import|ignore|declare|override|if)\b[^\n]*+|->\s*+[\w-]++")
_QUANTIFIER = re.compile(r"[?*+]|\{\s*+(\d{0,18})[\d\s,]*+\}|~\s*+(\d{1,18})(?:\.\.\d++)?")
_UNSUPPORTED_OPTION = re.compile(r"\b(max_tokens|temperature|stop)\s*=")
_TERMINAL = text("t")
_START_OR_OTHER = re.compile(rf"(?:#|//)[^\n]*+|{_LITERAL.pattern}|[\w-]++", re.S)
_SKIPS_OR_NESTS = re.compile(r"%(?:ignore|lark|llguidance)\b")


def screen_lark(source: str) -> None:
    """Syntax is left to llguidance: what is not understood here counts as some text."""
    _Reader(source).screen()


def rename_start(source: str, name: str) -> str | None:
    """So that a new `start` can come before it. None where that could change the language."""

    def rename(match: re.Match[str]) -> str:
        tick()
        return name if match[0] == "start" else match[0]

    return None if _SKIPS_OR_NESTS.search(source) else _START_OR_OTHER.sub(rename, source)


class _Reader(Scanner):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._rules: dict[str, Rule] = {}

    def describe(self, position: int) -> str:
        return f"bad Lark at line {self.source.count(chr(10), 0, position) + 1}"

    def screen(self) -> None:
        self._read_options()
        while self.peek():
            if definition := self.scan(_DEFINITION):
                if option := _UNSUPPORTED_OPTION.search(definition[2] or ""):
                    raise self.fail(f"{option[1]} is not supported: it is no property of the text")
                rule = self._find_rule(definition[1])
                rule.body = self._read_options()
            else:
                self.take()
                self._read_options()
        prune(NOTHING, list(self._rules.values()))
        if dead := [name for name, rule in self._rules.items() if rule.body is NOTHING]:
            raise GuideError(f"the grammar has a dead end: {', '.join(dead[:10])} can never end")
        # Putting the rules together shows if they demand too much text.
        inline(alt(*reversed(self._rules.values())))

    def _find_rule(self, name: str) -> Rule:
        # What a rule with a parameter can do depends on that, which is not followed here.
        return Rule() if "::" in name else self._rules.setdefault(name, Rule(_TERMINAL))

    def _read_options(self) -> Expr:
        options: list[list[Expr]] = [[]]
        while self.scan(_SPACE) and self.peek() not in ("", ")", "]"):
            if _DEFINITION.match(self.source, self.position) and self._starts_line():
                break
            if self.skip("|"):
                options.append([])
            elif options[-1] and (quantifier := self.scan(_QUANTIFIER)):
                least = int(quantifier[1] or quantifier[2] or quantifier[0] == "+")
                options[-1][-1] = repeat(options[-1][-1], least)
            else:
                options[-1].append(self._read_atom())
        return alt(*(seq(*items) for items in options))

    def _starts_line(self) -> bool:
        return not self.source[
            self.source.rfind("\n", 0, self.position) + 1 : self.position
        ].strip()

    def _read_atom(self) -> Expr:
        if name := self.scan(_REFERENCE):
            return _TERMINAL if "::" in name[0] else self._find_rule(name[0])
        if token := self.scan(_SPECIAL_TOKEN):
            raise self.fail(f"a reply is text, and cannot hold the special token {token[0]}")
        if literal := self.scan(_LITERAL):
            return text("t" * max(_measure(literal), 1))
        if self.scan(_EMBEDDED_JSON):
            try:
                self.position = json.JSONDecoder().raw_decode(self.source, self.position)[1]
            except ValueError as error:
                raise self.fail(f"the JSON is not valid: {error}") from None
        elif not self.scan(_STATEMENT) and (char := self.take()) in "([":
            inside = self._read_options()
            if self.peek() in (")", "]"):
                self.take()
            return inside if char == "(" else optional(inside)
        return _TERMINAL


def _measure(literal: re.Match[str]) -> int:
    """The length of its shortest match, roughly."""
    try:
        return (
            len(literal["string"])
            if literal["regex"] is None
            else read_regex(literal["regex"]).whole.min_length
        )
    except (TooLongError, OutOfTimeError):
        raise
    except GuideError:
        return 1
