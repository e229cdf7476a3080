"""Web pages, host names, keys, tenants and the size of a body."""

import asyncio
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import httpx
import pytest
from pydantic import ValidationError
from tritonclient.grpc import service_pb2

from jackstay.client.transports.triton_grpc import encode_request
from jackstay.errors import UnavailableError
from jackstay.launch.options import ServerOptions
from jackstay.triton_wire import InferChannel, add_input, read_outputs
from jackstay.types import MODEL_NAMES, TENANT, Request
from tests.gateway.conftest import (
    KEYS,
    LISTED_ORIGIN,
    PROXY_NAME,
    serve_with_keys,
    write_scripted,
)
from tests.launch.traces import start_requests
from tests.server.front_door import HTTP, wait_for_metrics
from tests.server.test_faults import leave

HELLO = {"http": '{"text_input": "say hi"}', "openai": '{"prompt": "say hi"}'}
BOTH_PORTS = pytest.mark.parametrize("api", HELLO)


def inference_url(server, api):
    if api == "openai":
        return f"{server.openai_url}/completions"
    return f"{server.http_url}/v2/models/ensemble/generate"


def health_urls(server):
    routes = ("health/live", "health/ready", "models/ensemble/ready")
    openai = [server.openai_url.replace("/v1", path) for path in ("/health", "/health/live")]
    return [*(f"{server.http_url}/v2/{route}" for route in routes), *openai]


def authorized(key=KEYS[0]):
    return {"authorization": f"Bearer {key}"}


def say_hello(server, api, **headers):
    headers["content-type"] = "text/plain"  # which a page may send without asking first
    return HTTP.post(inference_url(server, api), content=HELLO[api], headers=headers)


def over_grpc(server, message, metadata):
    """The text or the error of the first response."""

    async def call():
        triton = InferChannel(server.grpc_url.removeprefix("grpc://"), metadata)
        async with triton.channel:
            (response,) = [response async for response in triton.infer(message)]
        return (
            response.error_message or next(iter(read_outputs(response.infer_response).values()))[0]
        )

    return asyncio.run(call())


@BOTH_PORTS
@pytest.mark.parametrize(
    "origin",
    ["https://evil.example", "null", "http://localhost:1", f"{LISTED_ORIGIN}.evil.example"],
)
def test_a_foreign_page_is_refused_with_or_without_a_key(keyless, keyed, api, origin):
    for server in (keyless, keyed):
        response = say_hello(server, api, origin=origin, **authorized())
        assert (response.status_code, "--allowed-origins" in response.text) == (403, True)
        assert "access-control-allow-origin" not in response.headers
        for url in (*health_urls(server), server.metrics_url):
            assert HTTP.get(url, headers={"origin": origin}).status_code == 403


@BOTH_PORTS
def test_a_listed_page_may_call_and_read_the_reply(keyless, api):
    asking = {"access-control-request-method": "POST", "origin": LISTED_ORIGIN}
    asking["access-control-request-headers"] = "authorization,content-type"
    for response in (
        HTTP.options(inference_url(keyless, api), headers=asking),
        say_hello(keyless, api, origin=LISTED_ORIGIN),
    ):
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == LISTED_ORIGIN


@BOTH_PORTS
@pytest.mark.parametrize("host", ["evil.example:8000", "localhost.evil.example", "203.0.113.9"])
def test_a_foreign_host_is_refused_on_loopback_without_a_key(keyless, keyed, api, host):
    response = say_hello(keyless, api, host=host)
    assert (response.status_code, "--allowed-hosts" in response.text) == (403, True)
    assert HTTP.get(keyless.metrics_url, headers={"host": host}).status_code == 403
    assert {HTTP.get(url, headers={"host": host}).status_code for url in health_urls(keyless)} == {
        200
    }
    assert say_hello(keyed, api, host=host, **authorized()).status_code == 200
    page = {"host": host, "origin": f"http://{host}"}
    assert say_hello(keyed, api, **page, **authorized()).status_code == 403


@BOTH_PORTS
@pytest.mark.parametrize("host", ["LocalHost:80", "127.0.0.2", "[::1]:1", "0.0.0.0:1", PROXY_NAME])
def test_local_and_listed_hosts_are_served(keyless, api, host):
    assert say_hello(keyless, api, host=host).status_code == 200
    assert say_hello(keyless, api, host=host, origin=f"https://{host}").status_code == 200


@pytest.mark.parametrize(
    "option", [{"allowed_origins": "example.com"}, {"allowed_hosts": "https://example.com"}]
)
def test_a_host_and_an_origin_cannot_be_mistaken_for_each_other(option):
    with pytest.raises(ValidationError, match="com' is not a"):
        ServerOptions(**option)


@BOTH_PORTS
def test_only_a_bearer_of_a_whole_key_is_let_in(keyed, api):
    for header in (b"", b"Bearer", b"Bearer first", b"Basic first-key", "Bearer é".encode()):
        assert say_hello(keyed, api, authorization=header).status_code == 401
    assert say_hello(keyed, api, authorization="bearer second-key").status_code == 200


@BOTH_PORTS
@pytest.mark.parametrize(("key", "status"), [("wrong", 401), (KEYS[0], 413)])
def test_a_huge_body_is_refused_before_any_of_it_is_sent(keyed, api, key, status):
    url = urlsplit(inference_url(keyed, api))
    head = f"POST {url.path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n"
    with socket.create_connection((url.hostname, url.port), timeout=60) as connection:
        connection.sendall(f"{head}content-length: 600000000\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 %d" % status)


def test_a_body_that_does_not_declare_its_size_is_limited_too(keyed):
    text = " " * (2**20 + 1)
    users = f"{keyed.http_url}/v2/models/echo/generate"
    for url in (*(inference_url(keyed, api) for api in HELLO), users):
        response = HTTP.post(url, content=iter([text.encode()]), headers=authorized())
        assert (response.status_code, "request_too_large" in response.text) == (413, True)
    message = encode_request(Request(text_input=text), "ensemble")
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        over_grpc(keyed, message, authorized().items())


def test_a_users_model_is_behind_the_key_and_its_shared_memory_is_private(keyed):
    for route in ("generate", "generate_stream"):
        url = f"{keyed.http_url}/v2/models/echo/{route}"
        assert HTTP.post(url, json={"word": "hi"}).status_code == 401
        assert '"word":"hi"' in HTTP.post(url, json={"word": "hi"}, headers=authorized()).text
    message = service_pb2.ModelInferRequest(model_name="echo")
    add_input(message, "word", "BYTES", ["hi"])
    del message.inputs[0].shape[0]
    assert over_grpc(keyed, message, authorized().items()) == "hi"
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        over_grpc(keyed, message, ())

    (stub,) = [child for child in keyed.triton.children() if "echo" in child.cmdline()[1]]
    assert Path("/dev/shm", stub.cmdline()[2]).stat().st_mode & 0o777 == 0o600


def test_opened_admin_endpoints_are_behind_the_key(keyed):
    url = f"{keyed.http_url}/v2/repository/index"
    assert HTTP.post(url).status_code == 401
    assert "echo" in {model["name"] for model in HTTP.post(url, headers=authorized()).json()}


def test_each_key_has_one_cache_partition_on_every_interface(keyed):
    def partitions(key):
        message = {
            model: encode_request(Request(text_input="partition"), model) for model in MODEL_NAMES
        }
        found = {over_grpc(keyed, each, authorized(key).items()) for each in message.values()}
        with httpx.Client(headers=authorized(key), timeout=60) as client:
            for model in MODEL_NAMES:
                url = f"{keyed.http_url}/v2/models/{model}/generate"
                found.add(client.post(url, json={"text_input": "partition"}).json()["text_output"])
            body = {"prompt": "partition", "max_tokens": 100}
            reply = client.post(inference_url(keyed, "openai"), json=body).json()
        return found | {reply["choices"][0]["text"]}

    (first,), (second,) = map(partitions, KEYS)
    assert first != second


@pytest.mark.parametrize("name", [TENANT, f"{TENANT}\0x"])
def test_a_client_cannot_choose_its_tenant(keyed, name):
    message = encode_request(Request(text_input="partition"), "ensemble")
    own = over_grpc(keyed, message, authorized().items())
    message.parameters[name].string_param = "forged"
    assert over_grpc(keyed, message, [*authorized().items(), (TENANT, "forged")]) == own
    body = {"text_input": "partition", name: "forged"}
    response = HTTP.post(inference_url(keyed, "http"), json=body, headers=authorized())
    assert response.status_code == 400


def test_a_grpc_client_that_leaves_the_gateway_frees_its_slot(keyed, monkeypatch):
    monkeypatch.setenv("JACKSTAY_API_KEY", KEYS[0])
    before = wait_for_metrics(keyed, queue_depth=0)["cancellations_total"]
    asyncio.run(leave(keyed, keyed.grpc_url, "ensemble", Request(text_input="wait")))
    wait_for_metrics(keyed, queue_depth=0, runtime_jobs=0, cancellations_total=before + 1)


def test_requests_that_a_drain_cuts_are_told_so(qwen_tokenizer, tmp_path, monkeypatch):
    with ExitStack() as stack:
        server = serve_with_keys(
            stack, write_scripted(qwen_tokenizer, tmp_path), drain_timeout_s=0.5
        )
        monkeypatch.setenv("JACKSTAY_API_KEY", KEYS[0])
        urls = [server.http_url, server.grpc_url, server.openai_url]
        wait_for_metrics(server, replies_total=1, queue_depth=0)  # the start-up request is over
        requests = start_requests(server, urls, num_tokens=1, prompt="wait", raw=True)
    for request in requests:
        assert isinstance(request.exception(), UnavailableError)
        assert "the time to drain ran out" in str(request.exception())


def test_the_gateway_imports_no_model_library():
    code = (
        "import sys, jackstay.frontends.gateway.__main__;"
        "print({'torch', 'transformers', 'xgrammar', 'llguidance', 'openvino'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
