import gc
import json

import llguidance
import pytest

from jackstay.errors import GuideError
from jackstay.guides import Compiler, Guide
from jackstay.guides.grammar.expr import Rule

LARK = Guide.lark('start: "n=" %json {"type": "integer", "maximum": 5}')


def test_a_guide_is_compiled_once(compiler):
    guide = Guide.regex("once[0-9]")
    assert compiler.compile(guide) is compiler.compile(Guide.regex("once[0-9]"))


def test_the_cache_drops_what_was_used_longest_ago(padded_tokenizer, monkeypatch):
    monkeypatch.setattr("jackstay.guides.compiler._MAX_CACHED_GUIDES", 3)
    with Compiler(padded_tokenizer) as compiler:
        first = {letter: compiler.compile(Guide.regex(letter)) for letter in "abcad"}
        kept = [each for each in "acdb" if compiler.compile(Guide.regex(each)) is first[each]]
        assert kept == [*"acd"]


def test_a_missing_engine_is_named(padded_tokenizer, monkeypatch):
    monkeypatch.setattr("jackstay.guides.compiler._is_installed", "llguidance".__eq__)
    with Compiler(padded_tokenizer) as compiler, pytest.raises(GuideError, match="not installed"):
        compiler.compile(Guide.json(), "xgrammar")


def test_a_recursive_guide_leaves_no_rules_behind():
    def count_rules():
        gc.collect()
        return sum(type(each) is Rule for each in gc.get_objects())

    before = count_rules()
    Guide.json_schema({"items": {"$ref": "#"}}).parsed.translate("llguidance")
    assert count_rules() <= before


def test_auto_chooses_the_engine(compiler):
    guide = Guide.ebnf('root ::= "(" root ")" | "x"')
    assert compiler.compile(guide).engine == "llguidance"
    assert compiler.compile(guide, "xgrammar").engine == "xgrammar"
    with pytest.raises(GuideError, match="'outlines' is unknown"):
        compiler.compile(Guide.json(), "outlines")


def test_lark(compiler):
    compiled = compiler.compile(LARK)
    assert compiled.allows("n=5")
    assert not compiled.allows("n=6")
    with pytest.raises(GuideError, match="needs llguidance"):
        compiler.compile(LARK, "xgrammar")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("start: missing", "missing"),
        ('start: "go " stuck\nstuck: stuck "!"', "stuck can never end"),
        ('start: "a" | "b" stuck\nstuck: ("!" | "?") stuck', "stuck can never end"),
        ('start: "a" | "b" LONG{1000}\nLONG: /a{1000}/', "more than 100000 characters"),
        ('start: "a" <[3]>', "special token"),
        ("start: x\nx[max_tokens=2]: /.*/", "max_tokens"),
        ('start: x\nx [stop="!"]: /.*/', "stop"),
    ],
)
def test_bad_lark_is_refused(compiler, source, message):
    with pytest.raises(GuideError, match=message):
        compiler.compile(Guide.lark(source))


def test_as_text_gives_grammars_that_the_engines_take_as_they_are(padded_tokenizer):
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string as accepts

    guide = Guide.json_schema({"type": "array", "items": {"enum": ["é", 1]}})
    with Compiler(padded_tokenizer, engines=["xgrammar"], as_text=True) as compiler:
        grammar = xgrammar.Grammar.from_ebnf(compiler.compile(guide).grammar)
        assert compiler.compile(guide).allows("[1]")
        with pytest.raises(GuideError, match="not available on this backend"):
            compiler.compile(guide, "llguidance")
    assert accepts(grammar, '["é", 1]')
    assert not accepts(grammar, '["é",  1]')
    with Compiler(padded_tokenizer, engines=["llguidance"], as_text=True) as compiler:
        assert llguidance.LLMatcher.validate_grammar(compiler.compile(guide).grammar) == ""


def test_large_guides_compile(compiler):
    options = [f"option {number} of many" for number in range(20_000)]
    assert compiler.compile(Guide.choice(options)).allows(options[-1])
    members = {f"key{n}": {"type": "integer", "description": "x" * 1100} for n in range(2000)}
    guide = Guide.from_wire("json_schema", json.dumps({"properties": members}))
    assert len(guide.source) > 2 * 2**20
    assert compiler.compile(guide).allows('{"key7": 1, "key1999": 2}')


def test_a_wide_tagged_union_is_exact(compiler):
    branches = [
        {"type": "object", "properties": {"tag": {"const": number}}, "required": ["tag"]}
        for number in range(3000)
    ]
    compiled = compiler.compile(Guide.json_schema({"oneOf": branches}))
    assert compiled.is_exact
    assert compiled.allows('{"tag": 2999}')


def test_a_long_chain_of_rules_does_not_overflow_the_stack(compiler):
    schema = {"properties": {f"k{number}": {"type": "null"} for number in range(5000)}}
    assert compiler.compile(Guide.json_schema(schema)).allows('{"k4999": null}')
