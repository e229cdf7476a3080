"""An Earley recogniser: the final check for EBNF, which owes nothing to a grammar engine."""

from dataclasses import dataclass, field

from jackstay.guides.grammar.automaton import Steps, holds
from jackstay.guides.grammar.expr import EMPTY, Expr, Rule
from jackstay.guides.limits import tick


@dataclass(eq=False)
class _Call:
    """A rule begun at one position, and the items that go on when it ends."""

    callers: list["_Item"] = field(default_factory=list)
    last_end: int = -1


_Item = tuple[Expr, _Call]
"""What is left of a rule's body, and the call that it belongs to."""


def find_mismatch(root: Expr, candidate: str) -> int | None:
    """The index at which the text leaves the grammar, or None if it is a whole sentence."""
    steps, top = Steps(), _Call()
    pending: list[_Item] = [(root, top)]
    for position, char in enumerate([*candidate, ""]):
        seen: set[_Item] = set()
        calls: dict[Rule, _Call] = {}
        scanned: list[_Item] = []
        while pending:
            tick()
            if (item := pending.pop()) in seen:
                continue
            seen.add(item)
            expr, call = item
            if expr.is_nullable and call.last_end != position:
                call.last_end = position
                pending += call.callers
            for head, rest in steps[expr]:
                if not isinstance(head, Rule):
                    if char and holds(head, ord(char)):
                        scanned.append((rest, call))
                elif rest is EMPTY:
                    # A tail call needs no call of its own, which keeps right recursion linear.
                    pending.append((head.body, call))
                else:
                    if head not in calls:
                        calls[head] = _Call()
                        pending.append((head.body, calls[head]))
                    calls[head].callers.append((rest, call))
                    if calls[head].last_end == position:
                        pending.append((rest, call))
        if char and not scanned:
            return position
        pending = scanned
    return None if top.last_end == len(candidate) else len(candidate)
