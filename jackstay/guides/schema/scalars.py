"""Grammars for the values that hold no others."""

import json
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from json.encoder import encode_basestring

from jackstay.guides.grammar.automaton import Automaton, State, build_rules
from jackstay.guides.grammar.expr import (
    NOTHING,
    Expr,
    Rule,
    alt,
    intersection,
    one_of,
    repeat,
    seq,
    text,
    token,
)
from jackstay.guides.schema.formats import KNOWN_FORMATS
from jackstay.guides.schema.numbers import NOT_WHOLE, bound_digits, spell_multiples, spell_range
from jackstay.guides.schema.quotes import QuoteSource, build_chain, build_lexeme
from jackstay.guides.schema.shape import NUMBERS, Bound, Scalar, Shape
from jackstay.guides.schema.strings import (
    FREE_CHAR,
    QUOTATION_MARK,
    Language,
    escape,
    needs_escapes,
    read_language,
)
from jackstay.guides.translation import QUOTE, Keyword

_WORDS = [Scalar.of(value) for value in (None, True, False)]

_MAX_INTERSECTED_CHARS = 4096
_MAX_REMAINDER_STATES = 4096
_MAX_BOUNDED_REMAINDER_STATES = 1024

# Where strings are written out state by state, each costs xgrammar a pass over the vocabulary.
_MAX_COUNTED_CHARS = 256
_MAX_STATES_PER_STRING = 400
_MAX_STATES_PER_GUIDE = 700


@dataclass
class ScalarBuilder:
    has_lexer: bool
    """Whether the engine has a lexer, which counts and intersects. If not, strings are rules."""
    source: QuoteSource | None = None
    passages: list[range] | None = None
    """The runs of the source's pieces that a quote may come from. None leaves it to the check."""
    rules: list[Rule] = field(default_factory=list)
    unmasked: list[Keyword] = field(default_factory=list)
    _numbers: dict[Hashable, tuple[Expr, bool]] = field(default_factory=dict)
    _strings: dict[tuple[Language, str], Expr] = field(default_factory=dict)
    _string_states: dict[bool, dict[State, Rule]] = field(default_factory=dict)
    _quote: Rule | None = None

    def build(self, shape: Shape, place: str) -> Expr:
        if shape.types <= {"array", "object"}:
            return NOTHING
        if shape.values is not None:
            return token(one_of(map(spell, self.list_values(shape))))
        options = [
            text(spell(w)) for w in _WORDS if w.type in shape.types and w not in shape.excluded
        ]
        if shape.types & NUMBERS:
            divisors = tuple(divisor for divisor, _ in shape.divisors)
            key = (shape.types & NUMBERS, shape.low, shape.high, divisors, shape.excluded)
            if key not in self._numbers:
                self._numbers[key] = self._build_number(shape)
            number, are_divisors_masked = self._numbers[key]
            options.append(number)
            if not are_divisors_masked:
                self.unmasked += [Keyword("multipleOf", place) for _, place in shape.divisors]
        is_quote = any(name == QUOTE for name, _ in shape.formats)
        if "string" in shape.types and is_quote and self.passages is not None:
            options.append(self._build_quote(shape, place))
        elif "string" in shape.types:
            language, unmasked = read_language(shape)
            self.unmasked += unmasked
            options.append(self.build_string(language, Keyword("pattern", place)))
        return alt(*options)

    def list_values(self, shape: Shape) -> list[Scalar]:
        """The listed values that fit the rest of their shape."""
        if vars(shape).keys() <= {"types", "values"}:
            return shape.list_values()
        patterns = []
        for regex, must_match, place in shape.patterns:
            if regex.unmasked:
                self.unmasked.append(Keyword("pattern", place))
            if must_match or not regex.unmasked:
                patterns.append((Automaton([regex.anywhere]), must_match))
        formats = KNOWN_FORMATS | ({QUOTE: self.source.has} if self.source else {})

        def fits(scalar: Scalar) -> bool:
            if scalar.type in NUMBERS:
                return _is_allowed_number(Decimal(str(scalar.value)), shape)
            return scalar.type != "string" or (
                len(scalar.value) >= shape.min_length
                and (shape.max_length is None or len(scalar.value) <= shape.max_length)
                and all(formats[name](scalar.value) for name, _ in shape.formats)
                and all(pattern.matches(scalar.value) == wanted for pattern, wanted in patterns)
            )

        return list(filter(fits, shape.list_values()))

    def _build_quote(self, shape: Shape, place: str) -> Expr:
        """For a pattern or a least length, a lexer would search the source for each token."""
        assert self.source and self.passages is not None
        self.unmasked += [Keyword("pattern", rule.place) for rule in shape.patterns]
        self.unmasked += [Keyword("format", at) for name, at in shape.formats if name != QUOTE]
        if any(value.type == "string" for value in shape.excluded):
            self.unmasked.append(Keyword("not", place))
        if shape.min_length > 1:
            self.unmasked.append(Keyword("minLength", place))
        if self.has_lexer:
            return build_lexeme(self.source, self.passages, shape.max_length)
        if shape.max_length is not None:
            self.unmasked.append(Keyword("maxLength", place))
        if self._quote is None:
            self.rules += (rules := build_chain(self.source, self.passages))
            self._quote = rules[0]
        return self._quote

    def _build_number(self, shape: Shape) -> tuple[Expr, bool]:
        """Also whether it holds only multiples of the divisors."""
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
            return token(bound_digits(spellings)), True
        filters = [] if "integer" in shape.types else [NOT_WHOLE]
        divisors = [divisor for divisor, _ in shape.divisors]
        bounded = bound_digits(spellings, max([0, *map(Decimal.adjusted, divisors)]))
        machine = Automaton([bounded, *filters])
        # Counting digits multiplies the states. For a larger divisor, being exact comes first.
        rules = None
        if divisors:
            rules = spell_multiples(
                machine, divisors, _MAX_BOUNDED_REMAINDER_STATES
            ) or spell_multiples(Automaton([spellings, *filters]), divisors, _MAX_REMAINDER_STATES)
        are_divisors_masked = bool(rules)
        if not rules and not filters:
            return token(bounded), False
        rules = rules or build_rules(machine.start, machine.find_moves, machine.accepts, 10**6)
        assert rules is not None
        self.rules += rules
        return rules[0], are_divisors_masked

    def build_string(self, language: Language, origin: Keyword, suffix: str = "") -> Expr:
        """A quoted string and then `suffix`. `origin` is blamed if it comes out loose."""
        if (string := self._strings.get((language, suffix))) is None:
            if language.is_empty():
                string = NOTHING
            elif self.has_lexer and _is_costly_to_count(language):
                self.unmasked.append(Keyword("maxLength", origin.place))
                string = self.build_string(replace(language, max_length=None), origin, suffix)
            elif self.has_lexer:
                string = token(seq(QUOTATION_MARK, _spell_content(language), text(f'"{suffix}')))
            else:
                string = seq(QUOTATION_MARK, self._write_out(language, origin), text(suffix))
            self._strings[language, suffix] = string
        return string

    def _write_out(self, language: Language, origin: Keyword) -> Expr:
        """The rest of a string after its quote, loosened until it has few enough states.

        xgrammar computes ahead of time the masks of rules that end with the closing quote. Any
        other spelling of a wide set leaves most of the vocabulary to be tried at every step.
        """
        includes = language.list_includes()
        if len(includes) == 1 and not language.excludes and not needs_escapes(includes[0]):
            return seq(escape(includes[0]), QUOTATION_MARK)
        is_long = max(language.min_length, language.max_length or 0) > _MAX_COUNTED_CHARS
        if not is_long and (rule := self._build_states(language)):
            return rule
        if language.max_length is not None or language.min_length:
            keyword = "minLength" if language.max_length is None else "maxLength"
            least = language.min_length if keyword == "maxLength" else 0
            looser = replace(language, min_length=least, max_length=None)
        elif language.excludes:
            keyword, looser = origin.keyword, replace(language, excludes=())
        else:
            keyword, looser = origin.keyword, Language(language.includes[:-1])
        self.unmasked.append(Keyword(keyword, origin.place))
        return self._write_out(looser, origin)

    def _build_states(self, language: Language) -> Rule | None:
        automaton = language.build_automaton()
        room = _MAX_STATES_PER_GUIDE - sum(map(len, self._string_states.values()))
        known = self._string_states.setdefault(language.is_free, {})

        def find_moves(state: State) -> list[tuple[Expr, State]]:
            moves = automaton.find_moves(state)
            return [(FREE_CHAR if language.is_free else escape(step), to) for step, to in moves]

        if automaton.start not in known:
            # The loosest strings take a state or two, and there is always room for those.
            limit = max(min(room, _MAX_STATES_PER_STRING), 2)
            start, accepts = automaton.start, automaton.accepts
            self.rules += (
                build_rules(start, find_moves, accepts, limit, known, QUOTATION_MARK) or ()
            )
        return known.get(automaton.start)


def _is_costly_to_count(language: Language) -> bool:
    """The lexer may have to try each length in each state of a pattern."""
    return (language.max_length or 0) > _MAX_INTERSECTED_CHARS and len(language.list_includes()) > 1


def _spell_content(language: Language) -> Expr:
    if language.is_free:
        return repeat(FREE_CHAR, language.min_length, language.max_length)
    includes = language.list_includes()
    if len(includes) == 1 and not language.excludes:
        return escape(includes[0])
    return escape(intersection(includes, [alt(*language.excludes)] if language.excludes else []))


def spell(scalar: Scalar) -> str:
    return encode_basestring(scalar.value) if scalar.type == "string" else json.dumps(scalar.value)


def _is_within(number: Decimal, low: Bound | None, high: Bound | None) -> bool:
    if low and (number <= low.value if low.is_open else number < low.value):
        return False
    return not high or (number < high.value if high.is_open else number <= high.value)


def _is_allowed_number(number: Decimal, shape: Shape) -> bool:
    return _is_within(number, shape.low, shape.high) and not any(
        Fraction(number) % Fraction(divisor) for divisor, _ in shape.divisors
    )
