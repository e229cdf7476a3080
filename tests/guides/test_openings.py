"""Masks that begin at the seam, or halfway through a reply."""

import json
import random

import pytest

from jackstay.errors import GuideError
from jackstay.guides import Guide, kinds
from jackstay.guides.grammar.expr import ANY_CHAR, NOTHING
from jackstay.guides.grammar.residual import build_residual, follow
from jackstay.guides.limits import TimeSlice
from jackstay.guides.translation import Detour
from tests.guides import generators
from tests.guides.decoding import decode
from tests.guides.test_properties import list_seeds

STRINGS = {"type": "array", "items": {"type": "string"}}


@pytest.mark.parametrize(
    ("guide", "reply"),
    [
        (Guide.regex("(?i)^-?[0-9]+x"), "-42X"),
        (Guide.choice(["Tokyo", "Oslo"]), "Tokyo"),
        (Guide.json_schema(STRINGS), '["a"]'),
        (Guide.ebnf('root ::= "(" root ")" | "x"'), "(x)"),
        (Guide.lark('// start\n?start: "start" | "(" start ")"'), "(start)"),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_the_seam_puts_one_space_in_front(compiler, engine, guide, reply):
    engine = "llguidance" if guide.kind == "lark" else engine
    for seam, counts in {"none": [0], "optional": [0, 1], "required": [1]}.items():
        compiled = compiler.compile(guide, engine, seam)
        assert compiled.seam == seam
        assert [count for count in range(3) if compiled.allows(" " * count + reply)] == counts


@pytest.mark.parametrize(
    "guide", [Guide.regex("[a-z ]+"), Guide.choice([" a", "b"]), Guide.lark('start: " a" | "b"')]
)
def test_a_guide_that_may_begin_with_a_space_keeps_it(compiler, guide):
    assert compiler.compile(guide, opening="optional").seam == "none"
    assert compiler.compile(guide, opening="required").allows("  a")


def test_a_residual_grammar_goes_on_as_the_whole_one_does(compiler, engine, monkeypatch):
    def take_up(root, detour, _is_json):
        *_, position = follow(root, detour.written)
        residual = build_residual(position, ANY_CHAR.ranges)
        assert residual is not NOTHING
        return residual

    monkeypatch.setattr(kinds, "take_detour", take_up)
    monkeypatch.setattr("jackstay.guides.scheduler._make_slice", lambda _: TimeSlice(1e9))
    num_compared = 0
    for seed in list_seeds(80, engine):
        rng = random.Random(seed)
        kind, source = rng.choice(
            [
                *[("json_schema", json.dumps(generators.make_schema(rng)))] * 3,
                ("regex", generators.make_regex(rng) or "a"),
                ("ebnf_grammar", generators.make_ebnf(rng)),
            ]
        )
        try:
            whole = compiler.compile(guide := Guide.from_wire(kind, source, seed % 2), engine)
        except GuideError:
            continue
        if not (reply := decode(whole, rng)):
            continue
        written = reply[: rng.randrange(len(reply))]
        rest = compiler.compile(guide, engine, Detour(written, "", ""))
        assert rest.allows(reply.removeprefix(written)), (source, reply, written)
        if (other := decode(rest, rng)) is not None:
            assert whole.allows(written + other), (source, written, other)
            num_compared += 1
    assert num_compared > len(list_seeds(80, engine)) / 3


@pytest.mark.parametrize(
    ("guide", "written", "cycle", "way_out"),
    [
        (STRINGS, '["a', '", "a', '"]'),
        (STRINGS, '["ab', "ab", '", "c"]'),
        (STRINGS, '["\\"', '\\"', '"]'),
        (STRINGS | {"minItems": 3}, '["a"', ', "a"', ', "a", "a"]'),
        ({"items": {"properties": {"k": {}}}}, '[{"k": 1}, {"k": ', '1}, {"k": ', "1}]"),
        ({"type": "object"}, '{"k": 1', ', "k": 1', "}"),
        ({"additionalProperties": True, "required": ["z"]}, '{"k": 1', ', "k": 1', ', "z": 2}'),
        ({"type": "array"}, "[", "[", "]"),
        ({"type": "object"}, '{"k": ', '{"k": ', "1}"),
        ({"type": "string", "pattern": "^a+@b$"}, '"a', "a", '@b"'),
        (Guide.regex("[a-z]+(, [a-z]+)*[.]"), "ab", ", ab", "."),
        (Guide.regex("[a-z]+"), "ab", "ab", ""),
        (Guide.ebnf('root ::= "(" root ")" | "x"'), "(", "(", "x)"),
    ],
)
def test_a_detour_leaves_the_loop(compiler, engine, guide, written, cycle, way_out):
    guide = guide if isinstance(guide, Guide) else Guide.json_schema(guide)
    compiled = compiler.compile(guide, engine, Detour(written, cycle * 6, cycle * 6))
    assert compiled.allows(way_out)
    assert guide.matches(written + way_out)
    assert compiled.find_mismatch(cycle * 6) < len(cycle * 3)


def test_a_loop_of_digits_is_not_left_for_another_digit(compiler):
    compiled = compiler.compile(Guide.regex(r"\d+x\d+"), opening=Detour("96", "96" * 6, ""))
    assert (compiled.allows("x1"), compiled.allows("1x1")) == (True, False)


@pytest.mark.parametrize(
    ("guide", "written", "cycle", "reason"),
    [
        (Guide.json_schema(STRINGS | {"maxItems": 10}), '["a"', ', "a"', "ends this repetition"),
        (Guide.json_schema(STRINGS | {"minItems": 99}), '["a"', ', "a"', "no way out"),
        (Guide.regex("a{99}"), "a", "a", "no way out"),
        (Guide.lark('start: "a"+'), "a", "a", "Lark"),
    ],
)
def test_repetition_that_the_guide_demands_or_ends_is_left(compiler, guide, written, cycle, reason):
    with pytest.raises(GuideError, match=reason):
        compiler.compile(guide, opening=Detour(written, cycle * 6, cycle * 6))
