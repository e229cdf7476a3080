"""The spellings of JSON strings."""

import json
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from json.encoder import encode_basestring
from operator import attrgetter

from jackstay.guides.grammar.automaton import Automaton, holds
from jackstay.guides.grammar.expr import (
    ANY_CHAR,
    ANY_TEXT,
    NOTHING,
    Alt,
    Chars,
    Expr,
    Repeat,
    Seq,
    Text,
    alt,
    chars,
    complement,
    repeat,
    rewrite,
    seq,
    text,
)
from jackstay.guides.grammar.regex_reader import read_regex
from jackstay.guides.limits import tick
from jackstay.guides.schema.formats import find_format_mask
from jackstay.guides.schema.shape import Shape
from jackstay.guides.translation import QUOTE, Keyword

QUOTATION_MARK = text('"')

_MAX_SAMPLE_CHARS = 256
_MUST_ESCAPE = ((0, 0x1F), (ord('"'), ord('"')), (ord("\\"), ord("\\")))
_ESCAPES = read_regex(r'\\(["\\bfnrt]|u00(0[0-7bef]|1[0-9a-f]))').whole
"""The one spelling of each character that needs an escape."""
FREE_CHAR = read_regex(
    r'[^"\\\x00-\x1f]|\\(["\\/bfnrt]|u([0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}'
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))"
).whole
"""Every spelling of every character."""


@dataclass(frozen=True)
class Language:
    """A set of strings, before escaping."""

    includes: tuple[Expr, ...] = ()
    excludes: tuple[Expr, ...] = ()
    min_length: int = 0
    max_length: int | None = None

    @property
    def is_free(self) -> bool:
        return not self.includes and not self.excludes

    def is_empty(self) -> bool:
        """False also where that is too hard to tell."""
        includes = self.list_includes()
        if NOTHING in includes:
            return True
        if includes == [ANY_TEXT] and all(isinstance(each, Text) for each in self.excludes):
            return False
        if len(includes) == 1 and not self.excludes:
            return False
        # Trying a short text of each part mostly spares the search.
        automaton = Automaton(includes, self.excludes)
        samples = [_write_sample(each) for each in includes if each.min_length <= _MAX_SAMPLE_CHARS]
        if any(automaton.matches(sample + more) for more in ("", "q") for sample in samples):
            return False
        return bool(automaton.is_empty())

    def narrow(self, includes: tuple[Expr, ...], excludes: tuple[Expr, ...]) -> "Language":
        return replace(self, includes=self.includes + includes, excludes=self.excludes + excludes)

    def list_includes(self) -> list[Expr]:
        """What a string must match, with the limits on length where nothing else implies them."""
        includes = [expr for expr in dict.fromkeys(self.includes) if expr is not ANY_TEXT]
        low, high = self.min_length, self.max_length
        if any(expr.min_length >= low for expr in includes):
            low = 0
        if high is not None and any(_find_max_length(expr) <= high for expr in includes):
            high = None
        if includes and not low and high is None:
            return includes
        if len(includes) == 1 and (counted := _count_in_place(includes[0], low, high)):
            return [counted]
        return [*includes, repeat(ANY_CHAR, low, high)]

    def build_automaton(self) -> Automaton:
        return Automaton(self.list_includes(), self.excludes)


def read_language(shape: Shape) -> tuple[Language, list[Keyword]]:
    """The strings of a shape, and the keywords that had to be left out."""
    includes: list[Expr] = []
    unmasked = []
    excludes = [text(value) for kind, value in shape.excluded if kind == "string"]
    for regex, must_match, place in shape.patterns:
        is_anchored = all(at_start for at_start, _ in regex.ways)
        lookaheads = regex.lookaheads if must_match and is_anchored else ()
        for expr, is_wanted in lookaheads:
            (includes if is_wanted else excludes).append(expr)
        if len(regex.unmasked) > len(lookaheads):
            unmasked.append(Keyword("pattern", place))
        if must_match:
            includes.insert(0, regex.anywhere)
        elif not regex.unmasked:
            excludes.append(regex.anywhere)
    for name, place in shape.formats:
        if mask := find_format_mask(name):
            includes.append(mask)
        else:
            unmasked.append(Keyword(QUOTE if name == QUOTE else "format", place))
    if shape.values is not None:
        includes.append(alt(*(text(v) for kind, v in shape.list_values() if kind == "string")))
    return Language(tuple(includes), tuple(excludes), shape.min_length, shape.max_length), unmasked


def _write_sample(expr: Expr) -> str:
    """One of its shortest matches."""
    tick()
    match expr:
        case _ if not expr.min_length:
            return ""
        case Text(literal):
            return literal
        case Chars(ranges):
            return "q" if holds(expr, ord("q")) else chr(ranges[0][0])
        case Seq(items):
            return "".join(map(_write_sample, items))
        case Alt(items):
            return _write_sample(min(items, key=attrgetter("min_length")))
        case Repeat(item, low):
            return _write_sample(item) * low
    return ""


def _find_max_length(root: Expr) -> float:
    @cache
    def measure(expr: Expr) -> float:
        match expr:
            case Seq(items):
                return sum(map(measure, items))
            case Alt(items):
                return max(map(measure, items), default=0)
            case Repeat(item, _, high):
                return float("inf") if high is None else high * measure(item)
        return expr.min_length

    return measure(root)


def needs_escapes(root: Expr) -> bool:
    """Whether it has a set with a character that JSON escapes, as wide sets do."""

    @cache
    def visit(expr: Expr) -> bool:
        match expr:
            case Seq(items) | Alt(items):
                return any(map(visit, items))
            case Repeat(item):
                return visit(item)
        return isinstance(expr, Chars) and escape(expr) is not expr

    return visit(root)


def _count_in_place(expr: Expr, low: int, high: int | None) -> Expr | None:
    """Fold limits on length into a pattern such as `[a-z][a-z0-9]*`, which has one loop."""
    items = list(expr.items) if isinstance(expr, Seq) else [expr]
    loops = [item for item in items if item.min_length != _find_max_length(item)]
    if len(loops) != 1 or not isinstance(loop := loops[0], Repeat):
        return None
    if not isinstance(loop.item, Chars):
        return None
    fixed = expr.min_length - loop.min_length
    highs = [
        limit for limit in (loop.high, None if high is None else high - fixed) if limit is not None
    ]
    items[items.index(loop)] = repeat(
        loop.item, max(loop.low, low - fixed), min(highs, default=None)
    )
    return seq(*items)


@lru_cache(maxsize=2048)
def escape(expr: Expr) -> Expr:
    """Spell each character in the one way that `json.dumps` does."""
    if isinstance(expr, Text):
        return text(encode_basestring(expr.text)[1:-1])
    if not isinstance(expr, Chars):
        return rewrite(expr, escape)
    plain = chars(complement((*complement(expr.ranges), *_MUST_ESCAPE)))
    special = [c for low, high in _MUST_ESCAPE for c in range(low, high + 1) if holds(expr, c)]
    if len(special) == 34:
        return alt(plain, _ESCAPES)
    spellings = [json.dumps(chr(code_point))[2:-1] for code_point in special]
    letters = chars((ord(each), ord(each)) for each in spellings if len(each) == 1)
    codes = [
        seq(text(start), chars((ord(e[-1]), ord(e[-1])) for e in spellings if e[:-1] == start))
        for start in ("u000", "u001")
    ]
    return alt(plain, seq(text("\\"), alt(letters, *codes)))
