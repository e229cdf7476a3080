"""Replies and errors as HTTP: one JSON object, or server-sent events."""

from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jackstay.errors import JackstayError, RequestError
from jackstay.frontends.http import (
    CancellableResponse,
    json_response,
    send_events,
    start_events,
)
from jackstay.frontends.openai.fields import error_object
from jackstay.frontends.openai.replies import Reply


class NotFoundError(RequestError):
    code = "model_not_found"
    http_status = 404


def error_response(error: JackstayError) -> Response:
    return json_response(error_object(error), error.http_status)


class ReplyResponse(CancellableResponse):
    """Generates a reply while sending it, and cancels that when the client leaves.

    Nothing is sent until Triton has answered, so a refusal has its status even in a stream.
    """

    def __init__(self, reply: Reply, is_streamed: bool) -> None:
        super().__init__()
        self._reply = reply
        self._write = self._write_events if is_streamed else self._write_whole

    async def write(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._write(scope, receive, send)

    async def _write_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await json_response(await self._reply.whole())(scope, receive, send)

    async def _write_events(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_named = self._reply.names_events
        async with aclosing(self._reply.events()) as groups:
            events = await anext(groups)
            await start_events(send)
            try:
                await send_events(send, events, is_named)
                async for events in groups:
                    await send_events(send, events, is_named)
            except JackstayError as error:
                await send_events(send, [self._reply.error_event(error)], is_named)
        await send({"type": "http.response.body", "body": b"" if is_named else b"data: [DONE]\n\n"})
