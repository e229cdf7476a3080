"""A quote is a span of its source, for the masks of both engines and for the final check."""

import itertools
import json
import random
import re
from dataclasses import replace

import pytest
from pydantic import BaseModel

from jackstay import Quote
from jackstay.errors import CheckFailedError, GuideError
from jackstay.guides import Compiler, Guide
from tests.guides.decoding import decode

QUOTE = {"type": "string", "format": "quote"}


def spell(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (
            "The cat's concatenated, twice.",
            ["cat", "cat's", "The cat's concatenated, twice.", ", twice"],
            ["", " ", " cat", "The ", "the cat", "conca", "ted", "The twice"],
        ),
        ('Say "a\\n"\r\n\tnow\0!', ['"a\\n"\r\n\tnow\0', "\\"], ["a\n", '" now', '"\r', "\tnow"]),
        ("我住在東京Tower里。", ["東京", "京Tower"], ["東Tower", "Tow"]),
        ("กินข้าว cafe\u0301 👩‍🚀", ["ข้าว", "cafe\u0301", "👩‍🚀"], ["ข", "cafe", "👩"]),
    ],
    ids=["words", "escapes", "no spaces", "graphemes"],
)
def test_quotes_are_cut_at_word_boundaries(compiler, engine, source, good, bad):
    compiled = compiler.compile(Guide.json_schema(QUOTE).quoting(source), engine)
    assert compiled.is_exact
    for quote in good + bad:
        assert compiled.allows(spell(quote)) == (quote in good), quote
        assert compiled.guide.matches(spell(quote)) == (quote in good), quote


def test_the_masks_and_the_check_agree_on_random_sources(compiler, engine):
    for seed in range(60 if engine == "llguidance" else 15):
        rng = random.Random(seed)
        source = "a" + "".join(rng.choices('aabn  \n\\"/.é雨\x01\x7f\u2028\u0301', k=12))
        compiled = compiler.compile(Guide.json_schema(QUOTE).quoting(source), engine)
        for start, end in itertools.combinations(range(len(source) + 1), 2):
            text = spell(source[start:end])
            assert compiled.allows(text) == compiled.guide.matches(text), (source, text)
        reply = decode(compiled, rng)
        [span] = compiled.guide.find_quotes(reply)
        assert source[span["start"] : span["end"]] == json.loads(reply)


class Finding(BaseModel):
    summary: str
    who: Quote | None
    evidence: dict[str, list[Quote]]


def test_only_quotes_get_offsets_and_those_are_at_word_boundaries():
    guide = Guide.json_schema(Finding).quoting("😀 Idaho, said Ida. Ida left.")
    reply = spell({"summary": "Ida", "who": None, "evidence": {"a/b": ["Ida", "Ida left"]}})
    guide.check(reply)
    assert guide.find_quotes(reply) == [
        {"pointer": "/evidence/a~1b/0", "start": 14, "end": 17},
        {"pointer": "/evidence/a~1b/1", "start": 19, "end": 27},
    ]
    with pytest.raises(CheckFailedError, match='/1: "Ida came" is not a "quote"'):
        guide.check(reply.replace("left", "came"))


@pytest.mark.parametrize(
    ("more", "bad"),
    [
        ({"maxLength": 7}, "one two 33"),
        ({"minLength": 4}, "one"),
        ({"pattern": "^one"}, "two"),
        ({"not": {"const": "two"}}, "two"),
        ({"enum": ["one two", "four"]}, "four"),
    ],
    ids=str,
)
def test_other_keywords_hold_beside_a_quote(compiler, engine, more, bad):
    compiled = compiler.compile(Guide.json_schema(QUOTE | more).quoting("one two 33"), engine)
    assert compiled.allows('"one two"')
    assert compiled.guide.matches('"one two"')
    assert not compiled.guide.matches(spell(bad))
    assert compiled.allows(spell(bad)) != compiled.is_exact


def test_an_empty_source_has_no_quote(compiler, engine):
    with pytest.raises(GuideError, match="no value fits"):
        compiler.compile(Guide.json_schema(QUOTE).quoting(" "), engine)
    compiled = compiler.compile(Guide.json_schema(Quote | None).quoting(""), engine)
    assert compiled.allows("null")
    assert compiled.find_mismatch('"a"') == 0


def test_a_source_is_never_cached(compiler):
    plain = Guide.json_schema(QUOTE)
    assert compiler.compile(plain).has_quotes
    assert not compiler.compile(Guide.json_schema({"const": "quote"})).has_quotes
    compiler.compile(plain.quoting("a secret"))
    assert compiler.compile(plain) is compiler.compile(plain)
    secret = plain.quoting("a secret")
    assert compiler.compile(secret) is not compiler.compile(secret)


def test_a_source_too_long_for_the_masks_is_narrowed_for_a_retry(padded_tokenizer, engine):
    words = [f"w{index}" for index in range(16_000)]
    guide = Guide.json_schema({"items": QUOTE}).quoting(" ".join(words))
    failed = spell(["W9049 w9050 wrong w9052", "w15999"])
    with Compiler(padded_tokenizer, [engine], as_text=True) as compiler:
        first = compiler.compile(guide)
        assert first.unmasked == (("quote", "#/items"),)
        assert first.allows(failed)
        assert not guide.matches(failed)
        retried = compiler.compile(replace(guide, failed_reply=failed))
        assert retried.is_exact
        assert retried.allows(spell([" ".join(words[9040:9110]), "w15999"]))
        assert not retried.allows(failed)


@pytest.mark.parametrize(("as_text", "num_words"), [(False, 12_000), (True, 480)])
def test_the_most_varied_source_that_llguidance_masks_is_within_its_limits(as_text, num_words):
    with Compiler.for_model("smollm2-135m", as_text=as_text) as compiler:
        tokens = compiler.vocabulary.token_bytes
        words = [token[1:].decode() for token in tokens if re.fullmatch(rb" [A-Za-z]+", token)]
        source = " ".join(random.Random(0).sample(words, num_words))
        compiled = compiler.compile(Guide.json_schema(QUOTE | {"maxLength": 99}).quoting(source))
        assert compiled.is_exact
        assert compiled.guide.matches(decode(compiled, random.Random(0)))


def test_a_source_past_the_limit_is_refused():
    with pytest.raises(GuideError, match="the limit is 1048576"):
        Guide.json_schema(QUOTE).quoting("a" * (2**20 + 1))
