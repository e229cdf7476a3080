"""Writes an expression as Lark for llguidance or as EBNF for xgrammar."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.metadata import version
from json.encoder import encode_basestring

from jackstay.errors import GuideError
from jackstay.guides.grammar.expr import (
    Alt,
    Chars,
    Expr,
    Interleaving,
    Intersection,
    Ranges,
    Repeat,
    Rule,
    Seq,
    Substring,
    Text,
    Token,
    chars,
)
from jackstay.guides.limits import tick

_NUL = chars([(0, 0)])
_MAX_SHORT_COUNT = 10
_MAX_INLINE_CHARS = 2000
_MAX_INLINE_PARTS = 200
_MAX_INLINE_GROUPS = 50
"""Anything larger gets a name, so that shared parts are written once and nesting stays shallow."""


def write_lark(root: Expr, split_texts: bool = False) -> str:
    """Each `Token`, and each text or character outside one, is a lexeme.

    llguidance's lexer takes the longest lexeme and never goes back. The language stays the same
    only if no lexeme can run on into what may follow another. JSON is like that; for any other
    grammar `split_texts` makes it so, with one character to a lexeme.
    """
    return _LarkWriter(split_texts).write_grammar(root)


def write_ebnf(root: Expr) -> str:
    return _EbnfWriter().write_grammar(root)


@cache
def has_parametric_rules() -> bool:
    """Whether the installed llguidance reads an `Interleaving`. TensorRT-LLM pins one too old."""
    return not version("llguidance").startswith("0.")


def fits_in_parameter(num_ordered: int, num_unordered: int) -> bool:
    """A rule's parameter has 64 bits: one for each unordered part, and a count of the others."""
    return num_unordered + max(num_ordered.bit_length(), 1) <= 64


class _Writer(dict[Expr, str], ABC):
    """Holds each expression as it can stand in a sequence, written on first use."""

    start: str
    defines: str

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._rules: list[Rule] = []

    def write_grammar(self, root: Expr) -> str:
        first_line = f"{self.start}{self.defines}{self.spell(root)}"
        for number, rule in enumerate(self._rules):
            self._lines.append(f"r{number}{self.defines}{self.spell(rule.body)}")
        return "\n".join([first_line, *self._lines, ""])

    def __missing__(self, expr: Expr) -> str:
        tick()
        if isinstance(expr, Rule):
            atom = f"r{len(self._rules)}"
            self._rules.append(expr)
        else:
            atom = self.spell(expr)
            if self.needs_rule(expr, atom):
                atom = self.name("e", atom)
        self[expr] = atom
        return atom

    def needs_rule(self, expr: Expr, body: str) -> bool:
        return isinstance(expr, Alt) or (len(body) > _MAX_INLINE_CHARS and isinstance(expr, Seq))

    def name(self, prefix: str, body: str) -> str:
        name = f"{prefix}{len(self._lines)}"
        self._lines.append(f"{name}{self.defines}{body}")
        return name

    def spell(self, expr: Expr) -> str:
        """The expression as the body of a rule."""
        if isinstance(expr, Seq):
            return " ".join(map(self.__getitem__, expr.items)) or '""'
        if isinstance(expr, Text):
            return self.spell_text(expr.text)
        if isinstance(expr, Alt):
            return " | ".join(map(self.__getitem__, expr.items))
        if isinstance(expr, Repeat):
            atom = self[expr.item]
            if isinstance(expr.item, (Seq, Repeat, Text, Token)):
                atom = self.name("e", atom)
            return atom + _spell_counts(expr.low, expr.high)
        return self[expr] if isinstance(expr, Rule) else self.spell_terminal(expr)

    @abstractmethod
    def spell_text(self, literal: str) -> str: ...

    @abstractmethod
    def spell_terminal(self, expr: Expr) -> str: ...


class _EbnfWriter(_Writer):
    start = "root"
    defines = " ::= "

    def needs_rule(self, expr: Expr, body: str) -> bool:
        # xgrammar 0.1.32 mixes up the counts of two long repetitions in one rule.
        is_long = isinstance(expr, Repeat) and max(expr.low, expr.high or 0) > _MAX_SHORT_COUNT
        return is_long or super().needs_rule(expr, body)

    def spell_text(self, literal: str) -> str:
        # xgrammar 0.1 has no token for NUL, and silently cuts a literal there.
        if "\0" in literal:
            raise GuideError("xgrammar cannot produce the NUL character, which the guide asks for")
        return _quote(literal)

    def spell_terminal(self, expr: Expr) -> str:
        if isinstance(expr, Token):
            return self[expr.item]
        if expr is _NUL:
            return self.spell_text("\0")
        assert isinstance(expr, Chars), "EBNF has no intersections"
        return _spell_class(_align_with_utf8(expr.ranges))


class _LarkWriter(_Writer):
    start = "start"
    defines = ": "

    def __init__(self, split_texts: bool) -> None:
        super().__init__()
        self._split_texts = split_texts
        self._terminals: dict[Expr, str] = {}

    def spell(self, expr: Expr) -> str:
        if isinstance(expr, Interleaving):
            return self._spell_interleaving(expr)
        return super().spell(expr)

    def _spell_interleaving(self, expr: Interleaving) -> str:
        """Two parametric rules that call each other: `part` reads a part, `rest` what follows."""
        unordered = [self[item] for item in (*expr.required, *expr.optional)]
        ordered, separator = [self[item] for item in expr.ordered], self[expr.separator]
        part, rest = f"part{len(self._lines)}", f"rest{len(self._lines)}"
        count = f"[{len(unordered)}:64]"

        def have_seen(num_unordered: int) -> str:
            is_counted = f"eq({count}, {len(ordered)})"
            return (
                f"and({is_counted}, is_ones([0:{num_unordered}]))" if num_unordered else is_counted
            )

        options = [
            *(
                f"{item} {rest}::set_bit({i}) %if bit_clear({i})"
                for i, item in enumerate(unordered)
            ),
            *(
                f"{item} {rest}::incr({count}) %if eq({count}, {i})"
                for i, item in enumerate(ordered)
            ),
        ]
        end = f'"" %if {have_seen(len(expr.required))}'
        more = f"{separator} {part}::_ %if not({have_seen(len(unordered))})"
        self._lines += [f"{part}::_: {' | '.join(options)}", f"{rest}::_: {end} | {more}"]
        return f"{part}::0"

    def spell_text(self, literal: str) -> str:
        return " ".join(map(_quote, literal)) if self._split_texts else _quote(literal)

    def spell_terminal(self, expr: Expr) -> str:
        """A name. One regex is much quicker for llguidance to read than a terminal of parts."""
        if expr not in self._terminals:
            tick()
            self._terminals[expr] = self.name("T", self._define_terminal(expr))
        return self._terminals[expr]

    def _define_terminal(self, expr: Expr) -> str:
        # First, as the caches below must not keep a request's private text.
        if isinstance(expr, Substring):
            return self._define_substring(expr)
        if literals := _spell_literals(expr):
            return literals
        if regex := _spell_regex(expr):
            return f"/{regex}/"
        write = self.spell_terminal
        match expr:
            case Token(item):
                return self._define_terminal(item)
            case Chars(ranges):
                return f"/{_spell_class(ranges)}/"
            case Seq(items):
                return " ".join(map(write, items)) or '""'
            case Alt(items):
                return " | ".join(
                    _quote(i.text) if isinstance(i, Text) else write(i) for i in items
                )
            case Repeat(item, low, high):
                return write(item) + _spell_counts(low, high)
        assert isinstance(expr, Intersection), "a token holds no rules"
        return " & ".join([*map(write, expr.includes), *(f"~{write(i)}" for i in expr.excludes)])

    def _define_substring(self, expr: Substring) -> str:
        options = [
            self.name("T", f"%regex {json.dumps({'substring_chunks': each}, ensure_ascii=False)}")
            for each in expr.passages
        ]
        parts = [self.name("T", " | ".join(options)), *map(self.spell_terminal, expr.filters)]
        mark = self.spell_terminal(expr.mark)
        return f"{mark} {self.name('T', ' & '.join(parts))} {mark}"


def _spell_literals(expr: Expr) -> str | None:
    """A text or a choice of texts, as an enum is, needs no regex."""
    inner = expr.item if isinstance(expr, Token) else expr
    options = inner.items if isinstance(inner, Alt) else (inner,)
    literals = [_quote(option.text) for option in options if isinstance(option, Text)]
    return " | ".join(literals) if len(literals) == len(options) else None


@lru_cache(maxsize=2048)
def _spell_regex(expr: Expr) -> str | None:
    """None if it is too large or has an intersection."""
    tick()
    match expr:
        case Text(literal):
            regex = "".join(map(_spell_char, map(ord, literal[:_MAX_INLINE_CHARS])))
        case Chars(ranges):
            regex = _spell_class(ranges)
        case Token(item):
            return _spell_regex(item)
        case Seq(items) | Alt(items) if len(items) < _MAX_INLINE_PARTS:
            parts, num_chars = [], 0
            for item in items:
                part = _spell_regex(item)
                if part is None or (num_chars := num_chars + len(part)) >= _MAX_INLINE_CHARS:
                    return None
                parts.append(part)
            regex = "".join(parts) if isinstance(expr, Seq) else f"({'|'.join(parts)})"
        case Repeat(item, low, high) if inner := _spell_regex(item):
            atom = inner if isinstance(item, Chars | Alt) else f"({inner})"
            regex = atom + _spell_counts(low, high)
        case _:
            return None
    is_small = len(regex) < _MAX_INLINE_CHARS and regex.count("(") < _MAX_INLINE_GROUPS
    return regex if is_small else None


def _quote(literal: str) -> str:
    return encode_basestring(literal).replace("\x7f", r"\u007f")


@lru_cache(maxsize=256)
def _spell_counts(low: int, high: int | None) -> str:
    counts = f"{{{low},{'' if high is None else high}}}"
    return {"{0,}": "*", "{1,}": "+", "{0,1}": "?"}.get(counts, counts)


@lru_cache(maxsize=1024)
def _spell_char(code_point: int) -> str:
    if code_point < 128 and chr(code_point).isalnum():
        return chr(code_point)
    return rf"\u{code_point:04x}" if code_point < 0x10000 else rf"\U{code_point:08x}"


@lru_cache(maxsize=256)
def _spell_class(ranges: Ranges) -> str:
    members = ("-".join(map(_spell_char, sorted({low, high}))) for low, high in ranges)
    return f"[{''.join(members)}]"


@lru_cache(maxsize=256)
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
