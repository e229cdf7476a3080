"""Writes an expression as Lark for llguidance or as EBNF for xgrammar."""

import json
from collections.abc import Iterator
from functools import lru_cache

from jackstay.guides.grammar.expr import (
    EMPTY,
    Alt,
    Chars,
    Expr,
    Intersection,
    Ranges,
    Repeat,
    Rule,
    Seq,
    Text,
    Token,
)
from jackstay.guides.limits import tick

_MAX_INLINE_CHARS = 100
"""Anything longer gets a name, so that shared parts are written once and nesting stays shallow."""


def write_lark(root: Expr, split_texts: bool = False) -> str:
    """Each `Token`, and each text or character outside one, is a lexeme.

    llguidance's lexer takes the longest lexeme and never goes back. The language stays the same
    only if no lexeme can run on into what may follow another. JSON is like that; for any other
    grammar `split_texts` makes it so, with one character to a lexeme.
    """
    return _LarkWriter(split_texts).write_grammar(root)


def write_ebnf(root: Expr) -> str:
    return _EbnfWriter().write_grammar(root)


class _Writer:
    start: str
    defines: str

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._written: dict[tuple[Expr, bool], str] = {}
        self._rules: list[Rule] = []

    def write_grammar(self, root: Expr) -> str:
        first_line = f"{self.start}{self.defines}{self.write(root)}"
        for number, rule in enumerate(self._rules):
            self._lines.append(f"r{number}{self.defines}{self.write(rule.body)}")
        return "\n".join([first_line, *self._lines, ""])

    def write(self, expr: Expr, in_token: bool = False) -> str:
        """The expression as one atom, to which a quantifier can be added."""
        if (atom := self._written.get((expr, in_token))) is None:
            tick()
            atom = self.spell(expr, in_token)
            if len(atom) > _MAX_INLINE_CHARS:
                atom = self.name(atom, in_token)
            self._written[expr, in_token] = atom
        return atom

    def name(self, body: str, in_token: bool) -> str:
        name = f"{'T' if in_token else 'e'}{len(self._lines)}"
        self._lines.append(f"{name}{self.defines}{body}")
        return name

    def spell(self, expr: Expr, in_token: bool) -> str:
        if expr is EMPTY:
            return '""'
        match expr:
            case Text(literal):
                return json.dumps(literal, ensure_ascii=False).replace("\x7f", r"\u007f")
            case Seq(items):
                return f"({' '.join([self.write(item, in_token) for item in items])})"
            case Alt(items):
                return f"({' | '.join([self.write(item, in_token) for item in items])})"
            case Repeat(item, low, high):
                counts = f"{{{low},{'' if high is None else high}}}"
                counts = {"{0,}": "*", "{1,}": "+", "{0,1}": "?"}.get(counts, counts)
                return f"({self.write(item, in_token)}{counts})"
            case Rule():
                self._rules.append(expr)
                return f"r{len(self._rules) - 1}"
        raise TypeError(f"{type(self).__name__} cannot write {type(expr).__name__}")


class _LarkWriter(_Writer):
    start = "start"
    defines = ": "

    def __init__(self, split_texts: bool) -> None:
        super().__init__()
        self._split_texts = split_texts

    def spell(self, expr: Expr, in_token: bool) -> str:
        match expr:
            case Text(literal) if self._split_texts and len(literal) > 1:
                return super().spell(Seq(tuple(map(Text, literal))), in_token)
            case Chars(ranges):
                return f"/{_spell_class(ranges)}/"
            case Token(item):
                return self.name(self.write(item, True), True)
            case Intersection(includes, excludes):
                parts = [self.write(item, True) for item in includes]
                parts += [f"~{self.write(item, True)}" for item in excludes]
                return f"({' & '.join(parts)})"
        return super().spell(expr, in_token)


class _EbnfWriter(_Writer):
    start = "root"
    defines = " ::= "

    def spell(self, expr: Expr, in_token: bool) -> str:
        match expr:
            case Chars(ranges):
                return _spell_class(_align_with_utf8(ranges))
            case Token(item):
                return self.name(self.write(item), False)
        return super().spell(expr, in_token)


@lru_cache(maxsize=256)
def _spell_class(ranges: Ranges) -> str:
    def spell(code_point: int) -> str:
        if code_point < 128 and chr(code_point).isalnum():
            return chr(code_point)
        return rf"\u{code_point:04x}" if code_point < 0x10000 else rf"\U{code_point:08x}"

    members = (spell(low) if low == high else f"{spell(low)}-{spell(high)}" for low, high in ranges)
    return f"[{''.join(members)}]"


def _align_with_utf8(ranges: Ranges) -> Ranges:
    """Split ranges until each is one range per byte: xgrammar gets the others wrong."""

    def split(low: int, high: int) -> Iterator[tuple[int, int]]:
        cuts = [0x7F, 0x7FF, 0xFFFF]
        for mask in (0x3F, 0xFFF, 0x3FFFF) if high > 0x7F else ():
            if low & mask:
                cuts.append(low | mask)
            if ~high & mask:
                cuts.append((high & ~mask) - 1)
        if (cut := next((cut for cut in cuts if low <= cut < high), None)) is None:
            yield low, high
        else:
            yield from split(low, cut)
            yield from split(cut + 1, high)

    return tuple(part for low, high in ranges for part in split(low, high))
