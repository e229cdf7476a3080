"""The spellings of the numbers in a range."""

import math
import sys
from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from jackstay.errors import GuideError
from jackstay.guides.grammar.automaton import Automaton, State, build_rules
from jackstay.guides.grammar.expr import (
    EMPTY,
    NOTHING,
    Expr,
    Repeat,
    Rule,
    alt,
    chars,
    optional,
    repeat,
    rewrite,
    seq,
    text,
)
from jackstay.guides.grammar.regex_reader import read_regex
from jackstay.guides.schema.shape import Bound

_MAX_DIGITS = 400
_MAX_DECIMALS = 30
_MAX_RUN = 38
"""With the digit before them, enough for every 128-bit integer."""
_LEAST_DOUBLE, _MOST_DOUBLE = Decimal(repr(math.ulp(0))), Decimal(repr(sys.float_info.max))
_EXACT = Context(prec=_MAX_DIGITS + _MAX_DECIMALS + 1)


def _digit(low: int = 0, high: int = 9) -> Expr:
    return chars([(48 + low, 48 + high)]) if low <= high else NOTHING


_DIGITS = repeat(_digit())
_ANY_DECIMALS = read_regex(r"(\.\d+)?").whole
_ANY_MAGNITUDE = read_regex(r"(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d\d?)?").whole
_MANTISSA = read_regex(r"[1-9](\.\d+)?").whole
_E = read_regex("[eE]").whole
NOT_WHOLE = read_regex(r"-?\d{1,7}\.\d{0,7}[1-9]\d*").whole
"""Numbers that are not integers, also when read as floats."""


@lru_cache(maxsize=1024)
def spell_range(low: Bound | None, high: Bound | None, decimals: bool, exponents: bool) -> Expr:
    if any(bound and bound.value.adjusted() > _MAX_DIGITS for bound in (low, high)):
        raise GuideError(f"a bound of the schema has more than {_MAX_DIGITS} digits")
    low, high = low and _round(low, ROUND_CEILING), high and _round(high, ROUND_FLOOR)
    positive = _spell_magnitudes(low, high, decimals, exponents)
    if low and low.value >= 0:
        return positive
    zero = Bound(Decimal(0), is_open=not decimals)
    least = max(zero, _mirror(high)) if high else zero
    negative = _spell_magnitudes(least, low and _mirror(low), decimals, exponents)
    return alt(positive, seq(text("-"), negative))


@lru_cache(maxsize=1024)
def bound_digits(spellings: Expr, num_more: int = 0) -> Expr:
    """End each endless run of digits, in which a model could loop. A range's own digits stay."""
    if isinstance(spellings, Repeat) and spellings.high is None:
        return repeat(spellings.item, spellings.low, max(spellings.low, _MAX_RUN + num_more))
    return rewrite(spellings, lambda part: bound_digits(part, num_more))


def _round(bound: Bound, rounding: str) -> Bound:
    """Move a bound inwards, so that what lies inside still does when it is read as a float."""
    if bound.is_open and 0 < abs(bound.value) < 2**53:
        towards = math.inf if rounding == ROUND_CEILING else -math.inf
        bound = Bound(Decimal(repr(math.nextafter(float(bound.value), towards))), is_open=False)
    value = bound.value.quantize(Decimal(1).scaleb(-_MAX_DECIMALS), rounding, _EXACT)
    return Bound(value, bound.is_open)


def _mirror(bound: Bound) -> Bound:
    return Bound(bound.value.copy_negate(), bound.is_open)


def _spell_magnitudes(
    low: Bound | None, high: Bound | None, decimals: bool, exponents: bool
) -> Expr:
    if low is None or low.value < 0:
        low = Bound(Decimal(0), is_open=False)
    if high and high.value < low.value:
        return NOTHING
    if not decimals:
        least = math.floor(low.value) + 1 if low.is_open else math.ceil(low.value)
        most = high and (math.ceil(high.value) - 1 if high.is_open else math.floor(high.value))
        return _spell_integers(least, most)
    scientific = _spell_scientific(low, high) if exponents else NOTHING
    if exponents and low == (0, False) and high is None:
        return alt(_ANY_MAGNITUDE, scientific)
    return alt(_spell_positional(low, high), scientific)


def _spell_positional(low: Bound, high: Bound | None) -> Expr:
    first, last = int(low.value), high and int(high.value)
    if first == last:
        return seq(text(str(first)), _spell_decimals(low, high))
    return alt(
        seq(text(str(first)), _spell_decimals(low, None)),
        seq(_spell_integers(first + 1, None if last is None else last - 1), _ANY_DECIMALS),
        seq(text(str(last)), _spell_decimals(None, high)) if high else NOTHING,
    )


def _spell_scientific(low: Bound, high: Bound | None) -> Expr:
    """Spellings such as `2.5e-4`, as far as a double reaches."""
    low = max(low, Bound(_LEAST_DOUBLE, is_open=False))
    if high is None or high.value > _MOST_DOUBLE:
        high = Bound(_MOST_DOUBLE, is_open=False)
    if high.value < low.value:
        return NOTHING
    first, last = low.value.adjusted(), high.value.adjusted()
    options = [seq(_MANTISSA, _spell_exponents(first + 1, last - 1))]
    # With the first and the last exponent, only some mantissas are in the range.
    for exponent in dict.fromkeys((first, last)):
        least, most = (Bound(b.value.scaleb(-exponent, _EXACT), b.is_open) for b in (low, high))
        mantissas = _spell_positional(
            least if exponent == first else Bound(Decimal(1), is_open=False),
            most if exponent == last else Bound(Decimal(10), is_open=True),
        )
        options.append(seq(mantissas, _spell_exponents(exponent, exponent)))
    return alt(*options)


def _spell_exponents(least: int, most: int) -> Expr:
    zero = optional(text("0"))
    negative = seq(text("-"), zero, _spell_integers(max(-most, 1), -least))
    positive = seq(optional(text("+")), zero, _spell_integers(max(least, 1), most))
    return seq(_E, alt(negative, positive))


def _spell_integers(least: int, most: int | None) -> Expr:
    """Cover the range with blocks of the form: fixed digits, a range of digits, free digits."""
    options = []
    if most is None:
        width = len(str(least))
        most = 10**width - 1
        options.append(seq(_digit(1), repeat(_digit(), width)))
    while least <= most:
        free = 0
        while least and least % 10 ** (free + 1) == 0 and least + 10 ** (free + 1) - 1 <= most:
            free += 1
        prefix, digit = divmod(least // 10**free, 10)
        count = min(10 - digit, (most - least + 1) // 10**free)
        start = text(str(prefix)) if prefix else EMPTY
        options.append(seq(start, _digit(digit, digit + count - 1), repeat(_digit(), free, free)))
        least += count * 10**free
    return alt(*options)


_Decimals = tuple[str, bool] | None
"""A bound on what follows the point: its digits without trailing zeros, and whether it is open."""


def _spell_decimals(low: Bound | None, high: Bound | None) -> Expr:
    def split(bound: Bound | None) -> _Decimals:
        return bound and (f"{bound.value:f}".partition(".")[2].rstrip("0"), bound.is_open)

    may_end, digits = _spell_digits(split(low), split(high))
    return alt(EMPTY if may_end else NOTHING, seq(text("."), digits))


def _spell_digits(low: _Decimals, high: _Decimals) -> tuple[bool, Expr]:
    """Whether no digit at all lies between the bounds, and the runs of digits that do."""
    if low == ("", False):
        low = None
    if high and not high[0]:
        is_zero_inside = low is None and not high[1]
        return is_zero_inside, repeat(text("0"), 1) if is_zero_inside else NOTHING
    if high is None and low is None:
        return True, seq(_digit(), _DIGITS)
    if high is None and low == ("", True):
        return False, seq(repeat(text("0")), _digit(1), _DIGITS)
    least = int(low[0][:1] or 0) if low else -1
    most = int(high[0][0]) if high else 10
    options = [seq(_digit(least + 1, most - 1), _DIGITS)]
    for digit in sorted({least, most} - {-1, 10}) if least <= most else ():
        may_end, rest = _spell_digits(
            (low[0][1:], low[1]) if low and digit == least else None,
            (high[0][1:], high[1]) if high and digit == most else None,
        )
        options.append(seq(text(str(digit)), optional(rest) if may_end else rest))
    return low is None, alt(*options)


class _Place(NamedTuple):
    spelling: State
    remainder: int = 0
    """Of the digits so far, read without the point."""
    num_decimals: int | None = None
    """None before the point."""


def spell_multiples(
    spellings: Automaton, divisors: list[Decimal], max_states: int
) -> list[Rule] | None:
    """Rules that keep track of the remainder, the start first. None if they are too many."""
    ratios = [Fraction(divisor) for divisor in divisors]
    step = Fraction(
        math.lcm(*(r.numerator for r in ratios)), math.gcd(*(r.denominator for r in ratios))
    )
    width = next((n for n in range(_MAX_DECIMALS) if (step * 10**n).denominator == 1), None)
    if width is None:
        return None
    modulus = int(step * 10**width)

    def find_moves(place: _Place) -> Iterator[tuple[Expr, _Place]]:
        state, remainder, count = place
        for char in "-.0123456789":
            if not all((target := spellings.advance(state, char))[:-1]):
                continue
            if not char.isdigit():
                yield text(char), _Place(target, remainder, 0 if char == "." else None)
            elif count is None or count < width:
                extended = (remainder * 10 + int(char)) % modulus
                yield text(char), _Place(target, extended, None if count is None else count + 1)
            elif char == "0" and count == 0:
                # A multiple of a whole number may still be written as 5.0.
                yield text(char), _Place(target, remainder, 1)

    def accepts(place: _Place) -> bool:
        num_missing = max(width - (place.num_decimals or 0), 0)
        is_multiple = place.remainder * 10**num_missing % modulus == 0
        return is_multiple and spellings.accepts(place.spelling)

    return build_rules(_Place(spellings.start), find_moves, accepts, max_states)
