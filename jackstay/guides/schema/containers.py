"""Arrays and objects, given the grammars of their parts. Everything is on one line."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jackstay.guides.grammar.automaton import build_rules
from jackstay.guides.grammar.expr import (
    EMPTY,
    NOTHING,
    Expr,
    Rule,
    alt,
    optional,
    repeat,
    seq,
    text,
)

COMMA = text(", ")
_MAX_COUNTING_STATES = 4096
_MAX_SUBSETS = 256
_MAX_TRACKED_MEMBERS = 4


class Member(NamedTuple):
    expr: Expr
    is_required: bool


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


def join_members(members: list[Member], extra: Expr, rules: list[Rule]) -> Expr:
    """The members in their order, then any number of `extra`. New rules are added to `rules`."""
    extras = repeat(seq(COMMA, extra))
    later = [seq(COMMA, expr) if needed else optional(seq(COMMA, expr)) for expr, needed in members]
    first_required = next((i for i, member in enumerate(members) if member.is_required), None)
    # Any member up to the first required one can open the object, and so go without a comma.
    num_openers = len(members) if first_required is None else first_required + 1
    tail = seq(*later[num_openers:], extras)
    options = [EMPTY, seq(extra, extras)] if first_required is None else []
    tails = []
    for index in reversed(range(num_openers)):
        if index:
            tails.append(tail := Rule(tail))
        options.append(seq(members[index].expr, tail))
        tail = seq(later[index], tail)
    rules += reversed(tails)
    return alt(*reversed(options))


def join_in_any_order(members: list[Member], extra: Expr, least: int) -> list[Rule]:
    """Every order would take a state per subset, so only a few members are tracked as a set.

    Those are all of a small object, else the required ones. More required ones than that keep
    their order among themselves. What is not tracked may come anywhere, like `extra`.
    """
    is_small = len(members) <= _MAX_TRACKED_MEMBERS
    tracked = [member for member in members if is_small or member.is_required]
    free = alt(*(expr for expr, needed in members if not is_small and not needed), extra)
    shared = [] if free is NOTHING else [free := Rule(free)]
    frees = repeat(seq(COMMA, free))
    if not tracked:
        return [Rule(alt(NOTHING if least else EMPTY, seq(free, frees))), *shared]
    steps = [Rule(seq(member.expr, frees)) for member in tracked]
    later_steps = [seq(COMMA, step) for step in steps]
    is_ordered = len(tracked) > _MAX_TRACKED_MEMBERS
    required = sum(member.is_required << index for index, member in enumerate(tracked))

    def find_moves(used: int | None) -> Iterator[tuple[Expr, int | None]]:
        if used is None:
            yield seq(free, frees), 0
        labels, used = (steps, 0) if used is None else (later_steps, used)
        first = used.bit_length() if is_ordered else 0
        for index, label in enumerate(labels[first : first + 1] if is_ordered else labels, first):
            if not used >> index & 1:
                yield label, used | 1 << index

    def accepts(used: int | None) -> bool:
        return not (least or required) if used is None else used & required == required

    rules = build_rules(None, find_moves, accepts, len(steps) + 2**_MAX_TRACKED_MEMBERS + 2)
    assert rules is not None
    return [*rules, *steps, *shared]


def join_counted_members(
    members: list[Member], extra: Expr, least: int, most: int | None
) -> list[Rule] | None:
    """The same within limits on their number: a state is a position and the count so far."""
    enough = max(least, 1) if most is None else most

    def find_moves(state: tuple[int, int]) -> Iterator[tuple[Expr, tuple[int, int]]]:
        index, count = state
        comma = COMMA if count else EMPTY
        if index == len(members):
            more = repeat(seq(COMMA, extra), max(least - count - 1, 0), most and most - count - 1)
            if most is None or count < most:
                yield seq(comma, extra, more), (index + 1, enough)
        elif index < len(members):
            if most is None or count < most:
                yield seq(comma, members[index].expr), (index + 1, min(count + 1, enough))
            if not members[index].is_required:
                yield EMPTY, (index + 1, count)

    def accepts(state: tuple[int, int]) -> bool:
        return state[0] >= len(members) and state[1] >= least

    return build_rules((0, 0), find_moves, accepts, _MAX_COUNTING_STATES)
