"""Expressions as state machines, built as far as they are walked.

A state is the set of expressions that may still follow (Antimirov's partial derivatives).
"""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from jackstay.guides.grammar.expr import (
    EMPTY,
    Alt,
    Chars,
    Expr,
    Repeat,
    Rule,
    Seq,
    Text,
    Token,
    alt,
    chars,
    repeat,
    seq,
    text,
)
from jackstay.guides.limits import tick

Step = tuple[Chars | Rule, Expr]
"""What an expression can start with, and what then follows."""
State = tuple[frozenset[Expr], ...]
_S = TypeVar("_S", bound=Hashable)


class Steps(dict[Expr, list[Step]]):
    """The first steps of each expression, worked out on first use."""

    def __missing__(self, expr: Expr) -> list[Step]:
        tick()
        steps: list[Step] = []
        match expr:
            case Chars() | Rule():
                steps = [(expr, EMPTY)]
            case Text(literal):
                steps = [(Chars(((ord(literal[0]),) * 2,)), text(literal[1:]))]
            case Token(item):
                steps = self[item]
            case Alt(items):
                steps = [step for item in items for step in self[item]]
            case Seq(items):
                for index, item in enumerate(items):
                    tail = seq(*items[index + 1 :])
                    steps += [(head, seq(rest, tail)) for head, rest in self[item]]
                    if not item.is_nullable:
                        break
            case Repeat(item, low, high):
                tail = repeat(item, max(low - 1, 0), high and high - 1)
                steps = [(head, seq(rest, tail)) for head, rest in self[item]]
        self[expr] = steps = list(dict.fromkeys(steps))
        return steps


def holds(head: Chars, code_point: int) -> bool:
    index = bisect_left(head.ranges, (code_point + 1,))
    return index > 0 and code_point <= head.ranges[index - 1][1]


class Automaton:
    """Accepts what matches all of `includes` and none of `excludes`, which are all regular."""

    def __init__(
        self, includes: Sequence[Expr], excludes: Sequence[Expr] = (), steps: Steps | None = None
    ) -> None:
        self.start: State = (*(frozenset([expr]) for expr in includes), frozenset(excludes))
        self._steps = Steps() if steps is None else steps

    def accepts(self, state: State) -> bool:
        *included, excluded = (any(expr.is_nullable for expr in part) for part in state)
        return all(included) and not excluded

    def advance(self, state: State, char: str) -> State:
        tick()
        return tuple(
            frozenset(
                rest
                for expr in part
                for head, rest in self._steps[expr]
                if isinstance(head, Chars) and holds(head, ord(char))
            )
            for part in state
        )

    def matches(self, candidate: str) -> bool:
        state = self.start
        for char in candidate:
            state = self.advance(state, char)
            if not all(state[:-1]):
                return False
        return self.accepts(state)

    def find_moves(self, state: State) -> list[tuple[Expr, State]]:
        """Each set of characters that can come next, with the state that it leads to."""
        steps = [
            (head, index, rest)
            for index, part in enumerate(state)
            for expr in part
            for head, rest in self._steps[expr]
            if isinstance(head, Chars)
        ]
        edges = sorted({e for head, *_ in steps for lo, hi in head.ranges for e in (lo, hi + 1)})
        spans: list[list[set[Expr]]] = [[set() for _ in state] for _ in edges[1:]]
        for head, index, rest in steps:
            for low, high in head.ranges:
                tick()
                for span in spans[bisect_left(edges, low) : bisect_left(edges, high + 1)]:
                    span[index].add(rest)
        moves = defaultdict(list)
        for (low, end), span in zip(itertools.pairwise(edges), spans, strict=True):
            if all(span[:-1]):
                moves[tuple(map(frozenset, span))].append((low, end - 1))
        return [(chars(ranges), target) for target, ranges in moves.items()]

    def is_empty(self, max_states: int = 2000) -> bool | None:
        """None if that many states do not settle it."""
        seen, stack = {self.start}, [self.start]
        while stack:
            state = stack.pop()
            if self.accepts(state):
                return False
            if len(seen) > max_states:
                return None
            targets = [target for _, target in self.find_moves(state) if target not in seen]
            seen.update(targets)
            stack += sorted(targets, key=_estimate_distance, reverse=True)
        return True


def _estimate_distance(state: State) -> tuple[int, int]:
    """Puts first the states nearest to a match, and then those least likely to be excluded."""
    lengths = (min(expr.min_length for expr in part) for part in state[:-1])
    return sum(lengths), len(state[-1])


def build_rules(
    start: _S,
    find_moves: Callable[[_S], Iterable[tuple[Expr, _S]]],
    accepts: Callable[[_S], bool],
    max_states: int,
    known: dict[_S, Rule] | None = None,
    ending: Expr = EMPTY,
) -> list[Rule] | None:
    """A rule for each state of a machine, the start first. None if it has too many.

    States in `known` keep their rules, do not count and are not returned; new ones are added.
    """
    known = {} if known is None else known
    rules, states = {start: Rule()}, [start]
    for state in states:
        if len(states) > max_states:
            return None
        options = [ending] if accepts(state) else []
        for label, target in find_moves(state):
            if not (rule := rules.get(target) or known.get(target)):
                rule = rules[target] = Rule()
                states.append(target)
            labels = label.items if isinstance(label, Alt) else (label,)
            options += [seq(each, rule) for each in labels]
        rules[state].body = alt(*options)
    known.update(rules)
    return list(rules.values())
