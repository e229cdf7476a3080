"""Triton's HTTP API, and its metrics.

Inference on jackstay's models goes over gRPC, because Triton's own HTTP server would tell the model
neither who is calling nor that the caller has left, and would lose an error's status. Every other
request is passed on to that server unchanged.
"""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from jackstay.errors import ForbiddenError, JackstayError, RequestError, ServerError
from jackstay.frontends.gateway.http_proxy import HttpProxy
from jackstay.frontends.gateway.upstream import Upstream
from jackstay.frontends.gateway.v2_bodies import (
    JSON_LENGTH_HEADER,
    InferRequest,
    generate_reply,
    read_generate_request,
)
from jackstay.frontends.http import (
    CancellableResponse,
    json_response,
    parse_body,
    send_events,
    start_events,
)
from jackstay.types import ONE_RESPONSE

_INFERENCE = re.compile(
    r"/v2/models/(?P<model>[^/]+)(/versions/(?P<version>[0-9]+))?"
    r"/(?P<action>infer|generate|generate_stream)"
)
# Triton's parser could read such a path in another way than the patterns here do.
_AMBIGUOUS_PATH = re.compile(r"//|/\.\.?(/|$)|[\x00-\x1f?#;]")

Responses = AsyncGenerator[Any, None]


def error_response(error: JackstayError) -> Response:
    return json_response({"error": error.to_wire()}, error.http_status)


def create_app(respond: Callable[[Request], Awaitable[Response]]) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await respond(Request(scope, receive))
            await response(scope, receive, send)
        except JackstayError as error:
            await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            pass

    return app


@dataclass(frozen=True)
class TritonApi:
    proxy: HttpProxy
    upstreams: Mapping[str, Upstream]
    """By tenant."""
    text_models: tuple[str, ...]
    internal_model: str | None

    async def respond(self, request: Request) -> Response:
        path = request.scope["path"]
        if not path.startswith("/v2") or _AMBIGUOUS_PATH.search(path):
            return json_response({"error": "Not Found"}, 404)
        route = _INFERENCE.fullmatch(path)
        if route and route["model"] == self.internal_model:
            raise ForbiddenError(f"{self.internal_model} is closed to clients. Call ensemble.")
        if route and route["model"] in self.text_models and request.method == "POST":
            return await self._infer(request, route)
        return self.proxy.forward(
            request, await request.body() if request.method == "POST" else b""
        )

    async def _infer(self, request: Request, route: re.Match[str]) -> Response:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise RequestError("This model takes no compressed requests.")

        def call(message: Any) -> Responses:
            message.model_name, message.model_version = route["model"], route["version"] or ""
            if route["action"] != "generate_stream":
                message.parameters[ONE_RESPONSE].bool_param = True
            return self.upstreams[request.scope["tenant"]].infer(message)

        if route["action"] == "infer":
            json_length = request.headers.get(JSON_LENGTH_HEADER)
            infer = await parse_body(request, partial(InferRequest.read, json_length=json_length))
            return _WholeReply(call(infer.message), infer.reply)
        is_streamed = route["action"] == "generate_stream"
        message = await parse_body(request, partial(read_generate_request, may_stream=is_streamed))
        if is_streamed:
            return _StreamedReply(call(message))
        return _WholeReply(call(message), lambda response: json_response(generate_reply(response)))


class _WholeReply(CancellableResponse):
    def __init__(self, responses: Responses, render: Callable[[Any], Response]) -> None:
        super().__init__()
        self._responses = responses
        self._render = render

    async def write(self, scope: Scope, receive: Receive, send: Send) -> None:
        responses = [response async for response in self._responses]
        if len(responses) != 1:
            raise ServerError(f"The model sent {len(responses)} responses in place of one.")
        await self._render(responses[0])(scope, receive, send)


class _StreamedReply(CancellableResponse):
    """Nothing is sent until the model has answered, so a refusal has its status."""

    def __init__(self, responses: Responses) -> None:
        super().__init__()
        self._responses = responses

    async def write(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_event(event: dict[str, Any], status: int) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                await start_events(send, status)
            await send_events(send, [event])

        try:
            async with aclosing(self._responses) as responses:
                async for response in responses:
                    await send_event(generate_reply(response), 200)
        except JackstayError as error:
            await send_event({"error": error.to_wire()}, error.http_status)
        await send({"type": "http.response.body"})
