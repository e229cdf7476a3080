"""The API's own process: before Triton is up, when it is told to stop, and what it logs."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import httpx
import openai
import pytest


@contextlib.contextmanager
def start_api(triton_url):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "jackstay.frontends.openai", "--model=m", f"--port={port}"]
    with subprocess.Popen(
        [*command, f"--triton-url={triton_url}"],
        env={**os.environ, "JACKSTAY_API_KEY": "key-sesame"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            while not is_listening(url):
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.1)
            yield url, process
        finally:
            process.kill()


def is_listening(url):
    try:
        return httpx.get(f"{url}/health/live").is_success
    except httpx.TransportError:
        return False


def test_without_triton_it_lives_but_is_not_ready():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with start_api(f"grpc://127.0.0.1:{unused.getsockname()[1]}") as (url, _):
            assert httpx.get(f"{url}/health", timeout=30).status_code == 503
            headers = {"authorization": "Bearer key-sesame"}
            response = httpx.post(f"{url}/v1/completions", json={"prompt": "a"}, headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_sigterm_lets_a_stream_finish_and_the_log_stays_empty(server):
    with (
        start_api(server.grpc_url) as (url, process),
        openai.OpenAI(base_url=f"{url}/v1", api_key="key-sesame", max_retries=0) as sdk,
    ):
        assert httpx.get(f"{url}/health").status_code == 200
        assert httpx.post(f"{url}/v1/completions?key=wrong", content="secret").status_code == 401
        with contextlib.suppress(openai.BadRequestError):
            sdk.completions.create(model="m", prompt="secret", temperature=-1)
        stream = sdk.completions.create(
            model="m", prompt="A secret", max_tokens=80, stream=True, extra_body={"min_tokens": 80}
        )
        next(stream)
        process.terminate()
        *_, last = stream
        assert last.choices[0].finish_reason == "length"
        assert process.communicate(timeout=60)[0] == ""
