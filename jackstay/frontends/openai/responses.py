"""Replies and errors as HTTP: JSON, server-sent events, and a client that leaves early."""

import asyncio
from contextlib import aclosing

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jackstay.errors import JackstayError, RequestError
from jackstay.frontends.openai.fields import FieldError
from jackstay.frontends.openai.replies import Json, Reply

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class NotFoundError(RequestError):
    code = "model_not_found"
    http_status = 404


class TooLargeError(RequestError):
    code = "request_too_large"
    http_status = 413


def json_response(content: Json, status: int = 200) -> Response:
    return Response(to_json(content), status, _ERROR_HEADERS.get(status), "application/json")


def error_object(error: JackstayError) -> Json:
    return {
        "error": {
            "message": str(error),
            "type": "invalid_request_error" if error.http_status < 500 else "server_error",
            "param": error.field if isinstance(error, FieldError) else None,
            "code": error.code,
        }
    }


class ReplyResponse(Response):
    """Generates a reply while sending it, and cancels that when the client leaves.

    Nothing is sent until Triton has answered, so a refusal has its status even in a stream.
    """

    def __init__(self, reply: Reply, is_streamed: bool) -> None:
        super().__init__()
        self._reply = reply
        self._write = self._write_events if is_streamed else self._write_whole

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.ensure_future(self._write(scope, receive, send))
        # The body has been read, so the only message left to receive is the disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([writing, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            writing.cancel()
        if writing.done():
            writing.result()

    async def _write_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await json_response(await self._reply.whole())(scope, receive, send)

    async def _write_events(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._reply.chunks()) as groups:
            chunks = await anext(groups)
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            try:
                await _send_events(send, chunks)
                async for chunks in groups:
                    await _send_events(send, chunks)
            except JackstayError as error:
                await _send_events(send, [error_object(error)])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _send_events(send: Send, events: list[Json]) -> None:
    body = b"".join(b"data: %s\n\n" % to_json(event) for event in events)
    await send({"type": "http.response.body", "body": body, "more_body": True})
