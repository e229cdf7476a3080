"""Resolves `^` and `$` wherever they stand in a regex, as a grammar has neither."""

from collections.abc import Iterable

from jackstay.guides.grammar.expr import ANY_TEXT, EMPTY, NOTHING, Expr, alt, repeat, seq

Ways = dict[tuple[bool, bool], Expr]
"""What a part of a regex matches, by whether it must touch the text's start and its end."""
FREE = (False, False)


def pad(ways: Ways) -> Expr:
    return alt(
        *(
            seq(EMPTY if at_start else ANY_TEXT, expr, EMPTY if at_end else ANY_TEXT)
            for (at_start, at_end), expr in ways.items()
        )
    )


def unite(ways: Iterable[tuple[tuple[bool, bool], Expr]]) -> Ways:
    options: dict[tuple[bool, bool], list[Expr]] = {}
    for anchors, expr in ways:
        options.setdefault(anchors, []).append(expr)
    return {anchors: alt(*exprs) for anchors, exprs in options.items()}


def join(left: Ways, right: Ways) -> Ways:
    """One part after another. Whatever lies beyond an anchor must be empty."""

    def vanish(expr: Expr) -> Expr:
        return EMPTY if expr.is_nullable else NOTHING

    return unite(
        (
            (left_starts or right_starts, left_ends or right_ends),
            seq(vanish(first) if right_starts else first, vanish(second) if left_ends else second),
        )
        for (left_starts, left_ends), first in left.items()
        for (right_starts, right_ends), second in right.items()
    )


def repeat_ways(ways: Ways, low: int, high: int | None) -> Ways:
    if ways.keys() == {FREE}:
        return {FREE: repeat(ways[FREE], low, high)}
    # Only the first and the last round can touch an end of the text.
    options = [{FREE: EMPTY}] if low == 0 else []
    if low <= 1 and high != 0:
        options.append(ways)
    if high is None or high >= 2:
        middle = repeat(ways.get(FREE, NOTHING), max(low - 2, 0), high and high - 2)
        options.append(join(join(ways, {FREE: middle}), ways))
    return unite(way for option in options for way in option.items())
