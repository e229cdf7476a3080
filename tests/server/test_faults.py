"""Overload, leaving clients, deadlines and failures on real Triton, over a scripted runtime."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from benchmarks.server_load import read_text, serve_repository, write_with_model
from jackstay.client.transports import open_transport
from jackstay.config import Deployment, Limits
from jackstay.types import HEALTH_PROBE, MODEL_NAMES, Request
from tests.server.front_door import HTTP, post, wait_for_metrics
from tests.server.scripted import guided

QUEUE_SIZE = 4
DRIP = {"text_input": "drip"}


@pytest.fixture(scope="module")
def repository(qwen_tokenizer, tmp_path_factory):
    deployment = Deployment(
        model="scripted",
        backend="cpu",
        checkpoint_dir=qwen_tokenizer.checkpoint_dir,
        max_seq_len=512,
        limits=Limits(max_queue_size=QUEUE_SIZE),
    )
    folder = tmp_path_factory.mktemp("repository")
    write_with_model(deployment, folder, "tests.server.scripted_model:ScriptedModel")
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with serve_repository(repository) as running:
        yield running


@pytest.fixture
def background():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


async def leave(server, transport_url, model, request):
    async with open_transport(transport_url, model=model) as transport:

        async def read():
            async with aclosing(transport.send(request)) as responses:
                async for _ in responses:
                    pass

        reading = asyncio.create_task(read())
        await asyncio.to_thread(wait_for_metrics, server, queue_depth=1)
        reading.cancel()
        await asyncio.wait([reading])


@pytest.mark.parametrize(
    ("model", "protocol", "inputs"),
    [
        *(("ensemble", protocol, {"text_input": "wait"}) for protocol in ("grpc_url", "http_url")),
        *((model, "http_url", {**DRIP, "stream": True}) for model in MODEL_NAMES),
        *(
            (MODEL_NAMES[1], protocol, {"text_input": "wait"})
            for protocol in ("grpc_url", "http_url")
        ),
        (MODEL_NAMES[1], "http_url", {"text_input": "wait", "stream": True}),
    ],
)
def test_a_client_that_leaves_frees_its_slot(server, model, protocol, inputs):
    before = wait_for_metrics(server, queue_depth=0)["cancellations_total"]
    asyncio.run(leave(server, getattr(server, protocol), model, Request(**inputs)))
    wait_for_metrics(server, queue_depth=0, runtime_jobs=0, cancellations_total=before + 1)


def test_a_full_queue_answers_at_once_with_an_error_that_invites_a_retry(server, stream):
    async def fill_and_ask():
        request = Request(text_input="wait", num_return_sequences=QUEUE_SIZE)
        async with open_transport(server.grpc_url) as transport:
            waiting = asyncio.ensure_future(anext(transport.send(request)))
            await asyncio.to_thread(wait_for_metrics, server, queue_depth=QUEUE_SIZE)
            answers = post(server, {"text_input": "say hi"}, stream), probe(server)
            waiting.cancel()
            return answers

    before = wait_for_metrics(server, queue_depth=0)["refusals_total_unavailable"]
    refused, health = asyncio.run(fill_and_ask())
    assert "[unavailable] The queue is full" in refused.error
    assert (refused.status, health.status) == (503, 200)
    wait_for_metrics(server, queue_depth=0, refusals_total_unavailable=before + 1)
    assert post(server, {"text_input": "say hi"}).text == "hi"


def test_more_sequences_than_the_queue_could_ever_hold_are_a_bad_request(server):
    answer = post(server, {"text_input": "wait", "num_return_sequences": QUEUE_SIZE + 1})
    assert (answer.status, "num_return_sequences" in answer.error) == (400, True)


def test_a_request_ends_at_its_deadline(server, stream):
    answer = post(server, {"text_input": "wait", "timeout_s": 0.05}, stream)
    assert (answer.status, "[deadline]" in answer.error) == (504, True)
    wait_for_metrics(server, queue_depth=0, runtime_jobs=0)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_a_stream_that_fails_its_check_ends_with_an_error_event(server, model):
    answer = post(server, {"text_input": "say 7777x", **guided("regex", r"\d+")}, True, model)
    assert answer.events[0]["text_output"].startswith("7")
    assert "[check_failed]" in answer.error
    assert not any(event.get("finish_reason") for event in answer.events)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_text_leaves_as_it_comes(server, model):
    answer = post(server, {"text_input": "say " + "7" * 20}, True, model)
    assert answer.text == "7" * 20
    assert len(answer.events) > 2


def test_metrics_count_what_happened(server):
    before = wait_for_metrics(server, queue_depth=0)
    reply = post(server, {"text_input": "say 777"}).last
    post(server, {"text_input": "say 7", "top_p": 2})
    post(server, {"text_input": "say 7", **guided("regex", "(")})
    post(server, {"text_input": "say 77", **guided("regex", r"\d+(?<!77)")})
    probe(server)
    expected = {
        "replies_total": 1,
        "input_tokens_total": reply["num_input_tokens"],
        "output_tokens_total": 3 + 6 * 2,
        "refusals_total_invalid_request": 1,
        "refusals_total_invalid_guide": 1,
        "failures_total_check_failed": 1,
        "failed_checks_total": 6,
        "retries_total": 5,
        "guide_compile_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
    }
    wait_for_metrics(server, **{name: before[name] + more for name, more in expected.items()})
    assert 'jackstay_time_to_first_token_seconds_bucket{model="scripted",le="0.1"}' in (
        HTTP.get(server.metrics_url).text
    )


def test_triton_itself_finishes_its_requests_on_sigterm(repository, qwen_tokenizer, background):
    async def over_grpc(server):
        async with open_transport(server.grpc_url, model="ensemble") as transport:
            return await read_text(transport, Request(**DRIP))

    enough = qwen_tokenizer.checkpoint_dir / "enough"
    with serve_repository(repository) as server:
        replies = background(post, server, DRIP, True), background(asyncio.run, over_grpc(server))
        wait_for_metrics(server, queue_depth=2)
        server.triton.send_signal(signal.SIGTERM)
        time.sleep(0.5)  # For a Triton that would drop them to do so.
        enough.touch()
        try:
            for text in (replies[0].result().text, replies[1].result()):
                assert text.lstrip("7") == "."
        finally:
            enough.unlink()


def test_an_unexpected_fault_fails_one_request_and_logs_no_prompt(server, capfd):
    assert "[internal]" in post(server, {"text_input": "raise my secret prompt"}).error
    assert post(server, {"text_input": "say all is well"}).text == "all is well"
    log = ""
    while "Unexpected KeyError" not in log:
        time.sleep(0.05)
        log += capfd.readouterr().err
    assert "secret" not in log


@pytest.mark.parametrize("kind", ["base", "cancel"])
@pytest.mark.parametrize("model", MODEL_NAMES)
def test_a_fault_that_is_no_exception_gets_a_response_too(server, model, kind):
    answer = post(server, {"text_input": f"panic {kind}"}, model=model)
    assert (answer.status, "[internal]" in answer.error) == (500, True)


def test_a_dead_runtime_fails_its_requests_and_the_probe(server, qwen_tokenizer, background):
    tombstone = qwen_tokenizer.checkpoint_dir / "dead"
    wait_for_metrics(server, queue_depth=0)  # Else the 1 below could be an earlier request's.
    running = background(post, server, {"text_input": "wait"})
    wait_for_metrics(server, queue_depth=1, runtime_jobs=1)
    tombstone.touch()
    try:
        for answer in (running.result(), probe(server)):
            assert "[internal] The engine is gone." in answer.error
        assert "[unavailable]" in post(server, {"text_input": "say hi"}).error
        wait_for_metrics(server, queue_depth=0, runtime_jobs=0)
    finally:
        tombstone.unlink()


def probe(server):
    return post(server, {"text_input": "", HEALTH_PROBE: True})
