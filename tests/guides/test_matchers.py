import random

import pytest

from jackstay.errors import GuideError
from jackstay.guides import Compiler, Guide
from tests.guides.decoding import decode, list_allowed


@pytest.fixture(scope="module")
def sentencepiece_compiler(sentencepiece_tokenizer):
    with Compiler(sentencepiece_tokenizer) as compiler:
        yield compiler


@pytest.fixture(scope="module")
def real_compiler(checkpoint_dir):
    with Compiler.for_model(checkpoint_dir) as compiler:
        yield compiler


def test_end_tokens_come_together_and_padding_never(compiler, engine, padded_tokenizer):
    vocabulary, ends = compiler.vocabulary, set(padded_tokenizer.end_token_ids)
    blank = {id_ for id_, piece in enumerate(vocabulary.token_bytes) if not piece}
    assert len(blank) > len(ends) > 1
    matcher = compiler.compile(Guide.regex("(?s).+"), engine).new_matcher()
    assert not blank.intersection(list_allowed(matcher, vocabulary))
    matcher.consume(vocabulary.tokenize("a"))
    assert blank.intersection(list_allowed(matcher, vocabulary)) == ends
    assert [matcher.count_allowed([id_]) for id_ in blank] == [0] * len(blank)
    assert matcher.can_end()
    assert not matcher.is_finished()


@pytest.mark.parametrize("jump_forward", [True, False])
@pytest.mark.parametrize("text", [" very hot ", "hot", "天気は雨です", "a</s><unk>b", "\n x"])
def test_sentencepiece_replies_are_exact(sentencepiece_compiler, engine, text, jump_forward):
    compiled = sentencepiece_compiler.compile(Guide.choice([text]), engine)
    assert decode(compiled, random.Random(0), jump_forward) == text
    assert not compiled.allows(f" {text}")


def test_forced_tokens_are_the_models_own_and_stop_before_a_doubtful_split(real_compiler, engine):
    schema = {"properties": {"given_name": {"type": "string"}}, "required": ["given_name"]}
    matcher = real_compiler.compile(Guide.json_schema(schema), engine).new_matcher()
    # The space and the quote are forced too, but may share a token with what follows.
    assert matcher.compute_forced_tokens() == real_compiler.vocabulary.tokenize('{"given_name":')


def test_an_ambiguous_recursive_grammar_gets_masks_on_a_real_vocabulary(real_compiler):
    guide = Guide.ebnf('root ::= .* "answer" .* | "(" root ")"')
    matcher, vocabulary = real_compiler.compile(guide).new_matcher(), real_compiler.vocabulary
    for token_id in vocabulary.tokenize("The answer is (so they say) 42"):
        assert token_id in list_allowed(matcher, vocabulary)
        matcher.consume([token_id])
    assert matcher.can_end()


def test_a_fork_goes_its_own_way(compiler, engine):
    tokenize = compiler.vocabulary.tokenize
    matcher = compiler.compile(Guide.regex("a(1x|2y)"), engine).new_matcher()
    matcher.consume(tokenize("a"))
    fork = matcher.fork()
    fork.consume(tokenize("1x"))
    assert fork.is_finished()
    assert matcher.count_allowed(tokenize("2x")) == 1
    assert matcher.count_allowed(tokenize("2y")) == 2
    with pytest.raises(GuideError):
        matcher.consume(tokenize("x"))


def test_a_greedy_lexer_does_not_change_an_ebnf_grammar(compiler, engine):
    for source in ('root ::= [a-z]+ "s" "!"', 'root ::= "abs" "x" | "a" "bs" root | "!"'):
        assert compiler.compile(Guide.ebnf(source), engine).allows("abs!")


@pytest.mark.parametrize("guide", [Guide.choice(["a\0b"]), Guide.regex(r"a\x00b")])
def test_nul_is_produced_or_refused(compiler, guide):
    assert compiler.compile(guide, "llguidance").allows("a\0b")
    with pytest.raises(GuideError, match="NUL"):
        compiler.compile(guide, "xgrammar")
