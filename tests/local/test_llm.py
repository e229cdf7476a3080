"""`jackstay.LLM` on a real model."""

import asyncio
import gc
import math
import subprocess
import sys
import threading
from enum import Enum
from typing import Literal

import psutil
import pytest
from pydantic import BaseModel

import jackstay
from jackstay import Guide, assistant, gen, user
from tests.conftest import MODEL
from tests.server.test_hostile import ask_beside_costly_checks
from tests.servers import run_jackstay

CAPITAL = "What is the capital of Japan?"
CITIES = ["Oslo", "Tokyo", "Paris"]


class City(Enum):
    LIMA = "Lima"
    OSLO = "Oslo"


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
def llm():
    with jackstay.LLM(MODEL, backend="cpu", kv_cache_mib=128) as llm:
        yield llm


def test_it_gives_the_replies_of_a_server(llm, server):
    texts = [f"{name} is {age}. Give the name and age." for name, age in [("Ann", 31), ("Bo", 7)]]
    with jackstay.Client(server.grpc_url) as client:
        assert llm.generate_many(texts, Person) == client.generate_many(texts, Person)
        sampled = {"temperature": 1, "seed": 3, "max_tokens": 8, "n": 2}
        assert llm.generate("A word?", **sampled) == client.generate("A word?", **sampled)
    assert llm.generate(texts[0], Person) == Person(name="Ann", age=31)


def test_it_streams_and_runs_programs(llm):
    with llm.stream(CAPITAL, max_tokens=12) as stream:
        assert "".join(stream) == stream.reply.text == llm.generate(CAPITAL, max_tokens=12)

    @jackstay.function
    def ask(s):
        s += user(CAPITAL)
        s += assistant("The capital of Japan is " + gen("city", choices=CITIES))

    assert ask.using(llm).run()["city"] == "Tokyo"


def test_costly_checks_hold_up_nobody(llm):
    asyncio.run(ask_beside_costly_checks(llm.aio.transport))


def test_errors_keep_their_kind(llm):
    with pytest.raises(jackstay.TruncatedError):
        llm.generate("Ann is 31.", Person, max_tokens=2)
    with pytest.raises(jackstay.RequestError, match="max_tokens"):
        llm.generate("Hello", max_tokens=10**6)
    with pytest.raises(jackstay.DeadlineError):
        llm.generate("Count.", min_tokens=4000, timeout_s=0.05)


def test_a_caller_whose_loop_closes_mid_stream_harms_nobody(llm):
    async def abandon():
        stream = llm.aio.stream("Count.", min_tokens=4000)
        await anext(stream)
        return stream

    loop = asyncio.new_event_loop()
    abandoned = loop.run_until_complete(abandon())
    loop.close()
    assert llm.generate(CAPITAL, Guide.regex("[A-Z][a-z]+ [a-z]{7}")) == "The capital"
    assert llm.is_ready()
    del abandoned


def test_it_works_inside_a_running_loop_as_in_a_notebook(llm):
    async def cell():
        return llm.generate(CAPITAL, Literal["Oslo", "Tokyo"])

    assert asyncio.run(cell()) in ("Oslo", "Tokyo")


def test_it_opens_no_port_and_leaves_no_thread(llm):
    def count_decode_threads():
        return sum(thread.name == "decode" for thread in threading.enumerate())

    def count_listeners():
        return sum(c.status == psutil.CONN_LISTEN for c in psutil.Process().net_connections())

    before = count_decode_threads(), count_listeners()
    dropped = jackstay.LLM(MODEL, backend="cpu", kv_cache_mib=16)
    assert dropped.generate(CAPITAL, max_tokens=1)
    assert (count_decode_threads(), count_listeners()) == (before[0] + 1, before[1])
    del dropped
    gc.collect()
    assert count_decode_threads() == before[0]


def test_a_script_without_a_main_guard_ends_by_itself(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import asyncio, sys, jackstay\n"
        f"llm = jackstay.AsyncLLM({MODEL!r}, 'cpu', kv_cache_mib=16)\n"
        "for _ in range(2): print(asyncio.run(llm.generate('Hi', jackstay.Guide.regex('a{3}'))))\n"
        "asyncio.run(llm.aclose())\n"
        "asyncio.run(llm.generate('Hi'))\n"
    )
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert ran.stdout == "aaa\naaa\n"
    assert ran.stderr.endswith("has been closed\n")


@pytest.mark.parametrize(
    ("options", "named"),
    [({"backend": "cpp"}, "Triton"), ({"threads": 0}, "threads"), ({"port": 1}, "port")],
)
def test_bad_options_are_refused_by_name(options, named):
    with pytest.raises(jackstay.SetupError, match=named):
        jackstay.LLM(MODEL, **options)


def test_generate_takes_a_local_model():
    flags = ["--choice=Oslo", "--choice=Tokyo", "--logprobs", '--logit-bias={"49": -1}']
    ran = run_jackstay("generate", CAPITAL, "--local", MODEL, *flags)
    assert ran.stdout in ("Oslo\n", "Tokyo\n"), ran.stderr
    assert "confidence: " in ran.stderr
    refused = run_jackstay("generate", CAPITAL, "--local", MODEL, "--url", "grpc://localhost:1")
    assert "--url" in refused.stderr


@pytest.mark.parametrize("url", ["grpc_url", "http_url", "openai_url", None])
def test_probabilities_and_sampling_are_the_same_on_every_interface(llm, server, url):
    prompt = "Ann is 31. Give her name and age."
    expected = llm.reply(prompt, Person, top_logprobs=2)
    client = jackstay.Client(getattr(server, url)) if url else llm
    with client.stream(prompt, Person, top_logprobs=2) as stream:
        list(stream)
    for reply in (stream.reply, client.reply(prompt, Person, top_logprobs=2)):
        assert bytes(byte for t in reply.logprobs for byte in t["bytes"]).decode() == reply.text
        assert reply.confidence == pytest.approx(
            math.exp(sum(t["logprob"] for t in reply.logprobs))
        )
        assert reply.field_confidence == pytest.approx(expected.field_confidence, abs=1e-3)
    assert 0 < expected.confidence < min(expected.field_confidence.values()) < 1
    assert list(expected.field_confidence) == ["/name", "/age"]
    assert client.reply(prompt, Person).confidence is None

    scores = client.score(CAPITAL, CITIES, reply_prefix="The capital of Japan is")
    assert max(scores, key=scores.get) == "Tokyo"
    assert sum(scores.values()) == pytest.approx(1)

    sampled = {"temperature": 2, "seed": 1, "max_tokens": 6}
    assert client.generate(prompt, top_p=0, **sampled) == llm.generate(prompt, **sampled)
    assert client.generate(prompt, logit_bias={49: 100}, max_tokens=2) == "AA"


@pytest.mark.parametrize("url", ["grpc_url", "http_url", "openai_url", None])
def test_typed_functions_are_tools_on_every_interface(llm, server, url):
    asked = []

    def get_weather(city: City) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "17 degrees"

    client = jackstay.Client(getattr(server, url)) if url else llm
    question, options = "What is the weather in Oslo?", {"tools": [get_weather], "max_tokens": 40}
    with client.stream(question, int, tool_choice="required", **options) as stream:
        assert list(stream) == []
    for reply in (stream.reply, client.reply(question, int, tool_choice="get_weather", **options)):
        (call,) = reply.tool_calls
        assert (reply.value, call.name, call.arguments) == (None, "get_weather", {"city": "Oslo"})
    assert "17" in client.generate(question, tool_choice="required", **options)
    assert asked == [City.OSLO]
    with pytest.raises(jackstay.TruncatedError):
        client.reply(question, tools=[get_weather], tool_choice="required", max_tokens=2)
