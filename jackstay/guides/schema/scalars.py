"""Grammars for the values that hold no others."""

import json
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction

from jackstay.guides.compiled import Unmasked
from jackstay.guides.grammar.automaton import Automaton, build_rules
from jackstay.guides.grammar.expr import (
    NOTHING,
    Expr,
    Rule,
    alt,
    intersection,
    repeat,
    seq,
    text,
    token,
)
from jackstay.guides.schema.formats import KNOWN_FORMATS
from jackstay.guides.schema.numbers import NOT_WHOLE, spell_multiples, spell_range
from jackstay.guides.schema.shape import NUMBERS, Bound, Scalar, Shape
from jackstay.guides.schema.strings import FREE_CHAR, Language, escape, read_language

_MAX_SEARCHED_STATES = 5000
_MAX_STRING_STATES = 1500
"""Per guide, where intersections must be written out: each state costs xgrammar a mask."""


@dataclass
class ScalarBuilder:
    has_intersections: bool
    """Whether the grammar engine can intersect regular expressions itself."""
    rules: list[Rule] = field(default_factory=list)
    unmasked: list[Unmasked] = field(default_factory=list)
    _strings: dict[tuple[Language, str], Expr] = field(default_factory=dict)
    _num_string_states: int = 0

    def build(self, shape: Shape, place: str) -> Expr:
        if shape.values is not None:
            return token(alt(*map(spell, self.list_values(shape))))
        words = [Scalar.of(value) for value in (None, True, False)]
        options = [spell(w) for w in words if w.type in shape.types and w not in shape.excluded]
        if shape.types & NUMBERS:
            options.append(self._build_number(shape))
        if "string" in shape.types:
            language, unmasked = read_language(shape)
            self.unmasked += unmasked
            options.append(self.build_string(language, Unmasked("pattern", place)))
        return alt(*options)

    def list_values(self, shape: Shape) -> list[Scalar]:
        """The listed values that fit the rest of their shape."""
        patterns = []
        for regex, must_match, place in shape.patterns:
            if regex.unmasked:
                self.unmasked.append(Unmasked("pattern", place))
            if must_match or not regex.unmasked:
                patterns.append((Automaton([regex.anywhere]), must_match))

        def fits(scalar: Scalar) -> bool:
            if scalar.type in NUMBERS:
                return _is_allowed_number(Decimal(str(scalar.value)), shape)
            return scalar.type != "string" or (
                len(scalar.value) >= shape.min_length
                and (shape.max_length is None or len(scalar.value) <= shape.max_length)
                and all(KNOWN_FORMATS[name](scalar.value) for name, _ in shape.formats)
                and all(pattern.matches(scalar.value) == wanted for pattern, wanted in patterns)
            )

        return list(filter(fits, shape.list_values()))

    def _build_number(self, shape: Shape) -> Expr:
        holes = sorted(Decimal(str(value)) for kind, value in shape.excluded if kind in NUMBERS)
        cuts = [Bound(hole, True) for hole in holes if _is_within(hole, shape.low, shape.high)]
        is_plain = "integer" in shape.types and not shape.divisors
        spellings = alt(
            *(
                spell_range(low, high, "fraction" in shape.types, is_plain)
                for low, high in zip([shape.low, *cuts], [*cuts, shape.high], strict=True)
            )
        )
        if is_plain:
            return token(spellings)
        automaton = Automaton([spellings] if "integer" in shape.types else [spellings, NOT_WHOLE])
        rules = None
        if shape.divisors:
            rules = spell_multiples(automaton, [divisor for divisor, _ in shape.divisors])
            if rules is None:
                self.unmasked += [Unmasked("multipleOf", place) for _, place in shape.divisors]
        if rules is None and "integer" in shape.types:
            return token(spellings)
        rules = rules or build_rules(
            automaton.start, automaton.find_moves, automaton.accepts, 10**6
        )
        assert rules is not None
        self.rules += rules
        return rules[0]

    def build_string(self, language: Language, origin: Unmasked, suffix: str = "") -> Expr:
        """A quoted string, in one lexeme with `suffix`. `origin` is blamed if it comes out loose."""
        if (language, suffix) not in self._strings:
            content = self._build_content(language, origin)
            self._strings[language, suffix] = token(seq(text('"'), content, text(f'"{suffix}')))
        return self._strings[language, suffix]

    def _build_content(self, language: Language, origin: Unmasked) -> Expr:
        if not language.includes and not language.excludes:
            return repeat(FREE_CHAR, language.min_length, language.max_length)
        includes = language.list_includes()
        if len(includes) == 1 and not language.excludes:
            return escape(includes[0])
        automaton = language.build_automaton()
        if automaton.is_empty(_MAX_SEARCHED_STATES):
            return NOTHING
        if self.has_intersections:
            excludes = [alt(*language.excludes)] if language.excludes else []
            return escape(intersection(includes, excludes))
        rules = build_rules(
            automaton.start,
            lambda state: [(escape(label), to) for label, to in automaton.find_moves(state)],
            automaton.accepts,
            _MAX_STRING_STATES - self._num_string_states,
        )
        if rules is None:
            self.unmasked.append(origin)
            return escape(includes[0])
        self._num_string_states += len(rules)
        self.rules += rules
        return rules[0]


def spell(scalar: Scalar) -> Expr:
    return text(json.dumps(scalar.value, ensure_ascii=False))


def _is_within(number: Decimal, low: Bound | None, high: Bound | None) -> bool:
    if low and (number <= low.value if low.is_open else number < low.value):
        return False
    return not high or (number < high.value if high.is_open else number <= high.value)


def _is_allowed_number(number: Decimal, shape: Shape) -> bool:
    return _is_within(number, shape.low, shape.high) and not any(
        Fraction(number) % Fraction(divisor) for divisor, _ in shape.divisors
    )
