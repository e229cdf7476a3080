"""The inside of an object, given the grammars of its members.

Required keys keep their order and the others may come anywhere, each once, so the grammar must
remember which keys it has seen. llguidance 1 does that in a parameter of a rule. Other engines need
a rule for each set of keys: for them a large object lets keys repeat, and the final check decides.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jackstay.guides.grammar.automaton import build_rules
from jackstay.guides.grammar.expr import (
    EMPTY,
    NOTHING,
    Expr,
    Rule,
    alt,
    interleaving,
    optional,
    repeat,
    seq,
)
from jackstay.guides.grammar.writers import fits_in_parameter
from jackstay.guides.schema.arrays import COMMA, join_items
from jackstay.guides.schema.options import SchemaOptions
from jackstay.guides.translation import REPEATED_KEYS, Keyword

_MAX_UNORDERED_REQUIRED = 4
"""With `extra_properties`, this many required keys may come in any order too."""
_MAX_COUNTING_STATES = 4096

# xgrammar's time to compile grows with the square of the number of rules.
_MAX_SETS_PER_OBJECT = 1024
_MAX_SETS_PER_GUIDE = 2048
_NUM_SETS_ALWAYS_ALLOWED = 32


class Member(NamedTuple):
    expr: Expr
    is_required: bool


class _Layout(NamedTuple):
    ordered: list[Member]
    unordered: list[Member]
    """Each may come anywhere, once."""
    free: Expr
    """May come anywhere, again and again."""
    least: int
    most: int | None
    max_free_in_row: int | None = None

    @property
    def num_required(self) -> int:
        return sum(member.is_required for member in (*self.ordered, *self.unordered))

    @property
    def needs_counting(self) -> bool:
        num_listed = len(self.ordered) + len(self.unordered)
        may_overflow = self.most is not None and (
            self.free is not NOTHING or self.most < num_listed
        )
        return may_overflow or self.least > max(self.num_required, 1)


@dataclass
class ObjectBuilder:
    options: SchemaOptions
    has_parameters: bool
    """Whether the engine has parametric rules."""
    rules: list[Rule]
    unmasked: list[Keyword]
    _num_sets: int = field(default=0, init=False)

    def join(
        self, members: list[Member], extra: Expr, least: int, most: int | None, place: str
    ) -> Expr:
        """`extra` is a member whose key is not listed. `least` and `most` count all members."""
        if not members:
            return join_items([], extra, least, most)
        required = [member for member in members if member.is_required]
        others = [member for member in members if not member.is_required]
        ordered, unordered = required, []
        if self.options.extra_properties and 1 < len(required) <= _MAX_UNORDERED_REQUIRED:
            ordered, unordered = [], required
        layout = _Layout(ordered, [*unordered, *others], extra, least, most)
        if joined := self._join_exactly(layout):
            return joined
        if self.options.keeps_key_order:
            layout = layout._replace(ordered=members, unordered=[])
        elif others:
            self.unmasked.append(Keyword(REPEATED_KEYS, place))
            layout = layout._replace(
                unordered=unordered,
                free=self._add_rule(alt(*(member.expr for member in others), extra)),
                max_free_in_row=len(others) if extra is NOTHING else None,
            )
        if layout.needs_counting:
            if joined := self._add_states(layout, _MAX_COUNTING_STATES):
                return joined
            self.unmasked.append(Keyword("maxProperties" if most else "minProperties", place))
        joined = self._join_uncounted(layout, len(members) + 2**_MAX_UNORDERED_REQUIRED + 1)
        assert joined
        return joined

    def _join_exactly(self, layout: _Layout) -> Expr | None:
        """None if that takes too many rules."""
        room = min(_MAX_SETS_PER_OBJECT, _MAX_SETS_PER_GUIDE - self._num_sets)
        max_states = max(room, _NUM_SETS_ALWAYS_ALLOWED) + len(layout.ordered)
        join = self._add_states if layout.needs_counting else self._join_uncounted
        num_rules = len(self.rules)
        joined = join(layout, max_states)
        self._num_sets += len(self.rules) - num_rules
        return joined

    def _join_uncounted(self, layout: _Layout, max_states: int) -> Expr | None:
        """Free members trail the listed ones, as a loop costs a parser less than recursion."""
        frees = repeat(seq(COMMA, layout.free), 0, layout.max_free_in_row)
        if frees is not EMPTY:
            frees = self._add_rule(frees)
        ordered, unordered = (
            [Member(seq(expr, frees), is_required) for expr, is_required in members]
            for members in (layout.ordered, layout.unordered)
        )
        if not (listed := self._join_listed(ordered, unordered, max_states)):
            return None
        if layout.free is not NOTHING:
            listed = self._add_rule(listed)
            rest = seq(COMMA, listed) if layout.num_required else optional(seq(COMMA, listed))
            listed = alt(listed, seq(layout.free, frees, rest))
        return listed if layout.num_required or layout.least else alt(EMPTY, listed)

    def _join_listed(
        self, ordered: list[Member], unordered: list[Member], max_states: int
    ) -> Expr | None:
        """One member or more."""
        if all(member.is_required for member in ordered):
            in_order = [member.expr for member in ordered]
            if not unordered:
                later = (seq(COMMA, expr) for expr in in_order[1:])
                return seq(in_order[0], *later) if in_order else NOTHING
            if self.has_parameters and fits_in_parameter(len(ordered), len(unordered)):
                required = [expr for expr, is_required in unordered if is_required]
                others = [expr for expr, is_required in unordered if not is_required]
                return interleaving(in_order, required, others, COMMA)
            if (len(ordered) + 1) * 2 ** len(unordered) > max_states:
                return None
        return self._add_states(_Layout(ordered, unordered, NOTHING, 1, None), 2 * max_states)

    def _add_states(self, layout: _Layout, max_states: int) -> Rule | None:
        """A state is the place in the ordered members, the unordered ones seen, and a count."""
        least, most = layout.least, layout.most
        enough = max(least, 1) if most is None else most
        required = sum(each.is_required << bit for bit, each in enumerate(layout.unordered))
        # Many states lead on to the same member, whose text is then written only once.
        steps: dict[Expr, Rule] = {}

        def find_moves(state: tuple[int, int, int]) -> Iterator[tuple[Expr, tuple[int, int, int]]]:
            index, seen, count = state
            moves = [] if layout.free is NOTHING else [(layout.free, index, seen)]
            if index < len(layout.ordered):
                moves.append((layout.ordered[index].expr, index + 1, seen))
                if not layout.ordered[index].is_required:
                    yield EMPTY, (index + 1, seen, count)
            for bit, member in enumerate(layout.unordered):
                if not seen >> bit & 1:
                    moves.append((member.expr, index, seen | 1 << bit))
            for expr, next_index, next_seen in moves if most is None or count < most else ():
                if (step := seq(COMMA, expr) if count else expr) not in steps:
                    steps[step] = Rule(step)
                yield steps[step], (next_index, next_seen, min(count + 1, enough))

        def accepts(state: tuple[int, int, int]) -> bool:
            index, seen, count = state
            return index == len(layout.ordered) and seen & required == required and count >= least

        if not (states := build_rules((0, 0, 0), find_moves, accepts, max_states)):
            return None
        self.rules += [*states, *steps.values()]
        return states[0]

    def _add_rule(self, body: Expr) -> Rule:
        self.rules.append(rule := Rule(body))
        return rule
