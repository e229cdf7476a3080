"""What is left of a grammar after some text, as a grammar of its own.

A GPU runtime can only start a grammar at its beginning. This lets it take up a reply halfway.
"""

from collections.abc import Iterator

from jackstay.guides.grammar.automaton import Automaton, Step, Steps
from jackstay.guides.grammar.earley import Call, Position, walk
from jackstay.guides.grammar.expr import (
    ANY_CHAR,
    EMPTY,
    NOTHING,
    Expr,
    Interleaving,
    Intersection,
    Ranges,
    Rule,
    Substring,
    Token,
    alt,
    chars,
    complement,
    interleaving,
    intersection,
    repeat,
    seq,
    text,
    token,
)
from jackstay.guides.limits import tick

_JSON_STRING_BODY = repeat(
    alt(chars(complement([(ord(char),) * 2 for char in '"\\'])), seq(text("\\"), ANY_CHAR))
)


def follow(root: Expr, candidate: str) -> Iterator[Position]:
    """`earley.walk` for any expression, and in a way that `build_residual` can go on from."""
    return walk(root, candidate, _LexemeSteps())


def build_residual(position: Position, next_chars: Ranges) -> Expr:
    """All that may follow the position and begins with one of these characters."""
    rules: dict[Call, Rule] = {}
    unbuilt: list[Call] = []

    def go_on(rest: Expr, call: Call) -> Expr:
        tick()
        if call.callers and call not in rules:
            rules[call] = Rule()
            unbuilt.append(call)
        return seq(rest, rules.get(call, EMPTY))

    options = []
    for head, rest, call in position.scans:
        first = chars(complement([*complement(head.ranges), *complement(next_chars)]))
        if first is not NOTHING:
            options.append(seq(first, go_on(rest, call)))
    while unbuilt:
        call = unbuilt.pop()
        rules[call].body = alt(*(go_on(*caller) for caller in call.callers))
    return alt(*options)


class _LexemeSteps(Steps):
    """Keeps the rest of a lexeme a lexeme, and knows the expressions that only Lark can spell."""

    def __missing__(self, expr: Expr) -> list[Step]:
        match expr:
            case Token(item):
                steps = [(head, token(rest)) for head, rest in self[item]]
            case Intersection():
                steps = self._step_intersection(expr)
            case Interleaving():
                steps = self[_unfold(expr)]
            case Substring():
                # The masks have vouched for the quotes that are written, and a loop inside one
                # is left by closing it.
                steps = self[token(seq(expr.mark, _JSON_STRING_BODY, expr.mark))]
            case _:
                return super().__missing__(expr)
        self[expr] = steps
        return steps

    def _step_intersection(self, expr: Intersection) -> list[Step]:
        machine, steps = Automaton(expr.includes, expr.excludes, self), []
        for head, state in machine.find_moves(machine.start):
            *includes, excludes = (alt(*sorted(part, key=id)) for part in state)
            rest = token(intersection(includes, [excludes]))
            steps += [(first, rest) for first, _ in self[head]]
        return steps


def _unfold(expr: Interleaving) -> Expr:
    """A choice of the first part, with the others after it."""

    def begin_with(part: Expr, *others: tuple[Expr, ...]) -> Expr:
        ordered, required, optional = others
        more = seq(expr.separator, interleaving(ordered, required, optional, expr.separator))
        return seq(part, more if ordered or required else alt(more, EMPTY))

    ordered, required, optional = expr.ordered, expr.required, expr.optional
    return alt(
        *(begin_with(part, ordered[1:], required, optional) for part in ordered[:1]),
        *(begin_with(part, ordered, rest, optional) for part, rest in _take_each(required)),
        *(begin_with(part, ordered, required, rest) for part, rest in _take_each(optional)),
    )


def _take_each(parts: tuple[Expr, ...]) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    for index, part in enumerate(parts):
        yield part, parts[:index] + parts[index + 1 :]
