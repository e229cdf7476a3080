"""Reads EBNF as xgrammar and llama.cpp write it."""

import re

from jackstay.errors import GuideError
from jackstay.guides.grammar.expr import (
    ANY_CHAR,
    NOTHING,
    Chars,
    Expr,
    Rule,
    Text,
    alt,
    chars,
    complement,
    repeat,
    seq,
    text,
)
from jackstay.guides.grammar.rules import prune
from jackstay.guides.grammar.scanner import CONTROL_ESCAPES, Scanner

_BLANK = r"(?:\s|#[^\r\n]*+)*+"
_SPACE = re.compile(_BLANK)
_NAME = re.compile(r"\w[\w.-]*+", re.A)
_DEFINITION = re.compile(rf"({_NAME.pattern}){_BLANK}::=", re.A)
_QUANTIFIER = re.compile(
    r"[*+?]|\{\s*+(?=,?\s*\d)(?P<low>\d*+)\s*+(?P<comma>,?)\s*+(?P<high>\d*+)\s*+\}", re.A
)
_RANGE_DASH = re.compile(r"-(?=[^\]])")


def read_ebnf(source: str) -> Expr:
    """The rule `root`, free of dead ends."""
    return _Reader(source).read_grammar()


class _Reader(Scanner):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._rules: dict[str, Rule] = {}
        self._first_uses: dict[str, int] = {}

    def describe(self, position: int) -> str:
        line = self.source.count("\n", 0, position) + 1
        column = position - self.source.rfind("\n", 0, position)
        return f"bad EBNF at line {line}, column {column}"

    def read_grammar(self) -> Expr:
        defined = set()
        self.scan(_SPACE)
        while self.peek():
            if not (definition := self.scan(_DEFINITION)):
                raise self.fail("expected a rule, as in: name ::= ...")
            if (name := definition[1]) in defined:
                raise self.fail(f"the rule {name} is defined twice", definition.start())
            defined.add(name)
            rule = self._rules.setdefault(name, Rule())
            rule.body = self._read_options()
        for name, position in self._first_uses.items():
            if name not in defined:
                raise self.fail(f"the rule {name} is not defined", position)
        if "root" not in defined:
            raise GuideError("bad EBNF: there is no rule named root")
        root = prune(self._rules["root"], list(self._rules.values()))
        if root is NOTHING:
            dead = [name for name, rule in self._rules.items() if rule.body is NOTHING]
            raise GuideError(f"no text fits the grammar: {', '.join(dead[:10])} can never end")
        return root

    def _read_options(self) -> Expr:
        options = [self._read_sequence()]
        while self.skip("|"):
            options.append(self._read_sequence())
        if options == [None] and self.peek() != ")":
            raise self.fail('the rule is empty; write "" for the empty text')
        return _merge_chars([option or seq() for option in options])

    def _read_sequence(self) -> Expr | None:
        items: list[Expr] = []
        while True:
            self.scan(_SPACE)
            if self.peek() in ("", "|", ")") or _DEFINITION.match(self.source, self.position):
                return seq(*items) if items else None
            if items and (quantifier := self.scan(_QUANTIFIER)):
                items[-1] = repeat(items[-1], *self.to_counts(quantifier))
            else:
                items.append(self._read_atom())

    def _read_atom(self) -> Expr:
        start = self.position
        if name := self.scan(_NAME):
            self._first_uses.setdefault(name[0], start)
            return self._rules.setdefault(name[0], Rule())
        match self.take():
            case '"':
                return self._read_string(start)
            case "[":
                return self._read_class(start)
            case ".":
                return ANY_CHAR
            case "(" if self.peek() == "=":
                raise self.fail("lookahead assertions are not supported", start)
            case "(":
                with self.group(start):
                    return self._read_options()
            case char:
                raise self.fail(f"unexpected {char}", start)

    def _read_string(self, start: int) -> Expr:
        code_points = []
        while not self.skip('"'):
            code_points.append(self._read_char(start))
        if any(0xD800 <= code_point <= 0xDFFF for code_point in code_points):
            raise self.fail("this string holds half a surrogate pair", start)
        return text("".join(map(chr, code_points)))

    def _read_class(self, start: int) -> Expr:
        is_negated = self.skip("^")
        ranges = []
        while not self.skip("]"):
            low = self._read_char(start)
            high = self._read_char(start) if self.scan(_RANGE_DASH) else low
            if high < low:
                raise self.fail("the ends of this range are out of order", self.position - 1)
            ranges.append((low, high))
        return chars(complement(ranges) if is_negated else ranges)

    def _read_char(self, start: int) -> int:
        if (char := self.take()) in ("", "\n", "\r"):
            raise self.fail(f"this {self.source[start]} is never closed", start)
        if char != "\\":
            return ord(char)
        if (code_point := self.scan_hex_escape()) is not None:
            return code_point
        if (char := self.take()) in CONTROL_ESCAPES:
            return CONTROL_ESCAPES[char]
        if not char or char.isalnum():
            raise self.fail(f"\\{char} is no escape", self.position - len(char) - 1)
        return ord(char)


def _merge_chars(options: list[Expr]) -> Expr:
    """One class is much less work for an engine than a choice of single characters."""
    ranges: list[tuple[int, int]] = []
    others = []
    for option in options:
        if isinstance(option, Chars):
            ranges += option.ranges
        elif isinstance(option, Text) and len(option.text) == 1:
            ranges.append((ord(option.text), ord(option.text)))
        else:
            others.append(option)
    return alt(chars(ranges), *others) if len(options) - len(others) > 1 else alt(*options)
