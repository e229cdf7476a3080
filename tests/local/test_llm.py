"""`jackstay.LLM` on a real model."""

import asyncio
import gc
import subprocess
import sys
import threading
from typing import Literal

import psutil
import pytest
from pydantic import BaseModel

import jackstay
from jackstay import Guide, assistant, gen, user
from tests.conftest import MODEL
from tests.servers import run_jackstay

CAPITAL = "What is the capital of Japan?"
CITIES = ["Oslo", "Tokyo", "Paris"]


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
