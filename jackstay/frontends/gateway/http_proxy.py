"""Passing an HTTP request on to one of Triton's private sockets, and its reply back."""

from contextlib import aclosing
from pathlib import Path

import httpx
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jackstay.client.access import KEY_HEADER
from jackstay.frontends.gateway.upstream import explain_no_answer
from jackstay.frontends.http import CancellableResponse, send_events
from jackstay.frontends.triton.drain import Drain

# These describe one connection, and each side of the proxy writes its own.
_HOP_HEADERS = {b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"expect", b"te"}
_WITHHELD_HEADERS = _HOP_HEADERS | {b"host", b"content-length", KEY_HEADER.encode()}


class HttpProxy:
    def __init__(self, socket: Path, drain: Drain) -> None:
        self._drain = drain
        self._triton = httpx.AsyncHTTPTransport(
            uds=str(socket),
            # An idle connection would keep Triton from shutting down.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=False,  # plain HTTP only; spares loading the certificates
        )

    def forward(self, request: Request, body: bytes = b"") -> Response:
        headers = [item for item in request.headers.raw if item[0] not in _WITHHELD_HEADERS]
        message = httpx.Request(
            request.method,
            "http://triton",
            headers=headers,
            content=body,
            # Sent as it came. In a URL, httpx would resolve `..` to a path that was never checked.
            extensions={"target": request.scope["raw_path"]},
        )
        return _ForwardedResponse(self._triton, message, self._drain)


class _ForwardedResponse(CancellableResponse):
    def __init__(
        self, triton: httpx.AsyncHTTPTransport, request: httpx.Request, drain: Drain
    ) -> None:
        super().__init__()
        self._triton = triton
        self._request = request
        self._drain = drain

    async def write(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = await self._triton.handle_async_request(self._request)
        except httpx.TransportError:
            raise explain_no_answer(self._drain) from None
        async with aclosing(reply):
            headers = [item for item in reply.headers.raw if item[0].lower() not in _HOP_HEADERS]
            start = {"type": "http.response.start", "status": reply.status_code, "headers": headers}
            await send(start)
            try:
                async for chunk in reply.aiter_raw():
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except httpx.TransportError:
                if "text/event-stream" not in reply.headers.get("content-type", ""):
                    return  # The connection then closes, which shows that the body is not whole.
                await send_events(send, [{"error": explain_no_answer(self._drain).to_wire()}])
        await send({"type": "http.response.body"})
