"""An Earley recogniser: the final check for EBNF, which owes nothing to a grammar engine."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jackstay.guides.grammar.automaton import Steps, holds
from jackstay.guides.grammar.expr import EMPTY, Chars, Expr, Rule
from jackstay.guides.limits import tick


@dataclass(eq=False)
class Call:
    """A rule begun at one position, and the items that go on when it ends."""

    callers: list["_Item"] = field(default_factory=list)
    last_end: int = -1


_Item = tuple[Expr, Call]
"""What is left of a rule's body, and the call that it belongs to."""


class Position(NamedTuple):
    """What the grammar allows at one place in a text."""

    scans: list[tuple[Chars, Expr, Call]]
    """The characters that may come next, each set with the item that it leads to."""
    can_end: bool


def find_mismatch(root: Expr, candidate: str) -> int | None:
    """The index at which the text leaves the grammar, or None if it is a whole sentence."""
    for index, position in enumerate(walk(root, candidate, Steps())):
        if index == len(candidate) and position.can_end:
            return None
    return index


def walk(root: Expr, candidate: str, steps: Steps) -> Iterator[Position]:
    """The position before each character and after the last, as far as the grammar goes along."""
    top = Call()
    pending: list[_Item] = [(root, top)]
    for index, char in enumerate([*candidate, ""]):
        seen: set[_Item] = set()
        calls: dict[Rule, Call] = {}
        scans: list[tuple[Chars, Expr, Call]] = []
        while pending:
            tick()
            if (item := pending.pop()) in seen:
                continue
            seen.add(item)
            expr, call = item
            if expr.is_nullable and call.last_end != index:
                call.last_end = index
                pending += call.callers
            for head, rest in steps[expr]:
                if not isinstance(head, Rule):
                    scans.append((head, rest, call))
                elif rest is EMPTY:
                    # A tail call needs no call of its own, which keeps right recursion linear.
                    pending.append((head.body, call))
                else:
                    if head not in calls:
                        calls[head] = Call()
                        pending.append((head.body, calls[head]))
                    calls[head].callers.append((rest, call))
                    if calls[head].last_end == index:
                        pending.append((rest, call))
        yield Position(scans, top.last_end == index)
        pending = [(rest, call) for head, rest, call in scans if char and holds(head, ord(char))]
        if not pending:
            return
