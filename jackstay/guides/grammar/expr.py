"""The expressions that every guide is translated to.

Make them with the functions below, which simplify and intern: equal expressions are one object.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix
from typing import Any
from weakref import ref

from jackstay.errors import GuideError
from jackstay.guides.limits import MAX_FORCED_CHARS, tick

Ranges = tuple[tuple[int, int], ...]
"""Sorted, separate, inclusive ranges of code points."""

MAX_CODE_POINT = 0x10FFFF
_MAX_FLAT_TEXTS = 128
_MAX_TRIE_DEPTH = 16


class TooLongError(GuideError):
    """Engines work out all forced text at once, on the decode loop."""

    def __init__(self, *_: object) -> None:
        super().__init__(f"the guide demands a run of more than {MAX_FORCED_CHARS} characters")


class Expr:
    is_nullable = False
    """Whether it matches the empty text without going through a rule."""
    is_regular = True
    """Whether it holds no rule."""
    min_length = 0
    """No match is shorter."""
    recipe: tuple[Any, ...] = ()
    """The class and the fields from which it was made."""


class Text(Expr):
    __match_args__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text, self.min_length = text, len(text)


@dataclass(eq=False)
class Chars(Expr):
    ranges: Ranges
    min_length = 1


class Seq(Expr):
    __match_args__ = ("items",)

    def __init__(self, items: tuple[Expr, ...]) -> None:
        is_nullable, is_regular, min_length = True, True, 0
        for item in items:
            is_nullable = is_nullable and item.is_nullable
            is_regular = is_regular and item.is_regular
            min_length += item.min_length
        self.items = items
        self.is_nullable, self.is_regular, self.min_length = is_nullable, is_regular, min_length


class Alt(Expr):
    __match_args__ = ("items",)

    def __init__(self, items: tuple[Expr, ...]) -> None:
        is_nullable, is_regular, min_length = False, True, items[0].min_length if items else 0
        for item in items:
            is_nullable = is_nullable or item.is_nullable
            is_regular = is_regular and item.is_regular
            if item.min_length < min_length:
                min_length = item.min_length
        self.items = items
        self.is_nullable, self.is_regular, self.min_length = is_nullable, is_regular, min_length


class Repeat(Expr):
    __match_args__ = ("item", "low", "high")

    def __init__(self, item: Expr, low: int, high: int | None) -> None:
        self.item, self.low, self.high = item, low, high
        self.is_nullable = low == 0
        self.is_regular = item.is_regular
        self.min_length = low * item.min_length


class Token(Expr):
    """A regular expression that a lexer should read in one piece."""

    __match_args__ = ("item",)

    def __init__(self, item: Expr) -> None:
        self.item, self.is_nullable, self.min_length = item, item.is_nullable, item.min_length


@dataclass(eq=False)
class Intersection(Expr):
    """The texts that match all of `includes` and none of `excludes`. Only Lark can spell it."""

    includes: tuple[Expr, ...]
    excludes: tuple[Expr, ...] = ()

    def __post_init__(self) -> None:
        is_excluded = any(each.is_nullable for each in self.excludes)
        self.is_nullable = all(each.is_nullable for each in self.includes) and not is_excluded


@dataclass(eq=False)
class Interleaving(Expr):
    """One part or more, none twice, with `separator` between them. Only Lark can spell it.

    All of `ordered` come in their order. Anywhere among them come all of `required` and any of
    `optional`.
    """

    ordered: tuple[Expr, ...]
    required: tuple[Expr, ...]
    optional: tuple[Expr, ...]
    separator: Expr
    is_regular = False


@dataclass(eq=False)
class Substring(Expr):
    """Between two `mark`s, a run of the chunks of one passage that matches all `filters`.

    Only Lark can spell it. It is a lexeme of its own, never part of a `Token`.
    """

    passages: tuple[tuple[str, ...], ...]
    filters: tuple[Expr, ...]
    mark: Expr


class Rule(Expr):
    """The one expression that changes: its body is set later, and may hold the rule itself."""

    is_regular = False

    def __init__(self, body: Expr | None = None) -> None:
        self.body = body or NOTHING


_interned: dict[int, ref[Expr]] = {}
"""By the hash of a recipe: to hold the recipe itself would keep every cycle of rules alive."""


def _make(*recipe: Any) -> Expr:
    tick()
    known = _interned.get(key := hash(recipe))
    if known is None or (expr := known()) is None or expr.recipe != recipe:
        expr = recipe[0](*recipe[1:])
        if expr.min_length > MAX_FORCED_CHARS:
            raise TooLongError
        expr.recipe = recipe
        _interned[key] = ref(expr, partial(_interned.pop, key))
    return expr


EMPTY: Expr = Seq(())
NOTHING: Expr = Alt(())


def text(literal: str) -> Expr:
    return _make(Text, literal) if literal else EMPTY


def chars(ranges: Iterable[tuple[int, int]]) -> Expr:
    """One character of these ranges. Surrogates are left out, as UTF-8 has none."""
    scalars = complement((*complement(ranges), (0xD800, 0xDFFF)))
    return _make(Chars, scalars) if scalars else NOTHING


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    if start <= MAX_CODE_POINT:
        gaps.append((start, MAX_CODE_POINT))
    return tuple(gaps)


def seq(*items: Expr) -> Expr:
    if NOTHING in items:
        return NOTHING
    if EMPTY in items:
        items = tuple([item for item in items if item is not EMPTY])
    if len(items) < 2:
        return items[0] if items else EMPTY
    return _make(Seq, items)


def alt(*items: Expr) -> Expr:
    if len(items) == 1:
        return items[0]
    kept = dict.fromkeys(items)
    kept.pop(NOTHING, None)
    if len(kept) < 2:
        return next(iter(kept), NOTHING)
    return _make(Alt, tuple(kept))


def one_of(literals: Iterable[str], depth: int = 0) -> Expr:
    """One of these texts. Many are grouped by how they start, or each step would try them all."""
    options = list(dict.fromkeys(literals))
    if len(options) <= _MAX_FLAT_TEXTS or depth == _MAX_TRIE_DEPTH:
        return alt(*map(text, options))
    start = commonprefix(options)  # noqa: RUF071 (these are texts, not paths)
    groups = defaultdict(list)
    for option in options:
        groups[option[len(start) : len(start) + 1]].append(option[len(start) + 1 :])
    branches = [seq(text(first), one_of(rests, depth + 1)) for first, rests in groups.items()]
    return seq(text(start), alt(*branches))


def repeat(item: Expr, low: int = 0, high: int | None = None) -> Expr:
    if high is not None and high < low:
        return NOTHING
    if item is NOTHING:
        return NOTHING if low else EMPTY
    if item is EMPTY or high == 0:
        return EMPTY
    if low == high == 1:
        return item
    if item.is_nullable:
        low = 0
    if low * max(item.min_length, 1) > MAX_FORCED_CHARS:
        raise TooLongError
    if high is not None:
        # Engines count in 32 bits, and no reply comes near this.
        high = min(high, 2**30)
    return _make(Repeat, item, low, high)


def optional(item: Expr) -> Expr:
    return repeat(item, 0, 1)


def token(item: Expr) -> Expr:
    if item is EMPTY or item is NOTHING or not item.is_regular:
        return item
    return _make(Token, item)


def intersection(includes: Iterable[Expr], excludes: Iterable[Expr]) -> Expr:
    wanted, unwanted = tuple(includes), tuple(each for each in excludes if each is not NOTHING)
    return NOTHING if NOTHING in wanted else _make(Intersection, wanted, unwanted)


def interleaving(
    ordered: Iterable[Expr], required: Iterable[Expr], optional: Iterable[Expr], separator: Expr
) -> Expr:
    parts = tuple(ordered), tuple(required), tuple(e for e in optional if e is not NOTHING)
    if NOTHING in parts[0] or NOTHING in parts[1] or not any(parts):
        return NOTHING
    return _make(Interleaving, *parts, separator)


def substring(passages: Iterable[tuple[str, ...]], filters: Iterable[Expr], mark: Expr) -> Expr:
    kept = tuple(filter(None, passages))
    return _make(Substring, kept, tuple(filters), mark) if kept else NOTHING


def rewrite(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """The same expression with each direct part changed. A rule has no direct parts."""
    match expr:
        case Seq(items):
            return seq(*map(change, items))
        case Alt(items):
            return alt(*map(change, items))
        case Repeat(item, low, high):
            return repeat(change(item), low, high)
        case Token(item):
            return token(change(item))
        case Intersection(includes, excludes):
            return intersection(map(change, includes), map(change, excludes))
        case Interleaving(ordered, required, optional, separator):
            parts = map(change, ordered), map(change, required), map(change, optional)
            return interleaving(*parts, separator)
    return expr


ANY_CHAR = chars([(0, MAX_CODE_POINT)])
ANY_TEXT = repeat(ANY_CHAR)
