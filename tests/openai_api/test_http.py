"""Errors, health, and clients that leave."""

import json
import socket

import openai
import pytest

from jackstay import errors
from jackstay.types import Output
from tests.openai_api.scripted import HANG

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


def test_readiness_follows_the_model(http, model):
    probes = [http.base_url.join(path) for path in ("/health", "/health/ready", "/health/live")]
    assert [http.get(url).status_code for url in probes] == [200, 200, 200]
    model.ready = False
    assert [http.get(url).status_code for url in probes] == [503, 503, 200]
