"""Driving other servers through `/v1`, none of which can be trusted to keep to a guide."""

import json

import pytest

from jackstay import errors
from jackstay.client import Client
from jackstay.guides import Guide

REGEX, CHOICE = Guide.regex("yes|no"), Guide.choice(["yes", "n.o"])
EBNF, SCHEMA = Guide.ebnf('root ::= a_b\na_b ::= "yes"'), Guide.json_schema({"type": "integer"})
AS_FORMAT = {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"type": "integer"}}}


@pytest.fixture
def client(openai):
    with Client(openai.url, max_retries=0) as client:
        yield client


def ask(client, streams, *args, **options):
    if not streams:
        return client.reply(*args, **options)
    stream = client.stream(*args, **options)
    assert "".join(stream) == stream.reply.text
    return stream.reply


@pytest.mark.parametrize(
    ("owner", "guide", "spelling"),
    [
        ("vllm", REGEX, {"structured_outputs": {"regex": "yes|no"}, "guided_regex": "yes|no"}),
        (
            "a gateway",
            CHOICE,
            {"structured_outputs": {"choice": ["yes", "n.o"]}, "guided_choice": ["yes", "n.o"]},
        ),
        (
            "vllm",
            EBNF,
            {"structured_outputs": {"grammar": EBNF.source}, "guided_grammar": EBNF.source},
        ),
        ("vllm", SCHEMA, {"response_format": AS_FORMAT}),
        ("sglang", CHOICE, {"regex": r"yes|n\.o"}),
        ("sglang", EBNF, {"ebnf": EBNF.source}),
        ("sglang", SCHEMA, {"response_format": AS_FORMAT}),
        ("tensorrt_llm", REGEX, {"response_format": {"type": "regex", "regex": "yes|no"}}),
        ("tensorrt_llm", EBNF, {"response_format": {"type": "ebnf", "ebnf": EBNF.source}}),
        (
            "tensorrt_llm",
            SCHEMA,
            {"response_format": {"type": "json", "schema": {"type": "integer"}}},
        ),
        ("llamacpp", SCHEMA, {"json_schema": {"type": "integer"}}),
    ],
)
def test_each_server_gets_its_own_spelling(openai, client, owner, guide, spelling):
    openai.owner, openai.text = owner, "1" if guide is SCHEMA else "yes"
    client.generate("Q", guide)
    messages = [{"role": "user", "content": "Q"}]
    assert bool(openai.bodies[0].pop("cache_salt", None)) == (owner in ("jackstay", "vllm"))
    assert openai.bodies == [{"model": "tiny", "messages": messages, "temperature": 0, **spelling}]


@pytest.mark.parametrize("guide", [REGEX, CHOICE, EBNF])
def test_llama_cpp_gets_a_grammar_that_it_can_read(openai, client, guide):
    openai.owner = "llamacpp"
    client.generate("Q", guide)
    grammar = openai.bodies[0]["grammar"]
    assert "_" not in grammar
    for text in ("yes", "no", "n.o", "nxo", ""):
        assert Guide.ebnf(grammar).matches(text) == guide.matches(text)


def test_llama_cpp_continues_a_turn_in_the_one_way_that_works_there(openai, client):
    openai.owner, openai.text = "llamacpp", "12"
    assert client.generate("Q", SCHEMA, reply_prefix="It is ") == 12
    (body,) = openai.bodies
    assert body["messages"][-1] == {"role": "assistant", "content": "It is "}
    assert body["continue_final_message"] and body["stream"] and "json_schema" not in body
    assert Guide.ebnf(body["grammar"]).matches("12")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("guide", [REGEX, CHOICE, EBNF, SCHEMA, Guide.json()])
def test_a_server_that_ignores_the_guide_yields_no_success(openai, client, guide, raw, streams):
    openai.text = "yes, sure"
    with pytest.raises(errors.CheckFailedError):
        ask(client, streams, "Q", guide, raw=raw)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("finish_reason", "kind"),
    [
        ("length", errors.TruncatedError),
        ("content_filter", errors.ServerError),
        ("abort", errors.UnavailableError),
        (None, errors.UnavailableError),
    ],
)
def test_an_unfinished_reply_is_no_success_even_if_it_parses(
    openai, client, streams, finish_reason, kind
):
    openai.text, openai.finish_reason = "20", finish_reason
    with pytest.raises(kind):
        ask(client, streams, "Q", int)


@pytest.mark.parametrize("streams", [False, True])
def test_text_and_usage_arrive_whole(openai, client, streams):
    openai.text, openai.finish_reason = " a\u2028b\x85\r\nc ", "length"
    reply = ask(client, streams, "Q")
    assert (reply.text, reply.finish_reason) == (openai.text, "length")
    assert (reply.num_input_tokens, reply.num_output_tokens, reply.num_cached_tokens) == (7, 3, 5)


@pytest.mark.parametrize(("owner", "max_tokens"), [("vllm", None), ("sglang", 1024)])
def test_a_raw_prompt_is_not_left_at_sixteen_tokens(openai, client, owner, max_tokens):
    openai.owner = owner
    client.generate("Q", raw=True)
    assert openai.bodies[0]["max_tokens"] == max_tokens


def test_what_a_server_lacks_is_refused_by_name(openai, client):
    openai.owner = "llamacpp"
    with pytest.raises(errors.RequestError, match=r"llama\.cpp does not take min_tokens"):
        client.generate("Q", min_tokens=2)
    with pytest.raises(errors.GuideError, match="lark"):
        client.generate("Q", Guide.lark('start: "a"'))
    quoted = {"properties": {"a": {"type": "string", "format": "quote"}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": quoted}}
    for options in ({"output": Guide.json_schema(quoted)}, {"tools": [tool]}):
        with pytest.raises(errors.GuideError, match="quote"):
            client.reply("Q", **options)
    assert not openai.bodies


def test_one_of_several_models_must_be_named(openai, client):
    openai.models = ["small", "large"]
    with pytest.raises(errors.RequestError, match="small, large"):
        client.generate("Q")
    with Client(openai.url, model="large") as named:
        named.generate("Q")
    assert openai.bodies[0]["model"] == "large"


@pytest.mark.parametrize(
    ("status", "body", "kind", "message"),
    [
        (400, {"error": {"message": "too long", "code": 400}}, errors.RequestError, "^too long$"),
        (400, {"object": "error", "message": "bad"}, errors.RequestError, "^bad$"),
        (400, {"error": {"message": "m", "code": "invalid_guide"}}, errors.GuideError, "^m$"),
        (401, {}, errors.AuthenticationError, "JACKSTAY_API_KEY"),
        (429, {"error": {"message": "slow down"}}, errors.UnavailableError, "slow down"),
        (502, "<html>Bad Gateway</html>", errors.UnavailableError, "502.*Bad Gateway"),
        (200, {"error": {"message": "late"}}, errors.ServerError, "late"),
        (200, "<html>Log in</html>", errors.ServerError, "no JSON"),
        (200, {"choices": [3]}, errors.ServerError, "does not answer as"),
    ],
)
def test_failures_get_their_own_exception(openai, client, status, body, kind, message):
    openai.failure = (status, body if isinstance(body, str) else json.dumps(body))
    with pytest.raises(kind, match=message) as caught:
        client.generate("Q")
    assert caught.type is kind
