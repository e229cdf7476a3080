"""The inside of an array, given the grammars of its items. Everything is on one line."""

import math
from collections.abc import Iterator

from jackstay.guides.grammar.automaton import build_rules
from jackstay.guides.grammar.expr import (
    EMPTY,
    NOTHING,
    Expr,
    Rule,
    optional,
    repeat,
    seq,
    text,
)

COMMA = text(", ")
_MAX_SUBSETS = 256


def join_items(prefix: list[Expr], rest: Expr, least: int, most: int | None) -> Expr:
    if most is not None and (least > most or most == 0):
        return NOTHING if least else EMPTY
    first, *others = prefix[:most] or [rest]
    placed = [first, *(seq(COMMA, item) for item in others)]
    items = repeat(seq(COMMA, rest), max(least - len(placed), 0), most and most - len(placed))
    for item in reversed(placed[least:]):
        items = optional(seq(item, items))
    return seq(*placed[:least], items)


def join_distinct(values: list[Expr], least: int, most: int | None) -> list[Rule] | None:
    """Rules for a list without repeats: a state is the set of values used."""
    sizes = range(len(values) + 1)[: None if most is None else most + 1]
    if sum(math.comb(len(values), size) for size in sizes[:9]) > _MAX_SUBSETS:
        return None

    def find_moves(used: frozenset[Expr]) -> Iterator[tuple[Expr, frozenset[Expr]]]:
        for value in values if most is None or len(used) < most else ():
            if value not in used:
                yield seq(COMMA if used else EMPTY, value), used | {value}

    return build_rules(frozenset[Expr](), find_moves, lambda used: len(used) >= least, _MAX_SUBSETS)
