"""The typed client's own logic, against a server that says what each test needs."""

import asyncio
import enum
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from jackstay import errors
from jackstay.client import AsyncClient, Client
from jackstay.guides import Guide
from tests.servers import JACKSTAY


class Mood(enum.Enum):
    GLAD = "glad"
    SAD = "so sad"


class Level(enum.IntEnum):
    LOW = 1


@dataclass
class Visit:
    day: date
    mood: Mood


class Even(BaseModel):
    number: int = Field(alias="n")

    @field_validator("number")
    @classmethod
    def is_even(cls, number):
        assert number % 2 == 0, "odd"
        return number


def endless(_):
    while True:
        yield "more"
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("output", "text", "value", "guide_type"),
    [
        (str, "any", "any", None),
        (Mood, "so sad", Mood.SAD, "choice"),
        (Literal["1", "2"], "2", "2", "choice"),
        (Literal[Mood.GLAD], "glad", Mood.GLAD, "choice"),
        (Literal[1, "1"], '"1"', "1", "json_schema"),
        (Level, "1", Level.LOW, "json_schema"),
        (bool, "true", True, "json_schema"),
        (int | None, "null", None, "json_schema"),
        (list[Mood], '["glad"]', [Mood.GLAD], "json_schema"),
        (Even, '{"n": 2}', Even(n=2), "json_schema"),
        (
            Visit,
            '{"day": "2024-02-29", "mood": "glad"}',
            Visit(date(2024, 2, 29), Mood.GLAD),
            "json_schema",
        ),
        (Guide.json(), "[1]", [1], "json"),
        (Guide.regex(r"\d+"), "007", "007", "regex"),
    ],
)
def test_a_type_becomes_a_guide_and_the_reply_a_value(
    triton, fake_client, output, text, value, guide_type
):
    got = fake_client.generate(text, output)
    assert (got, type(got)) == (value, type(value))
    assert triton.requests[0].get("guided_decoding_guide_type") == guide_type


def test_a_models_own_validator_is_part_of_the_check(fake_client):
    with pytest.raises(errors.CheckFailedError, match="odd"):
        fake_client.generate('{"n": 3}', Even)


@pytest.mark.parametrize("output", [["a", "b"], {"type": "integer"}, r"\d+", threading.Thread])
def test_an_output_that_is_no_type_is_refused(fake_client, output):
    with pytest.raises(errors.GuideError):
        fake_client.generate("x", output)


def test_options_arrive_as_tensors(triton, fake_client):
    fake_client.generate("né\0", system="be brief", stop="\n", seed=2**64 - 1, temperature=0.5)
    fake_client.generate("plain", raw=True, bad_words=["a", ""], max_tokens=3, stop=[])
    chat, raw = triton.requests
    assert json.loads(chat.pop("messages")) == [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": "né\0"},
    ]
    assert len(salt := chat.pop("cache_salt")) > 20
    assert raw.pop("cache_salt") == salt
    assert chat == {"stop_words": ["\n"], "seed": 2**64 - 1, "temperature": 0.5, "timeout_s": 600}
    assert raw == {"text_input": "plain", "bad_words": ["a", ""], "max_tokens": 3, "timeout_s": 600}


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("x", {"max_token": 3}, "max_token"),
        ("x", {"top_p": 2}, "top_p"),
        ("x", {"temperature": 1e99}, "temperature"),
        ("x", {"raw": True, "system": "s"}, "raw"),
        (["one", "two"], {}, "generate_many"),
        ("half \ud83d", {}, "messages"),
    ],
)
def test_a_bad_request_is_refused_by_name(triton, fake_client, prompt, options, cause):
    with pytest.raises(errors.RequestError, match=cause):
        fake_client.generate(prompt, **options)
    assert not triton.requests


@pytest.mark.parametrize(
    "kind", [errors.GuideError, errors.TruncatedError, errors.DeadlineError, errors.ServerError]
)
def test_errors_keep_their_kind_and_are_not_retried(triton, fake_client, kind):
    def fail(_):
        raise kind("the cause")

    triton.answer = fail
    with pytest.raises(kind, match=r"^the cause$"):
        fake_client.generate("x")
    assert len(triton.requests) == 1


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_server_is_retried_a_bounded_number_of_times(triton, streams):
    def full_three_times(prompt):
        if len(triton.requests) <= 3:
            raise errors.UnavailableError("full")
        return prompt

    triton.answer = full_three_times
    with Client(triton.url, max_retries=1) as client:
        ask = (lambda text: "".join(client.stream(text))) if streams else client.generate
        with pytest.raises(errors.UnavailableError):
            ask("x")
        assert len(triton.requests) == 2
        assert ask("y") == "y"


def test_a_stream_that_has_begun_is_not_retried(triton, fake_client):
    def breaks(_):
        yield "half"
        raise errors.UnavailableError("going down")

    triton.answer = breaks
    stream = fake_client.stream("x")
    assert next(stream) == "half"
    with pytest.raises(errors.UnavailableError):
        next(stream)
    assert list(stream) == []
    with pytest.raises(RuntimeError):
        _ = stream.reply
    assert len(triton.requests) == 1


def test_dropping_a_stream_cancels_it(triton, fake_client):
    triton.answer = endless
    for _ in fake_client.stream("x"):
        break
    assert triton.cancelled.wait(30)


def test_the_timeout_cancels_a_server_that_never_ends(triton, fake_client):
    triton.answer = endless
    with pytest.raises(errors.DeadlineError, match=r"0\.2 s"):
        fake_client.generate("x", timeout_s=0.2)
    assert triton.cancelled.wait(30) or not triton.requests  # On a busy machine it never left.


def test_many_prompts_fill_the_server_and_come_back_in_order(triton, fake_client):
    together = threading.Barrier(4, timeout=30)
    triton.answer = lambda prompt: (time.sleep(together.wait() % 2 / 100), prompt)[1]
    assert fake_client.generate_many(map(str, range(12)), int, concurrency=4) == list(range(12))


def test_one_failure_among_many(fake_client):
    prompts = ['{"n": 2}', '{"n": 1}', '{"n": 4}']
    two, odd, four = fake_client.generate_many(prompts, Even, return_exceptions=True)
    assert (two.number, type(odd), four.number) == (2, errors.CheckFailedError, 4)
    with pytest.raises(errors.CheckFailedError, match="in prompt 1"):
        fake_client.generate_many(prompts, Even)


def test_the_blocking_client_works_in_threads_and_inside_a_running_loop(fake_client):
    async def notebook_cell():
        return fake_client.generate("cell")

    assert asyncio.run(notebook_cell()) == "cell"
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(fake_client.generate, "abcdefghijkl")) == list("abcdefghijkl")


def test_an_async_client_outlives_its_event_loop(triton, openai):
    for url in (triton.url, openai.url):
        client = AsyncClient(url)
        assert [asyncio.run(client.generate("yes")) for _ in range(2)] == ["yes", "yes"]


def test_ctrl_c_cancels_the_request_and_shows_no_traceback(triton):
    triton.answer = endless
    command = [*JACKSTAY, "generate", "x", "--stream", "--url", triton.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(4)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert (process.returncode, err) == (130, b"")
    assert triton.cancelled.wait(30)


def test_importing_the_client_pulls_in_nothing_heavy():
    heavy = {"torch", "transformers", "xgrammar", "llguidance", "numpy", "grpc", "httpx", "jinja2"}
    code = f"import sys, jackstay.client; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
