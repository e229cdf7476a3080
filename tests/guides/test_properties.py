"""Seeded random guides against independent judges. FUZZ_SCALE multiplies the number of cases."""

import contextlib
import itertools
import json
import os
import random
import re
from decimal import Decimal

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from jackstay.errors import GuideError
from jackstay.guides import Guide
from tests.guides import generators
from tests.guides.decoding import decode

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))


def list_seeds(count, engine="llguidance"):
    """xgrammar gets fewer, as each of its guides goes through a process."""
    return range(count * SCALE // (4 if engine == "xgrammar" else 1))


def decode_both_ways(compiled, rng):
    replies = [decode(compiled, rng, jump_forward) for jump_forward in (True, False) * 2]
    return [reply for reply in replies if reply is not None]


def is_valid(schema, text):
    """By the Python `jsonschema`, with exact numbers and JavaScript's `$` and ASCII classes."""
    source = json.dumps(schema).replace('$"', r'\\Z"')
    source = source.replace(r"\\d", "[0-9]").replace(r"\\s", r"[ \\t-\\r]")
    return jsonschema.Draft202012Validator(json.loads(source)).is_valid(json.loads(text))


def repeats_a_key(text):
    """No mask can stop a key that is not listed from coming twice."""
    objects = []
    json.loads(text, object_pairs_hook=objects.append)
    return any(len(dict(members)) < len(members) for members in objects)


def test_schemas_give_no_invalid_success(compiler, engine):
    num_replies = 0
    for seed in list_seeds(400, engine):
        rng = random.Random(seed)
        schema = generators.make_schema(rng)
        try:
            compiled = compiler.compile(Guide.json_schema(schema, bool(seed % 2)), engine)
        except GuideError as error:
            assert "no value fits" in str(error), seed
            continue
        for reply in decode_both_ways(compiled, rng):
            num_replies += 1
            is_passed = compiled.guide.matches(reply)
            assert is_passed or not compiled.is_exact or repeats_a_key(reply), (seed, reply)
            assert not is_passed or is_valid(schema, reply), (seed, reply)
    assert num_replies > len(list_seeds(400, engine))


def test_masks_agree_with_the_schema_on_given_values(compiler, engine):
    num_valid, blocked = 0, []
    for seed in list_seeds(300, engine):
        rng = random.Random(-seed)
        schema = generators.make_schema(rng)
        guide, compiled = Guide.json_schema(schema, extra_properties=True), None
        with contextlib.suppress(GuideError):
            compiled = compiler.compile(guide, engine)
        for _ in range(20):
            text = json.dumps(generators.make_value(rng), ensure_ascii=False)
            valid = is_valid(schema, text)
            assert guide.matches(text) == valid, (seed, text)
            num_valid += valid
            if not compiled or not compiled.allows(text):
                blocked += [(seed, text)] * valid
            else:
                assert valid or not compiled.is_exact, (seed, text)
    assert num_valid
    assert blocked == []


def test_number_ranges_are_exact(compiler):
    def make_number():
        return Decimal(rng.randint(-1200, 1200)).scaleb(-rng.randint(0, 3))

    for seed in list_seeds(150):
        rng = random.Random(seed)
        low, high = sorted([make_number(), make_number()])
        schema = {"type": rng.choice(["number", "integer"])}
        for names, bound in (
            (["minimum", "exclusiveMinimum"], low),
            (["maximum", "exclusiveMaximum"], high),
        ):
            if rng.random() < 0.8:
                schema[rng.choice(names)] = float(bound)
        compiled = None
        with contextlib.suppress(GuideError):
            compiled = compiler.compile(Guide.json_schema(schema))
        nearby = [n + Decimal(d) for n in (low, high) for d in ("0", "0.001", "-0.001", "1", "-1")]
        for number in [*nearby, *(make_number() for _ in range(10)), 0]:
            scientific = [f"{number:e}"] if number and Decimal(number).adjusted() else []
            for text in (f"{number:f}", str(int(number)), *scientific):
                expected = is_valid(schema, text) and (
                    schema["type"] == "number" or text.lstrip("-").isdigit()
                )
                assert bool(compiled and compiled.allows(text)) == expected, (schema, text)


def test_regexes_agree_with_python(compiler, engine):
    for seed in list_seeds(300, engine):
        rng = random.Random(seed)
        judge = re.compile(source := generators.make_regex(rng) or "a", re.ASCII)
        texts = ["".join(rng.choices("aab1 .é\n", k=rng.randint(0, 4))) for _ in range(20)]
        try:
            compiled = compiler.compile(Guide.regex(source), engine)
        except GuideError as error:
            assert "no text matches" in str(error), source
            assert not any(map(judge.fullmatch, texts)), source
            continue
        replies = [reply for reply in decode_both_ways(compiled, rng) if len(reply) < 16]
        for text in texts + replies:
            matches = bool(judge.fullmatch(text))
            assert compiled.guide.matches(text) == matches, (source, text)
            if matches or compiled.is_exact:
                assert compiled.allows(text) == matches, (source, text)


def test_choices_come_out_whole(compiler, engine):
    for seed in list_seeds(100, engine):
        rng = random.Random(seed)
        alphabet = 'ab "\\|/#\n\t\x01\x7fé雨雪😀'
        options = ["".join(rng.choices(alphabet, k=rng.randint(0, 5))) for _ in range(4)]
        compiled = compiler.compile(Guide.choice(options), engine)
        assert all(map(compiled.allows, options)), options
        assert set(decode_both_ways(compiled, rng)) <= set(options), options


def test_the_ebnf_check_and_the_engines_agree(compiler, engine):
    texts = ["".join(each) for size in range(5) for each in itertools.product("ab", repeat=size)]
    for seed in list_seeds(120, engine):
        source = generators.make_ebnf(random.Random(seed))
        try:
            compiled = compiler.compile(Guide.ebnf(source), engine)
        except GuideError as error:
            assert "can never end" in str(error), source
            continue
        for text in texts:
            assert compiled.allows(text) == compiled.guide.matches(text), (source, text)


@pytest.mark.parametrize(
    ("kind", "make", "alphabet"),
    [
        ("regex", generators.make_regex, [*"()[]{}^$|*+?\\-,.:<>=!019abdkpPuxi", "(?", "\\p{L}"]),
        ("ebnf_grammar", generators.make_ebnf, [*'()[]{}^|*+?\\-,."#=\n 019axu', "::="]),
        (
            "json_schema",
            lambda rng: json.dumps(generators.make_schema(rng)),
            [*"019-.e#/~", "e999", "$ref", "items", '"', "[]", "{}", "null"],
        ),
    ],
    ids=["regex", "ebnf", "schema"],
)
def test_damaged_guides_are_compiled_or_refused(compiler, kind, make, alphabet):
    num_compiled = 0
    for seed in list_seeds(1000):
        rng = random.Random(seed)
        guide = Guide.from_wire(kind, generators.mutate(rng, make(rng), alphabet) or "a")
        try:
            compiled = compiler.compile(guide, "llguidance")
        except GuideError as error:
            assert "cannot" not in str(error), guide
            continue
        num_compiled += 1
        reply = decode(compiled, rng, max_steps=12)
        if reply is not None and compiled.is_exact and not guide.matches(reply):
            assert kind == "json_schema", (guide, reply)
            assert repeats_a_key(reply), (guide, reply)
    assert num_compiled > 20


def is_refused_as(reason, make, source):
    try:
        make(source)
    except GuideError as error:
        assert re.search(reason, str(error)), source
        return True
    return False


def test_the_lark_screen_finds_the_same_dead_ends_as_the_ebnf_reader():
    outcomes = set()
    for seed in list_seeds(500):
        ebnf = generators.make_ebnf(random.Random(seed))
        # EBNF may have a dead end beside a way out, so ask for all of its rules at once.
        all_rules = f"root ::= start x y\n{ebnf.replace('root', 'start')}"
        expected = is_refused_as("can never end", Guide.ebnf, all_rules)
        assert is_refused_as("dead end", Guide.lark, generators.to_lark(ebnf)) == expected, ebnf
        outcomes.add(expected)
    assert outcomes == {True, False}


LARK_SAMPLE = """%llguidance {}
// A comment with <a> and "
?start: item ("," item)* [END] -> items
      | "<b>" pair~1..2
item: NUMBER | "a".."c" | "no"i | %json {"enum": ["<c>", ")"]}
pair[capture]: "(" (pair | WORD){,2} ")"  # item: item
WORD.2: /[a-z\\/<>]+/i & ~/a.*/s
END: "\\"" | "\\\\"
%import common.NUMBER
%ignore " "
"""


def test_the_lark_screen_refuses_damaged_grammars_only_for_its_own_reasons():
    alphabet = [*'()[]{}|*+?~\\/<>"#:%.,-\n 019aAx', "::_", "%json", "->", "start"]
    Guide.lark(LARK_SAMPLE)
    num_well_formed, tokenizer = 0, LLTokenizer("byte")
    for seed in list_seeds(1000):
        rng = random.Random(seed)
        whole = LARK_SAMPLE if seed % 2 else generators.to_lark(generators.make_ebnf(rng))
        source = generators.mutate(rng, whole, alphabet)
        is_refused = is_refused_as("bad Lark at line|dead end|is JSON", Guide.lark, source)
        if not LLMatcher(tokenizer, source, log_level=0).is_error():
            num_well_formed += 1
            assert not is_refused or is_refused_as("dead end|special token", Guide.lark, source)
    assert num_well_formed > 50
