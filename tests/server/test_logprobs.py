"""Log-probabilities go with exactly the text that is returned."""

import pytest

from jackstay.errors import RequestError
from jackstay.types import from_columns, join_outputs, to_columns
from tests.server.scripted import LOGPROB, guided

UNIQUE = guided("json_schema", {"type": "array", "uniqueItems": True})


@pytest.mark.parametrize(
    ("scripts", "inputs", "text"),
    [
        (["1é🙂2"], {}, "1é🙂2"),
        (["1278793"], {"stop_words": ["79"]}, "1278"),
        (["127"], {"stop_words": ["79"]}, "127"),
        (["[1, 1]", "[1, 2]"], UNIQUE, "[1, 2]"),
        (["Hm</think>", "12"], {"thinking_budget": 20}, "12"),
    ],
    ids=["split characters", "stop word", "half a stop word", "retry", "thinking"],
)
def test_the_tokens_spell_the_reply(scripted, stream, scripts, inputs, text):
    reply = scripted(*scripts).ask(stream=stream, return_log_probs=True, **inputs)
    whole = join_outputs(from_columns(to_columns(reply.pieces)))
    assert bytes(byte for token in whole.logprobs for byte in token["bytes"]).decode() == text
    assert (whole.text_output, whole.cum_log_probs) == (text, LOGPROB * len(whole.logprobs))


def test_nvidias_tensor_is_padded_to_the_longest_sequence(scripted):
    reply = scripted("12", "1").ask(num_return_sequences=2, return_log_probs=True)
    columns = to_columns(reply.pieces, ["output_log_probs"])
    assert columns["output_log_probs"] == [[LOGPROB, LOGPROB], [LOGPROB, 0]]


def test_a_request_that_does_not_ask_pays_nothing(scripted):
    server = scripted("12")
    columns = to_columns(server.ask().pieces)
    assert server.jobs[0].num_top_logprobs is None
    assert [name for name in columns if "prob" in name] == []


def test_a_biased_word_gives_its_weight_to_each_of_its_tokens(scripted, qwen_tokenizer):
    one, two = qwen_tokenizer.encode("12")
    server = scripted("1")
    words = {"embedding_bias_words": ["12", "2"], "embedding_bias_weights": [1, -3]}
    server.ask(logit_bias=f'{{"{one}": 4}}', **words)
    assert server.jobs[0].sampling == {"logit_bias": {one: 5, two: -2}}


def test_all_the_sequences_share_one_limit(scripted):
    server = scripted("1" * 400, tokens_per_update=400)
    inputs = {"return_log_probs": True, "top_logprobs": 20}
    with pytest.raises(RequestError, match="262144 log-probabilities"):
        server.ask(num_return_sequences=32, **inputs)
    assert len(server.ask(num_return_sequences=31, **inputs).last.logprobs) == 400


def test_too_many_of_a_prompt_are_refused_before_any_work(scripted):
    server = scripted("1")
    inputs = {"return_log_probs": True, "top_logprobs": 20, "return_prompt_log_probs": True}
    with pytest.raises(RequestError, match="262144 log-probabilities"):
        server.ask(text_input="1" * 100, num_return_sequences=128, **inputs)
    assert server.jobs == []
