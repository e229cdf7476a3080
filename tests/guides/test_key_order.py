"""Required keys keep their order, the others come anywhere, and none comes twice."""

import itertools
import json
import random
from dataclasses import replace

import pytest

from jackstay.errors import CheckFailedError
from jackstay.guides import Guide
from jackstay.guides.grammar.writers import has_parametric_rules


def make_schema(keys, required="", **more):
    properties = {key: {"const": 1} for key in keys}
    return {"type": "object", "properties": properties, "required": list(required), **more}


def write(keys):
    return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"minProperties": 1},
        {"minProperties": 3},
        {"maxProperties": 3},
        {"additionalProperties": True},
        {"additionalProperties": True, "maxProperties": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("required", ["", "db"])
def test_the_masks_allow_exactly_the_promised_orders(compiler, engine, required, more):
    compiled = compiler.compile(Guide.json_schema(make_schema("abcd", required, **more)), engine)
    assert compiled.is_exact
    for keys in (each for size in range(5) for each in itertools.product("abcdx", repeat=size)):
        if keys.count("x") > 1:
            continue
        is_promised = (
            compiled.guide.matches(write(keys))
            and [key for key in keys if key in required] == sorted(required)
            and ("x" not in keys or "additionalProperties" in more)
        )
        assert compiled.allows(write(keys)) == is_promised, keys


@pytest.mark.parametrize("size", [8, 40, 300])
def test_many_optional_keys_come_in_any_order_from_a_small_grammar(compiler, engine, size):
    keys = [f"k{index}" for index in range(size)]
    guide = Guide.json_schema(make_schema(["why", *keys, "answer"], ["why", "answer"]))
    compiled = compiler.compile(guide, engine)
    assert len(compiled.grammar) < 100_000
    random.Random(size).shuffle(keys)
    assert compiled.allows(write([*keys[:2], "why", *keys[2:-2], "answer", *keys[-2:]]))
    assert not compiled.allows(write(["answer", "why"]))

    has_parameters = engine == "llguidance" and has_parametric_rules()
    assert compiled.is_exact == (size <= (62 if has_parameters else 8))
    repeated = write(["why", "k1", "k0", "k1", "answer"])
    assert compiled.allows(repeated) != compiled.is_exact
    assert not compiled.allows(write(["why", *["k1"] * (size + 2), "answer"]))

    retried = compiler.compile(replace(guide, keeps_key_order=True), engine)
    assert retried.is_exact
    assert retried.allows(write(["why", "k0", "k5", "answer"]))
    assert not retried.allows(repeated)


def test_an_optional_key_that_cannot_be_finished_leaves_no_dead_end(compiler, engine):
    endless = {"type": "object", "properties": {"c": {"$ref": "#/$defs/c"}}, "required": ["c"]}
    schema = make_schema("ab", "a") | {"$defs": {"c": endless}}
    schema["properties"]["c"] = endless
    compiled = compiler.compile(Guide.json_schema(schema), engine)
    assert compiled.find_mismatch(write("bac")) == len(write("ba")) - 1


@pytest.mark.parametrize("guide", [Guide.json(), Guide.json_schema({"type": "array"})])
def test_a_repeated_key_fails_the_check_at_any_depth(guide):
    assert guide.matches(json.dumps([{"a": {"a": 1}}, {"a": 1}]))
    with pytest.raises(CheckFailedError, match='repeats the key "a"'):
        guide.check('[{"b": {"a": 1, "c": 1, "\\u0061": 1}}]')
