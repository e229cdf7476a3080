"""What a request's inputs become, and which are refused."""

import threading

import pytest

from jackstay.config import Limits
from jackstay.errors import RequestError
from jackstay.frontends.triton.inputs import read_requests
from jackstay.types import SamplingParams
from tests.server.scripted import guided, spell, user
from tests.tiny_models import QWEN_TEMPLATE

DIGITS = guided("regex", r"\d+")


def calling(arguments):
    call = {"type": "function", "function": {"name": "ring", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize(
    ("inputs", "named"),
    [
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -1}, "top_k"),
        ({"min_p": 2}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 512}, "max_tokens"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"min_tokens": 2, **DIGITS}, "min_tokens"),
        ({"min_tokens": 1, **guided("regex", "a*")}, "min_tokens"),
        ({"num_return_sequences": 0}, "num_return_sequences"),
        ({"beam_width": 2, **DIGITS}, "beam_width"),
        ({"beam_width": 2, "top_k": 4}, "top_k"),
        ({"beam_width": 2, "num_return_sequences": 3}, "num_return_sequences"),
        ({"score_options": ["a", ""]}, "score_options"),
        ({"score_options": ["a"], "temperature": 1}, "temperature"),
        ({"logit_bias": '{"512": 1}'}, "logit_bias"),
        ({"logit_bias": "{"}, "logit_bias"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "logit_bias.*4096"),
        ({"score_options": ["a" * 300] * 1000}, "score_options.* in all"),
        ({"score_options": ["a"], "exclude_input_in_output": False}, "echo"),
        ({"beam_width": 2, "max_tokens": 0, "return_prompt_log_probs": True}, "beam_width"),
        ({"embedding_bias_words": ["a"]}, "embedding_bias_weights"),
        ({"text_input": None, "input_ids": [1, 512]}, "512"),
        ({"text_input": None, "input_ids": [-1]}, "input_ids"),
        ({"length_penalty": 99}, "length_penalty"),
        ({"top_logprobs": 2}, "return_log_probs"),
        ({"return_context_logits": True}, "return_context_logits"),
        ({"end_id": 512}, "end_id"),
        ({"end_id": 7, **DIGITS}, "end_id"),
        ({"end_id": -1, **DIGITS}, "end_id"),
        ({"stop_words": ["x" * 257]}, "stop_words"),
        ({"bad_words": ["x"] * 257}, "bad_words"),
        ({"text_input": ""}, "text_input"),
        ({"text_input": b"caf\xe9"}, "text_input"),
        ({"text_input": "7, " * 300}, "text_input.* tokens"),
        ({"text_input": "x" * 5_000_000}, "text_input.* characters"),
        ({"text_input": "Hi", "messages": user("Hi")}, "either"),
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": "[" * 5000}, "messages"),
        ({"messages": '[{"role": "user", "content": "\\ud800"}]'}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages.0.role"),
        ({"messages": user([{"type": "image_url"}])}, "messages.0.content"),
        ({"messages": user("Hi"), "tools": [{"name": "f"}]}, "tools.0.function"),
        ({"messages": user("Hi"), "exclude_input_in_output": False}, "exclude_input_in_output"),
        ({"tools": "[]"}, "tools"),
        ({"reply_prefix": "Sure"}, "reply_prefix"),
        ({"guided_decoding_guide": r"\d+"}, "guided_decoding_guide_type"),
        (guided("structural_tag", "{}"), "structural_tag"),
        ({"describe_guide": True}, "describe_guide"),
        ({"grammar_engine": "xgrammar"}, "grammar_engine"),
        ({"grammar_engine": "outlines", **DIGITS}, "outlines"),
        ({"thinking_budget": 8, "max_tokens": 8}, "thinking_budget"),
    ],
)
def test_a_bad_input_is_refused_by_name_before_it_reaches_the_runtime(scripted, inputs, named):
    server = scripted("1")
    with pytest.raises(RequestError, match=named):
        server.ask(**inputs)
    assert (server.jobs, server.metrics.queue_depth) == ([], 0)


@pytest.mark.parametrize(
    ("name", "hint"),
    [("temprature", "`temperature`"), ("random_seed", "`seed`"), ("top_k", "as an input tensor")],
)
def test_an_unknown_key_gets_a_hint(name, hint):
    with pytest.raises(RequestError, match=f"`{name}`.*{hint}"):
        read_requests({"text_input": [["Hi"]]}, [name])


def test_a_token_that_only_the_tokenizer_has_never_reaches_the_runtime(scripted, with_template):
    tokenizer = with_template(QWEN_TEMPLATE, *(f"<extra_{number}>" for number in range(200)))
    server = scripted("1", tokenizer=tokenizer)
    token = "<extra_199>"
    for inputs in (
        {"text_input": token},
        {"messages": user(token)},
        {"bad_words": [token]},
        {"thinking_end": token},
    ):
        with pytest.raises(RequestError, match=token):
            server.ask(**inputs)
    assert server.jobs == []
    assert server.ask(text_input="<extra_0>").text == "1"


def test_nvidias_inputs_pass_at_the_values_that_do_nothing(scripted):
    server = scripted("Hi")
    server.ask(
        beam_width=1,
        length_penalty=1.0,
        top_k=0,
        top_p=0.0,
        pad_id=2,
        stop_words=[""],
        bad_words=[""],
        return_log_probs=False,
        return_context_logits=False,
        return_generation_logits=False,
        return_perf_metrics=False,
        **guided("", ""),
    )
    (job,) = server.jobs
    assert (job.sampling, job.guide, job.stream) == (SamplingParams(), None, False)


def test_sampling_inputs_reach_the_runtime(scripted):
    settings = {"temperature": 0.5, "top_k": 4, "top_p": 0.75, "min_p": 0.125, "seed": 2**64 - 1}
    settings |= {"repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 2}
    server = scripted("Hi")
    server.ask(min_tokens=1, **settings)
    assert server.jobs[0].sampling == SamplingParams(min_tokens=1, **settings)


def test_sampling_draws_a_fresh_seed(scripted):
    server = scripted("Hi")
    for _ in range(3):
        server.ask(temperature=1)
    assert len({job.sampling["seed"] for job in server.jobs}) == 3


def test_each_sequence_has_a_seed_of_its_own_that_the_requests_seed_decides(scripted):
    server = scripted("Hi")
    for seed in (7, 7, 8):
        server.ask(temperature=1, seed=seed, num_return_sequences=3)
    seeds = [job.sampling["seed"] for job in server.jobs]
    assert seeds[0] == 7
    assert seeds[:3] == seeds[3:6]
    assert len(set(seeds)) == 6


def test_a_bad_word_is_banned_with_and_without_its_space(scripted, any_tokenizer):
    server = scripted("Hi", tokenizer=any_tokenizer)
    server.ask(bad_words=["fox", " dog"])
    banned = {spell(any_tokenizer, ids) for ids in server.jobs[0].bad_words}
    assert banned == {"fox", " fox", " dog"}


def test_end_id_chooses_what_ends_a_free_reply(scripted, qwen_tokenizer):
    own = qwen_tokenizer.end_token_ids
    server = scripted("1")
    for inputs in ({}, {"end_id": own[1], **DIGITS}, {"end_id": 7}, {"end_id": -1}):
        server.ask(**inputs)
    assert [job.end_token_ids for job in server.jobs] == [own, own, (7,), ()]


def test_without_max_tokens_a_reply_may_use_the_context_up_to_the_servers_limit(scripted):
    server = scripted("Hi", limits=Limits(default_max_tokens=300))
    server.ask()
    server.ask(text_input="7" * 350)
    server.ask(max_tokens=450)
    assert [job.max_tokens for job in server.jobs] == [300, 512 - 350, 450]


def test_openais_spellings_of_a_message_reach_the_template(scripted, qwen_tokenizer):
    parts = [{"type": "text", "text": "Ring"}, {"type": "text", "text": "twice"}]
    server = scripted("Hi")
    server.ask(
        messages=[
            {"role": "developer", "content": "Be brief"},
            *user(parts),
            *calling('{"times": 2}'),
        ]
    )
    prompt = spell(qwen_tokenizer, server.jobs[0].prompt)
    assert "system\nBe brief\nuser\nRing\ntwice\n" in prompt
    assert '{"times": 2}' in prompt


def test_the_guide_is_described_only_when_asked_for(scripted, qwen_tokenizer):
    server = scripted("teal")
    colours = guided("choice", ["teal", "gold"])
    server.ask(text_input="Colour:", **colours)
    server.ask(text_input="Colour:", describe_guide=True, **colours)
    server.ask(messages=user("Colour?"), describe_guide=True, **colours)
    plain, raw, chat = (spell(qwen_tokenizer, job.prompt) for job in server.jobs)
    description = server.jobs[0].guide.guide.describe()
    assert plain == "Colour:"
    assert raw == f"{description}\n\nColour:"
    assert chat == f"user\nColour?\n\n{description}\nassistant\n"


def test_a_batch_of_no_rows_is_refused():
    with pytest.raises(RequestError, match="one row"):
        read_requests({"text_input": []}, ())


def test_a_truncated_prompt_is_echoed_as_it_was_kept(scripted):
    inputs = {"truncate_prompt_tokens": 2, "exclude_input_in_output": False}
    assert scripted("5").ask(text_input="1" * 10**6 + "34", **inputs).text == "345"


def test_an_empty_prompt_with_a_start_token_is_echoed(scripted, llama_tokenizer):
    server = scripted("5", tokenizer=llama_tokenizer)
    assert server.ask(text_input="", exclude_input_in_output=False).text == "5"


@pytest.mark.parametrize("inputs", [{"batch_id": "x"}, {"score_options": ["a"] * 200}])
def test_many_short_texts_are_tokenized_off_the_loop(scripted, qwen_tokenizer, monkeypatch, inputs):
    server, encode, threads = scripted([]), qwen_tokenizer.encode, []

    def encode_and_note(*arguments, **options):
        threads.append(threading.current_thread())
        return encode(*arguments, **options)

    monkeypatch.setattr(qwen_tokenizer, "encode", encode_and_note)
    server.ask(**inputs)
    assert threads[0] is not threading.main_thread()
