"""Replies that repeat themselves."""

import json
import random

import pytest

from jackstay import Client, Guide, errors
from jackstay.config import Limits
from jackstay.core.repetition import MAX_PERIOD, Repetition, find_repetition, pack
from jackstay.types import join_outputs
from tests.server.front_door import HTTP
from tests.server.scripted import guided, spell, user

LIST = guided("json_schema", {"type": "array", "items": {"type": "string"}})
ENDLESS = '["red", "blue"' + ', "blue"' * 2000
CHAT = {"messages": user("Colours?")}


@pytest.fixture
def looping(scripted):
    """Its later jobs write `way_out`'s longest end that their masks allow."""

    def make(script, way_out, **options):
        def choose_script(job):
            server.jobs.append(job)
            if len(server.jobs) == 1:
                return script
            endings = (way_out[start:] for start in range(len(way_out) + 1))
            return next(filter(job.guide.allows, endings))

        server = scripted(**options)
        server.runtime.choose_script = choose_script
        server.runtime.max_seq_len, server.runtime.max_prompt_len = 8192, 8000
        return server

    return make


def test_the_repetition_is_the_longest_with_the_shortest_period():
    def count_repeated(period):
        pairs = zip(reversed(ids), reversed(ids[:-period]), strict=False)
        return next((n for n, (a, b) in enumerate(pairs) if a != b), max(len(ids) - period, 0))

    for seed in range(300):
        rng = random.Random(seed)
        ids = rng.choices(range(3), k=rng.randrange(300))
        ids += rng.choices(range(4), k=rng.randrange(9)) * rng.randrange(40)
        period = max(range(1, MAX_PERIOD + 1), key=count_repeated)
        assert find_repetition(pack(ids)) == Repetition(count_repeated(period), period)


@pytest.mark.parametrize("max_tokens", [300, 4096])
@pytest.mark.parametrize("tokens_per_update", [1, 7])
def test_a_loop_is_cut_back_and_the_reply_goes_on(looping, stream, max_tokens, tokens_per_update):
    server = looping(ENDLESS, '"]', tokens_per_update=tokens_per_update)
    reply = server.ask(**LIST, **CHAT, max_tokens=max_tokens, stream=stream, return_log_probs=True)
    assert (reply.text, reply.last.finish_reason) == ('["red", "blue"]', "stop")
    assert "".join(each["token"] for out in reply.pieces for each in out.logprobs) == reply.text
    first, second = server.jobs
    kept = second.prompt[len(first.prompt) :]
    assert reply.text.startswith(spell(server.runtime.tokenizer, kept))
    assert second.max_tokens == max_tokens - len(kept)
    assert (reply.last.num_attempts, server.runtime.num_running) == (2, 0)
    assert reply.last.num_output_tokens < 20 < server.metrics.output_tokens < 600


def test_a_runtime_that_takes_text_gets_the_rest_of_the_grammar(looping, monkeypatch):
    monkeypatch.setattr("tests.server.scripted.ScriptedRuntime.takes_grammar_text", True)
    server = looping(" " + ENDLESS, '"]')
    reply = server.ask(**LIST, text_input="A: ", max_tokens=900)
    assert reply.text == '["red", "blue"]'
    first, second = server.jobs
    kept = spell(server.runtime.tokenizer, second.prompt[len(first.prompt) :])
    assert Guide.lark(second.guide.grammar).matches(f" {reply.text}".removeprefix(kept))
    assert not (second.bad_words or first.stream)


def test_a_tool_calls_arguments_get_out_of_a_loop(looping, stream):
    schema = {"properties": {"colours": {"type": "array"}}, "required": ["colours"]}
    tools = [{"type": "function", "function": {"name": "paint", "parameters": schema}}]
    server = looping('{"colours": ' + ENDLESS, '"]}')
    inputs = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    whole = join_outputs(server.ask(**CHAT, **inputs, stream=stream).pieces)
    assert [call["arguments"] for call in whole.tool_calls] == ['{"colours": ["red", "blue"]}']
    assert whole.num_attempts == 2


def test_a_cut_never_falls_inside_a_character(looping, stream):
    server = looping('["雨' + "雪" * 900, '"]')
    assert server.ask(**LIST, **CHAT, stream=stream).text in ('["雨"]', '["雨雪"]')


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array"}, ["the same item"] * 14),
        ({"type": "array"}, [0] * 100),
        ({"type": "array"}, list(range(400))),
        ({"type": "array", "maxItems": 400}, [0] * 400),
        ({"type": "array", "minItems": 400}, [0] * 400),
    ],
)
def test_repetition_that_ends_by_itself_stays(looping, stream, schema, value):
    server = looping(text := json.dumps(value), "]")
    reply = server.ask(**guided("json_schema", schema), **CHAT, stream=stream)
    assert (reply.text, reply.last.num_attempts) == (text, 1)


def test_a_reply_that_is_merely_long_is_never_closed(looping, stream):
    server = looping(text := json.dumps([f"colour {number}" for number in range(200)]), '"]')
    with pytest.raises(errors.TruncatedError, match="Raise `max_tokens`") as cut:
        server.ask(**LIST, **CHAT, max_tokens=600, stream=stream)
    assert len(cut.value.partial_text) >= 600
    assert text.startswith(cut.value.partial_text)


@pytest.mark.parametrize(
    ("guide", "limits"),
    [
        (LIST, Limits(max_attempts=1)),
        (guided("json_schema", {"type": "array", "minItems": 5000}), Limits()),
    ],
)
def test_a_loop_with_no_way_out_is_named(looping, guide, limits):
    server = looping(ENDLESS, '"]', limits=limits)
    with pytest.raises(errors.TruncatedError, match=r"a loop, and repeated '.*bl") as cut:
        server.ask(**guide, **CHAT, max_tokens=700)
    assert ENDLESS.startswith(cut.value.partial_text)
    assert len(server.jobs) == 1


@pytest.mark.parametrize("text", ["", 'a "b" \\ \n\0é😀', ' partial_text="x"', "[deadline] "])
def test_the_partial_text_crosses_the_wire(text):
    sent = errors.TruncatedError(f"It repeated {text!r}.", text)
    got = errors.from_wire(f"in ensemble: {sent.to_wire()}")
    assert (type(got), str(got), got.partial_text) == (errors.TruncatedError, str(sent), text)


@pytest.mark.parametrize("interface", ["grpc_url", "http_url", "openai_url"])
def test_clients_get_the_partial_text(server, interface):
    with Client(getattr(server, interface)) as client, pytest.raises(errors.TruncatedError) as cut:
        client.generate("Count.", Guide.regex("1 2 3 4 5"), max_tokens=3)
    assert cut.value.partial_text == "1 2"


def test_a_real_model_gets_out_of_its_loop(server):
    schema = {"properties": {"id": {"type": "string"}, "ok": {"type": "boolean"}}}
    guide = Guide.json_schema(schema | {"required": ["id", "ok"]})
    with Client(server.grpc_url) as client:
        reply = client.reply(f'{{"id": "{"ab-" * 60}\n', guide, raw=True, max_tokens=150)
    assert reply.num_attempts > 1
    assert len(reply.value["id"]) < 30


def test_an_integer_ends(server):
    kinds = {"name": "string", "age": "integer", "strength": "integer"}
    properties = {key: {"type": kind} for key, kind in kinds.items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    body = {
        "messages": user("Invent a knight for a game."),
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
        "max_tokens": 400,
    }
    (choice,) = HTTP.post(f"{server.openai_url}/chat/completions", json=body).json()["choices"]
    assert choice["finish_reason"] == "stop"
