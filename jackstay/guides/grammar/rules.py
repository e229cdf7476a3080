"""What can be told of a grammar from how its rules use each other."""

from collections import defaultdict
from functools import cache

from jackstay.guides.grammar.expr import (
    NOTHING,
    Alt,
    Expr,
    Interleaving,
    Repeat,
    Rule,
    Seq,
    rewrite,
)
from jackstay.guides.limits import tick


def prune(root: Expr, rules: list[Rule]) -> Expr:
    """Cut out the rules that no text can finish, so that a matcher never meets a dead end.

    Their bodies become `NOTHING`. Fastest when rules come before those that they use.
    """
    live = _find_live(rules)
    if len(live) == len(rules):
        return root

    @cache
    def cut(expr: Expr) -> Expr:
        if isinstance(expr, Rule):
            return expr if expr in live else NOTHING
        return expr if expr.is_regular else rewrite(expr, cut)

    for rule in rules:
        rule.body = cut(rule.body)
    return cut(root)


def _find_live(rules: list[Rule]) -> set[Expr]:
    live: set[Expr] = set()
    waiting: defaultdict[Rule, list[Rule]] = defaultdict(list)

    def can_finish(expr: Expr, asker: Rule) -> bool:
        tick()
        if isinstance(expr, Seq):
            for item in expr.items:
                if not (item.is_regular or item.is_nullable or can_finish(item, asker)):
                    return False
            return True
        if isinstance(expr, Rule):
            if expr not in live:
                waiting[expr].append(asker)
            return expr in live
        if expr.is_regular or expr.is_nullable:
            return expr is not NOTHING
        if isinstance(expr, Repeat):
            return can_finish(expr.item, asker)
        if isinstance(expr, Interleaving):
            if needed := (*expr.ordered, *expr.required):
                return all(can_finish(item, asker) for item in needed)
            return any(can_finish(item, asker) for item in expr.optional)
        assert isinstance(expr, Alt)
        return any(can_finish(item, asker) for item in expr.items)

    untried = list(rules)
    while untried:
        rule = untried.pop()
        if rule not in live and can_finish(rule.body, rule):
            live.add(rule)
            untried += waiting.pop(rule, ())
    return live


def inline(root: Expr, max_depth: int = 64) -> Expr:
    """Replace rules by their bodies. The result is regular unless they recur or go too deep."""
    inlined: dict[Expr, Expr] = {}

    def visit(expr: Expr, depth: int) -> Expr:
        if expr.is_regular or depth > max_depth:
            return expr
        if expr not in inlined:
            inlined[expr] = expr
            if isinstance(expr, Rule):
                inlined[expr] = visit(expr.body, depth + 1)
            else:
                inlined[expr] = rewrite(expr, lambda part: visit(part, depth + 1))
        return inlined[expr]

    return visit(root, 0)
