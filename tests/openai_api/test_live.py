"""The official `openai` package and `instructor`, unchanged, on real Triton with a real model."""

import json
import re
from pathlib import Path
from typing import Literal

import httpx
import instructor
import openai
import pydantic
import pytest

from jackstay import Client, Guide

# The SDK marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MODEL = "smollm2-135m"
CASES = list(
    map(json.loads, Path(__file__).with_name("request_cases.jsonl").read_text().splitlines())
)
ANN = [{"role": "user", "content": "Ann is 31 years old."}]
SEA = [{"role": "user", "content": "Write a long poem about the sea."}]
OSLO = [{"role": "user", "content": "What is the weather in Oslo?"}]


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    age: int = pydantic.Field(ge=0, le=120)


class Place(pydantic.BaseModel):
    city: Literal["Lima", "Oslo"]


class GetWeather(pydantic.BaseModel):
    """Get the weather in a city."""

    place: Place


WEATHER = openai.pydantic_function_tool(GetWeather, name="get_weather")
TIME = {"type": "function", "function": {"name": "get_time", "description": "Tell the time."}}


def chat(sdk, messages, max_tokens=60, **fields):
    return sdk.chat.completions.create(
        model=MODEL, messages=messages, max_tokens=max_tokens, **fields
    )


def test_parse_with_pydantic_whole_and_streamed(sdk):
    fields = {"model": MODEL, "messages": ANN, "response_format": Person}
    whole = sdk.chat.completions.parse(**fields)
    with sdk.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        assert reply.choices[0].message.parsed == Person(name="Ann", age=31)
        usage = reply.usage
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens > 40
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0


def test_a_cut_reply_is_reported_by_length(sdk):
    with pytest.raises(openai.LengthFinishReasonError):
        sdk.chat.completions.parse(model=MODEL, messages=ANN, response_format=Person, max_tokens=5)


def test_json_object_is_an_object(sdk):
    asks_for_array = [{"role": "user", "content": "Reply with the JSON array [1, 2, 3]."}]
    reply = chat(sdk, asks_for_array, 8, response_format={"type": "json_object"})
    assert reply.choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    ("spelling", "pattern"),
    [
        ({"structured_outputs": {"choice": ["calm", "rough"]}}, "calm|rough"),
        ({"guided_regex": r"\d{3}"}, r"\d{3}"),
        ({"ebnf": 'root ::= "a" [0-9]'}, r"a\d"),
        ({"guided_grammar": 'start: "b" /[0-9]/'}, r"b\d"),
    ],
)
def test_other_servers_guides(sdk, spelling, pattern):
    assert re.fullmatch(pattern, chat(sdk, SEA, extra_body=spelling).choices[0].message.content)


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_guide_is_a_400(sdk, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(sdk, SEA, stream=stream, extra_body={"guided_regex": "(a"})
    assert caught.value.code == "invalid_guide"


def test_n_seed_and_streaming_agree(sdk):
    fields = {"n": 3, "seed": 7, "temperature": 1.0, "max_tokens": 8}
    whole = chat(sdk, SEA, **fields)
    streamed = ["", "", ""]
    for chunk in chat(sdk, SEA, stream=True, **fields):
        for choice in chunk.choices:
            streamed[choice.index] += choice.delta.content or ""
    assert [choice.message.content for choice in whole.choices] == streamed
    assert len(set(streamed)) > 1
    assert whole.usage.prompt_tokens == chat(sdk, SEA, 1).usage.prompt_tokens
    assert 8 < whole.usage.completion_tokens <= 24


def test_completions_with_several_prompts_a_stop_and_an_echo(sdk):
    fields = {"model": MODEL, "prompt": ["1, 2, 3,", "a, b, c,"], "n": 2, "stop": ","}
    whole = sdk.completions.create(**fields)
    choices = [(choice.index, choice.text, choice.finish_reason) for choice in whole.choices]
    assert choices == [(0, " 4", "stop"), (1, " 4", "stop"), (2, " d", "stop"), (3, " d", "stop")]
    streamed = [""] * 4
    for chunk in sdk.completions.create(**fields, stream=True, echo=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == ["1, 2, 3, 4"] * 2 + ["a, b, c, d"] * 2


def test_thinking_comes_back_apart(sdk):
    extra = {"thinking_budget": 8, "guided_choice": ["yes", "no"]}
    message = chat(sdk, SEA, extra_body=extra).choices[0].message
    assert message.content in ("yes", "no")
    assert len(message.reasoning) > 8
    message = chat(sdk, SEA, 4, reasoning_effort="none").choices[0].message
    assert message.content
    assert not hasattr(message, "reasoning")


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "get_weather"}}]
)
def test_a_tool_round_trip(sdk, tool_choice):
    fields = {"model": MODEL, "messages": OSLO, "tools": [WEATHER], "tool_choice": tool_choice}
    (whole,) = sdk.chat.completions.parse(**fields).choices
    with sdk.chat.completions.stream(**fields) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert call.function.parsed_arguments == GetWeather(place=Place(city="Oslo"))
        assert choice.finish_reason == "tool_calls"

    for celsius in ("17", "42"):
        result = {"role": "tool", "tool_call_id": call.id, "content": f"{celsius} degrees"}
        messages = [*OSLO, streamed.message, result]
        assert celsius in chat(sdk, messages, 30, tools=[WEATHER]).choices[0].message.content


def test_auto_gives_words_or_calls_that_fit(sdk):
    guides = {
        "get_weather": Guide.json_schema(WEATHER["function"]["parameters"]),
        "get_time": Guide.choice(["{}"]),
    }
    messages = [{"role": "user", "content": "Call get_weather for Oslo."}]
    reply = chat(sdk, messages, 50, tools=[WEATHER, TIME], n=16, temperature=1.0, seed=1)
    calls = [call for choice in reply.choices for call in choice.message.tool_calls or []]
    assert all(guides[call.function.name].matches(call.function.arguments) for call in calls)
    assert calls
    assert any(choice.message.content for choice in reply.choices)


@pytest.mark.parametrize(
    "mode", [instructor.Mode.TOOLS, instructor.Mode.JSON_SCHEMA], ids=lambda mode: mode.name
)
def test_instructor(sdk, mode):
    client = instructor.from_openai(sdk, mode=mode)
    fields = {"model": MODEL, "messages": ANN, "response_model": Person, "max_retries": 0}
    person = client.chat.completions.create(**fields)
    assert (person.name, person.age) == ("Ann", 31)
    *_, partial = client.chat.completions.create_partial(**fields)
    assert (partial.name, partial.age) == ("Ann", 31)


def test_our_own_client_through_the_api(server):
    with Client(server.openai_url) as client:
        assert client.generate(ANN, Person) == Person(name="Ann", age=31)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_requests_that_once_failed(server, case):
    reply = httpx.post(
        server.openai_url.removesuffix("/v1") + case["path"], json=case["body"], timeout=120
    )
    assert reply.status_code == 200, reply.text
    if expected := {key: value for key, value in case["expect"].items() if key != "status"}:
        [choice] = reply.json()["choices"]
        message = choice["message"]
        calls = message.get("tool_calls", [])
        found = {
            "calls": len(calls),
            "arguments": calls and json.loads(calls[0]["function"]["arguments"]),
            "content": "not empty" if message["content"] else "",
            "json": "json" in expected and json.loads(message["content"]),
            "finish_reason": choice["finish_reason"],
        }
        assert {key: found[key] for key in expected} == expected


def test_responses_parse_whole_and_streamed(sdk):
    fields = {"model": MODEL, "input": ANN, "text_format": Person}
    with sdk.responses.stream(**fields) as stream:
        streamed = stream.get_final_response()
    for response in (sdk.responses.parse(**fields), streamed):
        assert response.output_parsed == Person(name="Ann", age=31)


def test_logprobs_on_chat_whole_and_streamed(sdk):
    fields = {"logprobs": True, "top_logprobs": 2, "max_tokens": 6}
    (choice,) = chat(sdk, SEA, **fields).choices
    chunks = [chunk.choices[0].logprobs for chunk in chat(sdk, SEA, stream=True, **fields)]
    streamed = [token for logprobs in chunks if logprobs for token in logprobs.content]
    for tokens in (choice.logprobs.content, streamed):
        assert "".join(token.token for token in tokens) == choice.message.content
        for token in tokens:
            best, second = token.top_logprobs
            assert (best.token, best.logprob) == (token.token, token.logprob)
            assert second.logprob <= best.logprob < 0


def test_an_echo_scores_the_prompt_as_generating_it_did(sdk):
    def complete(prompt, **fields):
        return sdk.completions.create(model=MODEL, prompt=prompt, logprobs=1, **fields)

    (written,) = complete("1, 2, 3,", max_tokens=3).choices
    text = "1, 2, 3," + written.text
    ids = httpx.post(f"{sdk.base_url}tokenize", json={"prompt": text}).json()["tokens"]
    for choice in complete([text, ids], echo=True, max_tokens=0, n=2).choices:
        scored = choice.logprobs
        assert choice.text == "".join(scored.tokens) == text
        assert scored.token_logprobs[0] is scored.top_logprobs[0] is None
        assert scored.token_logprobs[-3:] == pytest.approx(
            written.logprobs.token_logprobs, abs=1e-3
        )
        assert all(map(text.startswith, scored.tokens, scored.text_offset))
    chunks = complete(text, echo=True, max_tokens=2, stream=True)
    assert (
        len([token for one in chunks for token in one.choices[0].logprobs.tokens]) == len(ids) + 2
    )
    ends_at_once = complete(text, echo=True, max_tokens=1, logit_bias={"2": 100}).choices[0]
    assert len(ends_at_once.logprobs.tokens) == len(ids) + 1


def test_tokenize_counts_as_a_request_does_and_detokenize_undoes_it(sdk, server):
    def post(path, **body):
        return httpx.post(server.openai_url.removesuffix("/v1") + path, json=body)

    counted = post("/tokenize", messages=OSLO, tools=[TIME]).json()
    assert counted["count"] == chat(sdk, OSLO, 1, tools=[TIME]).usage.prompt_tokens
    for text in ("", "Café , 天気<|im_end|>", "a b " * counted["max_model_len"]):
        tokens = post("/tokenize", prompt=text).json()["tokens"]
        assert post("/detokenize", tokens=tokens).json() == {"prompt": text}
    assert post("/detokenize", tokens=[10**6]).status_code == 400
