"""Errors, access, health, limits and clients that leave."""

import json
import socket
import subprocess
import sys

import httpx
import openai
import pytest

from jackstay import errors
from jackstay.frontends.openai.app import MAX_BODY_BYTES
from jackstay.types import Output
from tests.openai_api.scripted import HANG, ScriptedModel, serve

CHAT = {"model": "scripted", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (errors.GuideError("why"), 400),
        (errors.CheckFailedError("why"), 400),
        (errors.UnavailableError("why"), 503),
        (errors.DeadlineError("why"), 504),
        (errors.ServerError("why"), 500),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_an_error_before_any_text_has_its_status(scripted_sdk, model, error, status, stream):
    model.replies = [[error]]
    with pytest.raises(openai.APIStatusError) as caught:
        scripted_sdk.chat.completions.create(**CHAT, stream=stream)
    assert (caught.value.status_code, caught.value.code) == (status, error.code)
    assert caught.value.body["message"] == "why"
    assert ("retry-after" in caught.value.response.headers) == (status == 503)


def test_an_error_after_some_text_ends_the_stream_without_a_finish_reason(scripted_sdk, model):
    model.replies = [["ab", errors.CheckFailedError("uniqueItems")]]
    choices = []
    with pytest.raises(openai.APIError, match="uniqueItems"):
        for chunk in scripted_sdk.chat.completions.create(**CHAT, stream=True):
            choices += chunk.choices
    assert "".join(choice.delta.content or "" for choice in choices) == "ab"
    assert {choice.finish_reason for choice in choices} == {None}


def test_the_sdk_joins_choices_that_begin_out_of_order(scripted_sdk, model):
    model.replies = [[Output("c", "", "stop", 2), Output("b", "", "stop", 1), "a"]]
    with scripted_sdk.chat.completions.stream(**CHAT, n=3) as stream:
        messages = [choice.message for choice in stream.get_final_completion().choices]
    assert [(m.role, m.content) for m in messages] == [("assistant", text) for text in "abc"]


def test_one_failed_prompt_cancels_the_others(http, model):
    model.replies = [[HANG], [errors.RequestError("too long")]]
    assert http.post("/completions", json={"prompt": ["a", "b"]}).status_code == 400
    assert model.was_cancelled.wait(30)


@pytest.mark.parametrize("reply", [[HANG], ["some text", HANG]])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tools", [[], [{"type": "function", "function": {"name": "f"}}]])
def test_a_client_that_leaves_cancels_its_request(http, model, reply, stream, tools):
    model.replies = [reply]
    body = json.dumps({**CHAT, "stream": stream, "tools": tools})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall((head + body).encode())
        assert model.is_hanging.wait(30)
        assert not model.was_cancelled.is_set()
    assert model.was_cancelled.wait(30)


def test_models(scripted_sdk):
    assert [(m.id, m.owned_by) for m in scripted_sdk.models.list()] == [("scripted", "jackstay")]
    assert scripted_sdk.models.retrieve("Org/Scripted").id == "scripted"
    with pytest.raises(openai.NotFoundError, match="has the model 'scripted', not 'gpt-4o'"):
        scripted_sdk.chat.completions.create(**{**CHAT, "model": "gpt-4o"})


@pytest.mark.parametrize(("path", "status"), [("/embeddings", 404), ("/completions", 405)])
def test_other_routes_get_an_error_object(http, path, status):
    response = http.get(path)
    assert response.status_code == status
    assert f"GET /v1{path}" in response.json()["error"]["message"]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_past_the_limit_is_refused(http, model, is_chunked):
    body = b" " * (MAX_BODY_BYTES + 1)
    response = http.post("/chat/completions", content=iter([body]) if is_chunked else body)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_the_key_guards_all_but_health():
    model = ScriptedModel()
    with serve(model, api_key="sesame") as url, httpx.Client(base_url=url[:-3]) as client:
        for header in [b"", b"Bearer", b"Bearer sesam", b"Basic sesame", "Bearer é".encode()]:
            headers = {"authorization": header}
            responses = [
                client.post("/v1/chat/completions", json=CHAT, headers=headers),
                client.post("/v1/completions", json={"prompt": "a"}, headers=headers),
                client.get("/v1/models", headers=headers),
                client.get("/v1/models/scripted", headers=headers),
            ]
            assert [response.status_code for response in responses] == [401] * 4
        assert not model.requests
        headers = {"authorization": "bearer sesame"}
        assert client.post("/v1/chat/completions", json=CHAT, headers=headers).status_code == 200

        probes = ["/health", "/health/ready", "/health/live"]
        assert [client.get(path).status_code for path in probes] == [200, 200, 200]
        model.ready = False
        assert [client.get(path).status_code for path in probes] == [503, 503, 200]


def test_the_process_imports_nothing_heavy():
    code = (
        "import sys, jackstay.frontends.openai.__main__, jackstay.client.transports.triton_grpc;"
        "print({'torch', 'transformers', 'xgrammar', 'llguidance', 'openvino'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
