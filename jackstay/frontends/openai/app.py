"""The routes, and what guards them."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jackstay import types
from jackstay.client.access import KEY_HEADER
from jackstay.client.transports import Transport
from jackstay.errors import (
    AuthenticationError,
    JackstayError,
    RequestError,
    ServerError,
    UnavailableError,
)
from jackstay.frontends.openai.bodies import Body, ChatBody, CompletionBody
from jackstay.frontends.openai.deltas import generate, merge
from jackstay.frontends.openai.replies import ChatReply, Json, TextReply
from jackstay.frontends.openai.responses import (
    NotFoundError,
    ReplyResponse,
    TooLargeError,
    error_object,
    json_response,
)
from jackstay.frontends.openai.tool_calls import Toolbox, ToolTurn

MAX_BODY_BYTES = 16 * 2**20
_MAX_INLINE_BYTES = 2**16
"""A larger body is read in a thread, so that it does not hold up the streams of others."""
_NAMES_OF_ANY_MODEL = ("default", *types.MODEL_NAMES)
"""What code written for SGLang, or for Triton, calls a server's one model."""

AnyBody = TypeVar("AnyBody", bound=Body)


def create_app(transport: Transport, model_names: Sequence[str], api_key: str | None) -> FastAPI:
    """The first of `model_names` is listed; a request may use any."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with transport:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    api = _Endpoints(transport, model_names, api_key)
    # Plain routes: FastAPI's own would parse a body before its key and size are checked.
    app.add_route("/v1/chat/completions", api.chat, ["POST"])
    app.add_route("/v1/completions", api.complete, ["POST"])
    app.add_route("/v1/models", api.list_models)
    app.add_route("/v1/models/{name:path}", api.get_model)
    app.add_route("/health", api.ready)
    app.add_route("/health/ready", api.ready)
    app.add_route("/health/live", api.live)
    for kind in (JackstayError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _report)
    return app


class _Endpoints:
    def __init__(
        self, transport: Transport, model_names: Sequence[str], api_key: str | None
    ) -> None:
        self._transport = transport
        self._model = model_names[0]
        self._model_names = {name.lower() for name in (*model_names, *_NAMES_OF_ANY_MODEL)}
        self._api_key = api_key
        self._started = int(time.time())

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        inputs = body.to_wire()
        if toolbox := Toolbox.of(body):
            await asyncio.to_thread(toolbox.check_schemas)
            turns = [ToolTurn(self._transport, inputs, toolbox, index) for index in range(body.n)]
            deltas = merge([turn.deltas() for turn in turns])
        else:
            deltas = generate(self._transport, inputs)
        return ReplyResponse(ChatReply(body, self._model, deltas), body.stream)

    async def complete(self, request: Request) -> Response:
        body = await self._read(request, CompletionBody)
        prompts = enumerate(body.to_wire())
        deltas = merge([generate(self._transport, inputs, at * body.n) for at, inputs in prompts])
        return ReplyResponse(TextReply(body, self._model, deltas), body.stream)

    async def list_models(self, request: Request) -> Response:
        self._check_key(request)
        return json_response({"object": "list", "data": [self._model_object()]})

    async def get_model(self, request: Request) -> Response:
        self._check_key(request)
        self._check_model(request.path_params["name"])
        return json_response(self._model_object())

    async def ready(self, _: Request) -> Response:
        if not await self._transport.is_ready():
            raise UnavailableError("the model is not ready")
        return json_response({"status": "ready"})

    async def live(self, _: Request) -> Response:
        return json_response({"status": "live"})

    def _model_object(self) -> Json:
        return {
            "id": self._model,
            "object": "model",
            "created": self._started,
            "owned_by": "jackstay",
        }

    def _check_key(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get(KEY_HEADER, "").partition(" ")
        is_right = hmac.compare_digest(key.strip().encode(), self._api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise AuthenticationError("send the server's API key as 'Authorization: Bearer KEY'")

    def _check_model(self, name: str | None) -> None:
        if name and name.lower() not in self._model_names:
            raise NotFoundError(f"this server has the model {self._model!r}, not {name[:200]!r}")

    async def _read(self, request: Request, kind: type[AnyBody]) -> AnyBody:
        self._check_key(request)
        data = await _receive(request)
        is_small = len(data) <= _MAX_INLINE_BYTES
        body = kind.read(data) if is_small else await asyncio.to_thread(kind.read, data)
        self._check_model(body.model)
        return body


async def _receive(request: Request) -> bytes:
    num_declared = int(request.headers.get("content-length", 0))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if max(num_declared, len(body)) > MAX_BODY_BYTES:
            raise TooLargeError(f"a request body may be at most {MAX_BODY_BYTES >> 20} MiB")
    return bytes(body)


async def _report(request: Request, error: Exception) -> Response:
    if isinstance(error, JackstayError):
        return json_response(error_object(error), error.http_status)
    if isinstance(error, HTTPException):
        refusal = RequestError(f"{error.detail}: {request.method} {request.url.path}")
        return json_response(error_object(refusal), error.status_code)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    return json_response(error_object(ServerError("the server failed; its log says why")), 500)
