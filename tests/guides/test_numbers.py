"""Numbers that a schema leaves open have an end, and still hold every value of a machine."""

import math
import sys

import pytest

from jackstay.guides import Guide

LONG = 100
NUMBERS = {
    "integers": ({"type": "integer"}, [2**128 - 1, -(2**127), 0], ["1" + "0" * 39]),
    "one bound": ({"type": "integer", "minimum": 7}, [2**128], ["7" * LONG]),
    "a large minimum": ({"type": "integer", "minimum": 10**60}, [10**60, 10**61], ["7" * LONG]),
    "a large maximum": ({"type": "integer", "maximum": 10**LONG}, ["7" * LONG], ["-" + "7" * LONG]),
    "doubles": (
        {"type": "number"},
        [sys.float_info.max, -sys.float_info.min, math.ulp(0), 1e-5, 2**128, 1 / 3, "12E3"],
        ["7" * LONG, "0." + "3" * LONG, "1.8e308", "1e999"],
    ),
    "a share": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        [1 / 3, 1e-300, 1],
        ["0." + "3" * LONG, "0." + "0" * LONG + "1", "1." + "0" * LONG, "1e-324"],
    ),
    "exponents inside a range": (
        {"type": "number", "minimum": 2e-6, "maximum": 5e6},
        ["2e-6", "3e-05", "1.5E+3", "5e6"],
        ["1.9e-6", "5.1e6", "1e7"],
    ),
    "a small divisor": ({"type": "integer", "multipleOf": 5}, [5 * 2**120], ["5" * LONG]),
    "a huge divisor": ({"type": "integer", "multipleOf": 10**50}, [10**51], ["1" + "0" * LONG]),
}


@pytest.mark.parametrize(("schema", "good", "bad"), NUMBERS.values(), ids=NUMBERS)
def test_open_numbers_end(compiler, engine, schema, good, bad):
    compiled = compiler.compile(Guide.json_schema(schema), engine)
    for text in map(str, good):
        assert compiled.allows(text), text
        assert compiled.guide.matches(text), text
    assert [text for text in bad if compiled.allows(text)] == []


@pytest.mark.parametrize("pattern", [r"\d{37}|\d{38}", r"7\d{36}|\d{38}", r"\d{17}\d{20,21}"])
def test_long_repetitions_keep_their_own_counts(compiler, engine, pattern):
    compiled = compiler.compile(Guide.regex(pattern), engine)
    assert [size for size in range(30, 80) if compiled.allows("7" * size)] == [37, 38]
