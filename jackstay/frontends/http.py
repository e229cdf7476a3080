"""What the HTTP APIs share: JSON, server-sent events, and a client that leaves early."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

Json = dict[str, Any]
_Parsed = TypeVar("_Parsed")

_MAX_INLINE_BYTES = 2**16
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


async def parse_body(request: Request, parse: Callable[[bytes], _Parsed]) -> _Parsed:
    """A large body is parsed in a thread, so that it does not hold up the streams of others."""
    body = await request.body()
    return parse(body) if len(body) <= _MAX_INLINE_BYTES else await asyncio.to_thread(parse, body)


def json_response(content: Json, status: int = 200) -> Response:
    return Response(to_json(content), status, _ERROR_HEADERS.get(status), "application/json")


async def start_events(send: Send, status: int = 200) -> None:
    extra = [(k.encode(), v.encode()) for k, v in _ERROR_HEADERS.get(status, {}).items()]
    await send({"type": "http.response.start", "status": status, "headers": _EVENT_HEADERS + extra})


async def send_events(send: Send, events: list[Json], is_named: bool = False) -> None:
    """With `is_named`, each event is named after its `type`."""

    def spell(event: Json) -> bytes:
        name = b"event: %s\n" % event["type"].encode() if is_named else b""
        return b"%sdata: %s\n\n" % (name, to_json(event))

    body = b"".join(map(spell, events))
    await send({"type": "http.response.body", "body": body, "more_body": True})


class CancellableResponse(Response, ABC):
    """Does its work while it is being sent, and cancels that work when the client leaves."""

    @abstractmethod
    async def write(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.ensure_future(self.write(scope, receive, send))
        leaving = asyncio.ensure_future(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([writing, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            writing.cancel()
        (writing if writing.done() else leaving).result()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
