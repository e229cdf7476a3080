"""HTTP for the two transports that speak it: connections, server-sent events and error statuses."""

import asyncio
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx

from jackstay import errors
from jackstay.client.access import KEY_HEADER, bearer
from jackstay.client.transports.base import PROBE_TIMEOUT_S, key_refused, unreachable
from jackstay.client.transports.endpoint import Endpoint
from jackstay.client.transports.triton import read_error

_CONNECT_TIMEOUT_S = 20
_MAX_QUOTED_CHARS = 2000


class HttpSession:
    """Keeps one httpx client per connection: httpx's own pool rescans all of them on each event."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._headers = {"content-type": "application/json"}
        if endpoint.api_key:
            self._headers[KEY_HEADER] = bearer(endpoint.api_key)
        self._tls = _tls_context(endpoint)
        self._idle: list[httpx.AsyncClient] = []
        self._loop: asyncio.AbstractEventLoop | None = None

    async def get(self, path: str) -> Any:
        async with self._request("GET", path, timeout=PROBE_TIMEOUT_S) as response:
            body = await response.aread()
            return self._parse(body) if body else None

    async def post(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """Yield the reply's JSON: each event of a stream, or else the one body."""
        try:
            content = json.dumps(body, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise errors.RequestError(f"the request cannot be sent: {error}") from None
        async with self._request("POST", path, content=content) as response:
            if not _is_event_stream(response):
                yield self._parse(await response.aread())
                return
            async for data in _event_data(response):
                if data != b"[DONE]":
                    yield self._parse(data)

    async def aclose(self) -> None:
        if self._loop is asyncio.get_running_loop():
            self._loop = None
            while self._idle:
                await self._idle.pop().aclose()

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._idle = loop, []  # A connection belongs to the loop that made it.
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            async with client.stream(method, self._endpoint.url + path, **options) as response:
                if not response.is_success:
                    raise await self._explain(response)
                yield response
        except httpx.RequestError as error:
            raise unreachable(self._endpoint, str(error) or type(error).__name__) from None
        finally:
            if self._loop is loop:
                self._idle.append(client)
            else:
                await client.aclose()

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers=self._headers,
            verify=self._tls,
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
            trust_env=not self._endpoint.is_loopback,
        )

    def _parse(self, data: bytes) -> dict[str, Any]:
        """A stream's status is fixed by its first event, so any event may hold an error."""
        try:
            document = json.loads(data)
        except ValueError:
            document = None
        if not isinstance(document, dict):
            raise errors.ServerError(f"{self._endpoint.url} sent no JSON object: {data[:200]!r}")
        if document.get("error") or document.get("object") == "error":
            raise _read_error(document, errors.ServerError)
        return document

    async def _explain(self, response: httpx.Response) -> errors.JackstayError:
        status = response.status_code
        body = (await response.aread()).decode(errors="replace").strip().removeprefix("data:")
        is_explained = status == 403 and errors.ForbiddenError.code in body
        if (status in (401, 403) and not is_explained) or "API is restricted" in body:
            return key_refused(self._endpoint)
        kind: type[errors.JackstayError] = errors.ServerError
        if status in (429, 502, 503):
            kind = errors.UnavailableError
        elif status in (408, 504):
            kind = errors.DeadlineError
        elif status in (400, 413, 422):
            kind = errors.RequestError
        if status != 404:  # There the URL is the likely mistake, so the message shows it.
            with suppress(ValueError, AttributeError):
                return _read_error(json.loads(body), kind)
        return kind(f"{response.url} answered {status}: {body[:_MAX_QUOTED_CHARS]}")


def _read_error(document: dict[str, Any], kind: type[errors.JackstayError]) -> errors.JackstayError:
    """Triton's `{"error": text}`, OpenAI's `{"error": {"message": text}}`, or the latter bare."""
    error = document.get("error") or document
    if isinstance(error, str):
        return read_error(error, kind)
    code, message = error.get("code"), error.get("message") or str(error)
    ours = errors.from_wire(f"[{code}] {message}")
    return ours if ours.code == code else kind(message)


def _tls_context(endpoint: Endpoint) -> ssl.SSLContext:
    if not endpoint.uses_tls:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Never used; spares loading certificates.
    try:
        if endpoint.ca_file:
            return ssl.create_default_context(cafile=endpoint.ca_file)
        return httpx.create_ssl_context()
    except ssl.SSLError as error:
        raise errors.SetupError(f"{endpoint.ca_file} holds no PEM certificate: {error}") from None


def _is_event_stream(response: httpx.Response) -> bool:
    return "text/event-stream" in response.headers.get("content-type", "")


async def _event_data(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's `aiter_lines` also splits at U+2028 and the like, which JSON strings may hold."""
    pending = bytearray()
    async for chunk in response.aiter_bytes():
        pending += chunk
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    yield bytes(line[5:].strip())
