"""The routes of the OpenAI API. The gateway has checked each request's key and size."""

import time
from collections.abc import Mapping, Sequence
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jackstay import types
from jackstay.client.transports import Transport
from jackstay.errors import (
    JackstayError,
    RequestError,
    ServerError,
    UnavailableError,
)
from jackstay.frontends.http import Json, json_response, parse_body
from jackstay.frontends.openai.bodies import ModelBody
from jackstay.frontends.openai.chat import ChatBody, ChatReply
from jackstay.frontends.openai.completions import CompletionBody, TextReply
from jackstay.frontends.openai.fields import error_object
from jackstay.frontends.openai.responses.body import ResponseBody
from jackstay.frontends.openai.responses.reply import ResponseReply
from jackstay.frontends.openai.sending import NotFoundError, ReplyResponse, error_response
from jackstay.frontends.openai.streams import generate
from jackstay.frontends.openai.tokenizing import DetokenizeBody, TokenizeBody

_NAMES_OF_ANY_MODEL = ("default", *types.MODEL_NAMES)
"""What code written for SGLang, or for Triton, calls a server's one model."""

AnyBody = TypeVar("AnyBody", bound=ModelBody)


def create_app(transports: Mapping[str, Transport], model_names: Sequence[str]) -> FastAPI:
    """`transports` are by tenant. The first of `model_names` is listed; a request may use any."""
    app = FastAPI(openapi_url=None)
    api = _Endpoints(transports, model_names)
    # Plain routes: FastAPI's own would parse each body on the event loop.
    app.add_route("/v1/chat/completions", api.chat, ["POST"])
    app.add_route("/v1/completions", api.complete, ["POST"])
    app.add_route("/v1/responses", api.respond, ["POST"])
    for prefix in ("", "/v1"):
        app.add_route(f"{prefix}/tokenize", api.tokenize, ["POST"])
        app.add_route(f"{prefix}/detokenize", api.detokenize, ["POST"])
    app.add_route("/v1/models", api.list_models)
    app.add_route("/v1/models/{name:path}", api.get_model)
    app.add_route("/health", api.ready)
    app.add_route("/health/ready", api.ready)
    app.add_route("/health/live", api.live)
    for kind in (JackstayError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _report)
    return app


class _Endpoints:
    def __init__(self, transports: Mapping[str, Transport], model_names: Sequence[str]) -> None:
        self._transports = transports
        self._model = model_names[0]
        self._model_names = {name.lower() for name in (*model_names, *_NAMES_OF_ANY_MODEL)}
        self._started = int(time.time())

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        outputs = generate(self._transport(request), [body.to_request()])
        return ReplyResponse(ChatReply(body, self._model, outputs), body.stream)

    async def complete(self, request: Request) -> Response:
        body = await self._read(request, CompletionBody)
        outputs = generate(self._transport(request), body.to_requests())
        return ReplyResponse(TextReply(body, self._model, outputs), body.stream)

    async def respond(self, request: Request) -> Response:
        body = await self._read(request, ResponseBody)
        outputs = generate(self._transport(request), [body.to_request()])
        return ReplyResponse(ResponseReply(body, self._model, outputs), body.stream)

    async def tokenize(self, request: Request) -> Response:
        body = await self._read(request, TokenizeBody)
        return json_response(await body.answer(self._transport(request)))

    async def detokenize(self, request: Request) -> Response:
        body = await self._read(request, DetokenizeBody)
        return json_response(await body.answer(self._transport(request)))

    async def list_models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._model_object()]})

    async def get_model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return json_response(self._model_object())

    async def ready(self, request: Request) -> Response:
        if not await self._transport(request).is_ready():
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

    def _transport(self, request: Request) -> Transport:
        return self._transports[request.scope["tenant"]]

    def _check_model(self, name: str | None) -> None:
        if name and name.lower() not in self._model_names:
            raise NotFoundError(f"this server has the model {self._model!r}, not {name[:200]!r}")

    async def _read(self, request: Request, kind: type[AnyBody]) -> AnyBody:
        body = await parse_body(request, kind.read)
        self._check_model(body.model)
        return body


async def _report(request: Request, error: Exception) -> Response:
    if isinstance(error, JackstayError):
        return error_response(error)
    if isinstance(error, HTTPException):
        refusal = RequestError(f"{error.detail}: {request.method} {request.url.path}")
        return json_response(error_object(refusal), error.status_code)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    return error_response(ServerError("the server failed; its log says why"))
