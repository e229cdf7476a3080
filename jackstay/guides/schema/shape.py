"""The normal form of a schema: a list of shapes, of which a value must have one."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from jackstay.guides.grammar.automaton import Automaton
from jackstay.guides.grammar.regex_reader import Regex
from jackstay.guides.schema.document import Node
from jackstay.guides.translation import Keyword

NUMBERS = frozenset(("integer", "fraction"))
"""A fraction is a number that is not an integer, so that no two types share a value."""
ALL_TYPES = NUMBERS | {"null", "boolean", "string", "array", "object"}
_TYPES = {str: "string", bool: "boolean", type(None): "null"}

Nodes = tuple[Node, ...]
"""Schemas that all apply to one value."""


class Scalar(NamedTuple):
    """A value that equals another as in JSON, where `true` is not 1."""

    type: str
    value: Any

    @classmethod
    def of(cls, value: Any) -> "Scalar":
        return cls(_TYPES.get(type(value)) or ("fraction" if value % 1 else "integer"), value)


class Bound(NamedTuple):
    value: Decimal
    is_open: bool


class PatternRule(NamedTuple):
    regex: Regex
    must_match: bool
    place: str


class ItemRule(NamedTuple):
    prefix: Nodes
    rest: Node | None


@dataclass(frozen=True, eq=False)
class MemberRule:
    """What one schema says of the members of an object."""

    node: Node
    properties: dict[str, Node]
    patterns: dict[Regex, tuple[Automaton, Node]]
    others: Node | None

    def find_schemas(self, key: str) -> list[Node]:
        """The schemas that name this key or have a pattern for it."""
        found = [self.properties[key]] if key in self.properties else []
        for keys, node in self.patterns.values():
            if keys.matches(key):
                found.append(node)
        return found


class Condition(NamedTuple):
    """A schema that splits a shape, and so waits until all else is known."""

    origin: Keyword
    node: Node
    is_negated: bool = False


class Shape:
    """Constraints without alternatives. Each applies only to values of its own type."""

    types: frozenset[str] = ALL_TYPES
    values: tuple[Scalar, ...] | None = None
    excluded: frozenset[Scalar] = frozenset()

    low: Bound | None = None
    high: Bound | None = None
    divisors: tuple[tuple[Decimal, str], ...] = ()

    min_length = 0
    max_length: int | None = None
    patterns: tuple[PatternRule, ...] = ()
    formats: tuple[tuple[str, str], ...] = ()

    item_rules: tuple[ItemRule, ...] = ()
    min_items = 0
    max_items: int | None = None
    unique_at: str | None = None
    contained: Nodes = ()

    member_rules: tuple[MemberRule, ...] = ()
    required: tuple[str, ...] = ()
    key_schemas: Nodes = ()
    min_members = 0
    max_members: int | None = None
    unevaluated: Nodes = ()
    """The schemas that have `unevaluatedProperties`."""
    failed_branches: frozenset[Node] = frozenset()
    """The branches of a `oneOf` other than the one that this shape came from."""

    conditions: tuple[Condition, ...] = ()
    met: frozenset[Condition] = frozenset()
    unmasked: tuple[tuple[frozenset[str], Keyword], ...] = ()
    """What was left out, with the types that it concerns."""

    def copy(self) -> "Shape":
        twin = Shape()
        twin.__dict__.update(self.__dict__)
        return twin

    def leave_out(self, origin: Keyword, types: frozenset[str] = ALL_TYPES) -> None:
        self.unmasked += ((types, origin),)

    def list_values(self) -> list[Scalar]:
        """The listed values that have an allowed type and are not excluded."""
        return [v for v in self.values or () if v.type in self.types and v not in self.excluded]

    def list_keys(self) -> list[str]:
        """The keys that the schemas name, in the order in which they are written."""
        rules = sorted(self.member_rules, key=lambda rule: rule.node.is_made)
        named = [key for rule in rules for key in rule.properties]
        return list(dict.fromkeys([*named, *self.required]))

    def find_member_schemas(self, key: str) -> Nodes:
        found: list[Node] = []
        for rule in self.member_rules:
            if rule.patterns or key in rule.properties:
                found += rule.find_schemas(key) or ([rule.others] if rule.others else [])
            elif rule.others:
                found.append(rule.others)
        return tuple(found)

    def find_item_schemas(self, index: int) -> Nodes:
        nodes = (r.prefix[index] if index < len(r.prefix) else r.rest for r in self.item_rules)
        return tuple(node for node in nodes if node)
