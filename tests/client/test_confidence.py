"""The probability of each value of a JSON reply."""

import json
import math
import random

import pytest

from jackstay.client.confidence import find_field_confidence


def tokens_of(*pairs):
    return [{"bytes": list(text.encode()), "logprob": math.log(chance)} for text, chance in pairs]


def test_a_value_has_the_product_of_the_tokens_that_spell_it():
    tokens = tokens_of(
        (' {"', 0.9), ("a/b", 0.8), ('":', 1), (' "', 0.5), ("é", 0.5), ('",', 0.4),
        (' "n":', 1), (" [", 0.7), ("1", 0.3), (",", 0.6), (" ", 0.5), ("2", 0.2), ("]}", 0.1),
    )  # fmt: skip
    assert find_field_confidence('{"a/b": "é", "n": [1, 2]}', tokens) == pytest.approx(
        {"/a~1b": 0.1, "/n/0": 0.3, "/n/1": 0.1, "/n": 0.7 * 0.3 * 0.6 * 0.1 * 0.1}
    )


def make_value(rng, depth):
    kind = rng.choice(["scalar", "list", "dict"] if depth else ["scalar"])
    if kind == "scalar":
        return rng.choice([None, True, -1.5, "", '{"a": [1,', "\\", "é\n"])
    values = [make_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return values if kind == "list" else dict(zip(["x", ":,", '"é'], values, strict=False))


def walk(value, pointer=""):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for step, child in children:
        yield f"{pointer}/{step}", child
        if isinstance(child, dict | list):
            yield from walk(child, f"{pointer}/{step}")


def test_every_value_is_found_with_its_own_bytes():
    rng = random.Random(0)
    for _ in range(300):
        value = [make_value(rng, 3)]
        dump = json.JSONEncoder(ensure_ascii=rng.random() < 0.5, separators=(",", ":")).encode
        tokens = [{"bytes": [byte], "logprob": -0.01} for byte in dump(value).encode()]
        expected = {at: math.exp(-0.01 * len(dump(v).encode())) for at, v in walk(value)}
        assert find_field_confidence(dump(value), tokens) == pytest.approx(expected)
