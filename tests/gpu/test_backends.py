"""Requests through real Triton to each GPU backend, with the stand-ins behind it."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import openai
import pydantic
import pytest

from tests.gpu.pupil import QUESTION

ENDLESS = {"text_input": QUESTION, "end_id": -1, "max_tokens": 400}


@pytest.fixture
def ask(gpu_server):
    """The fields of the reply, or its `error`, and the HTTP `status`."""
    with httpx.Client(base_url=f"{gpu_server.http_url}/v2/models/ensemble", timeout=120) as http:

        def ask(prompt=QUESTION, kind=None, guide=None, **inputs):
            body = {"text_input": prompt, "max_tokens": 40} | inputs
            body |= {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
            body = {name: value for name, value in body.items() if value is not None}
            response = http.post("/generate", json=body)
            return response.json() | {"status": response.status_code}

        ask.http = http
        yield ask


def text_and_reason(reply):
    assert "error" not in reply, reply["error"]
    return reply["text_output"], reply["finish_reason"]


def last_request(server):
    """Health probes, whose prompt is one token, come in between."""
    return [event for event in server.standins.events("request") if len(event["prompt"]) > 1][-1]


@pytest.mark.parametrize("prompt", ["Own end:", "Other end:"])
def test_the_finish_reason_is_true_for_every_end_token(ask, tokenizer, prompt):
    length = len(tokenizer.encode(" one two"))
    for max_tokens, reason in (length, "length"), (length + 1, "stop"), (length + 2, "stop"):
        reply = ask(prompt, max_tokens=max_tokens)
        assert text_and_reason(reply) == (" one two", reason)
        assert reply["num_output_tokens"] == length


def test_a_guide_ends_at_any_end_token_and_spares_the_batch(ask, tokenizer):
    """The model wants its second end token here, and the request names its first."""
    reply = ask("Digits:", "regex", r"\d{2}", end_id=tokenizer.end_token_ids[0])
    assert text_and_reason(reply) == ("42", "stop")


def test_a_guided_reply_that_is_cut_is_no_success(ask, tokenizer):
    reply = ask(QUESTION, "regex", r"\d+", max_tokens=len(tokenizer.encode("2025")) - 1 or 1)
    assert reply["status"] == 400
    assert "max_tokens" in reply["error"]


def test_a_special_token_cannot_pass_for_text(ask):
    """xgrammar would count `<|im_start|>` as twelve characters, of which the reply shows none."""
    text, _ = text_and_reason(ask("Special:", "regex", '"a[ -~]{12}b"'))
    assert len(text) == 16


@pytest.mark.parametrize("prompt", ["Own end:", "Other end:"])
def test_min_tokens_holds_back_every_end_token(ask, prompt):
    reply = ask(prompt, min_tokens=20)
    assert reply["text_output"].startswith(" one two")
    assert reply["num_output_tokens"] >= 20


def test_a_request_without_an_end_token_runs_to_its_limit(ask):
    assert ask(**ENDLESS | {"max_tokens": 30})["num_output_tokens"] == 30


def test_a_temperature_alone_samples_and_a_seed_repeats(ask):
    first, again, other = (
        ask(temperature=5, seed=seed)["text_output"] for seed in (1, 1, 2**64 - 1)
    )
    assert first == again != other


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_a_narrow_filter_leaves_the_likeliest_token(ask, gpu_server, narrow):
    reply = ask(temperature=5, **narrow)
    if gpu_server.backend == "cpp" and "min_p" in narrow:
        assert reply["error"].startswith("[invalid_request] The cpp backend has no `min_p`")
    else:
        assert reply["text_output"] == " 2025, of course"


@pytest.mark.parametrize(
    "inputs", [{"bad_words": ["one two"]}, {"stop_words": ["two"]}, {"repetition_penalty": 100}]
)
def test_words_and_penalties_change_the_reply(ask, inputs):
    text, _ = text_and_reason(ask("Own end:", **inputs))
    assert " one two" not in text


@pytest.mark.parametrize("inputs", [{"bad_words": ["2025"]}, {"min_tokens": 9}])
def test_what_could_empty_a_mask_is_refused_by_name(ask, inputs):
    reply = ask(QUESTION, "choice", '["2025"]', **inputs)
    assert reply["status"] == 400
    assert next(iter(inputs)) in reply["error"]


@pytest.mark.parametrize(
    ("kind", "guide"),
    [
        ("json", None),
        ("json_schema", '{"type": "boolean"}'),
        ("choice", '["2025", "2026"]'),
        ("regex", "20[0-9]{2}"),
    ],
)
def test_every_guide_travels_as_a_grammar(ask, gpu_server, kind, guide):
    text_and_reason(ask(QUESTION, kind, guide))
    assert last_request(gpu_server)["guide_type"] == "EBNF_GRAMMAR"


def test_no_client_finds_another_s_prompt_in_the_cache(ask, gpu_server):
    """cpp has no cache salt, so there nothing is reused."""

    def count_cached(ending, salt):
        text_and_reason(ask("\n" * 70 + ending, max_tokens=1, cache_salt=salt))
        request_id = last_request(gpu_server)["id"]
        (end,) = [end for end in gpu_server.standins.events("finish") if end["id"] == request_id]
        return end["cached"]

    counts = [count_cached("1234", "a"), count_cached("1234", "b"), count_cached("1299", "a")]
    assert counts == [0, 0, 0 if gpu_server.backend == "cpp" else 64]


def test_a_bias_forces_a_token_and_bans_one(ask, tokenizer):
    first, forced = tokenizer.encode(" one two")[0], tokenizer.encode("x")[0]
    assert ask("Own end:", max_tokens=3, logit_bias=f'{{"{forced}": 100}}')["text_output"] == "xxx"
    banned = ask("Own end:", logit_bias=f'{{"{first}": -100}}')
    assert not text_and_reason(banned)[0].startswith(" one")


def test_a_bias_that_would_overflow_spares_the_batch(ask):
    bias = {"embedding_bias_words": ["x", "x"], "embedding_bias_weights": [3e38, 3e38]}
    assert text_and_reason(ask(max_tokens=2, **bias))[0] == "xx"


def test_thinking_comes_apart_from_the_guided_answer(ask):
    reply = ask("Own end:", "choice", '["yes", "no"]', thinking_budget=8)
    assert reply["reasoning_output"].strip() == "one two"
    assert reply["text_output"] in ("yes", "no")


def test_a_described_guide_reaches_the_model(ask, gpu_server, tokenizer):
    text, _ = text_and_reason(ask(QUESTION, "regex", "[xy]{3}", describe_guide=True))
    assert re.fullmatch("[xy]{3}", text)
    assert "[xy]{3}" in tokenizer.hf.decode(last_request(gpu_server)["prompt"])


def test_a_reply_that_fails_the_final_check_is_tried_again(ask):
    items = {"type": "integer", "minimum": 0, "maximum": 999}
    schema = {"type": "array", "items": items, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    assert ask("Pair:")["text_output"] == "[7, 7]"
    reply = ask("Pair:", "json_schema", json.dumps(schema), temperature=3, top_k=1, seed=0)
    assert len(set(json.loads(text_and_reason(reply)[0]))) == 2
    assert reply["num_attempts"] > 1


def test_a_client_that_leaves_is_cancelled_inside_tensorrt_llm(ask, gpu_server):
    standins = gpu_server.standins
    standins.set_fault("slow")
    try:
        with ask.http.stream("POST", "/generate_stream", json=ENDLESS | {"stream": True}) as events:
            next(events.iter_lines())
        request_id = last_request(gpu_server)["id"]
        while not (ends := [end for end in standins.events("finish") if end["id"] == request_id]):
            time.sleep(0.05)
    finally:
        standins.set_fault(None)
    assert ends[0]["reason"] == "CANCELLED"


def test_many_streams_at_once_keep_their_own_guides(ask):
    def stream(index):
        body = {"text_input": QUESTION, "stream": True, "max_tokens": 20}
        body |= {
            "guided_decoding_guide_type": "regex",
            "guided_decoding_guide": f"{index}[a-z]{{3}}",
        }
        lines = ask.http.post("/generate_stream", json=body).text.split("\n")
        return "".join(json.loads(line[5:])["text_output"] for line in lines if line)

    with ThreadPoolExecutor(80) as pool:
        for index, text in enumerate(pool.map(stream, range(80))):
            assert re.fullmatch(f"{index}[a-z]{{3}}", text)


class Order(pydantic.BaseModel):
    drink: Literal["tea", "coffee"]
    hot: bool


def test_the_openai_api_parses_and_calls_tools(gpu_server):
    chat = {"messages": [{"role": "user", "content": "A drink, please."}]}
    with openai.OpenAI(base_url=gpu_server.openai_url, api_key="none") as client:
        chat["model"] = client.models.list().data[0].id
        parsed = client.chat.completions.parse(**chat, response_format=Order)
        tools = [openai.pydantic_function_tool(Order)]
        called = client.chat.completions.create(**chat, tools=tools, tool_choice="required")
    assert isinstance(parsed.choices[0].message.parsed, Order)
    call = called.choices[0].message.tool_calls[0].function
    assert call.name == "Order"
    Order.model_validate_json(call.arguments)
