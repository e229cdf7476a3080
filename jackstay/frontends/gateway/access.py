"""Who is let in. An HTTP request is judged by its headers, before any of its body is read."""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jackstay.client.access import KEY_HEADER, is_loopback
from jackstay.errors import (
    AuthenticationError,
    ForbiddenError,
    JackstayError,
    TooLargeError,
    UnavailableError,
)
from jackstay.frontends.triton.drain import Drain

NO_TENANT = ""
"""Whoever calls a server that has no keys, or a route that needs none."""

_LIVENESS = re.compile(r"(/v2)?/health/live")
_READINESS = re.compile(r"/health|(/v2)?/health/ready|/v2/models/[^/]+(/versions/[0-9]+)?/ready")
_PORT = re.compile(r":[0-9]*$")
# Connecting to these also reaches a loopback server.
_UNSPECIFIED_HOSTS = ("0.0.0.0", "[::]")


class Keyring:
    """Gives each API key a tenant: a random name, which nobody can guess and so claim."""

    def __init__(self, keys: Iterable[str]) -> None:
        # Looked up by digest, so that the time of a lookup says nothing about a key.
        self._tenants = {_digest(key): secrets.token_hex(16) for key in keys}

    @property
    def has_keys(self) -> bool:
        return bool(self._tenants)

    @property
    def tenants(self) -> list[str]:
        return [NO_TENANT, *self._tenants.values()]

    def authenticate(self, authorization: str) -> str:
        """The tenant of the key in `Bearer KEY`."""
        if not self.has_keys:
            return NO_TENANT
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() == "bearer" and (tenant := self._tenants.get(_digest(key.strip()))):
            return tenant
        raise AuthenticationError(
            "Send one of the server's API keys as `Authorization: Bearer KEY`."
        )


@dataclass(frozen=True)
class AccessPolicy:
    keyring: Keyring
    drain: Drain
    max_body_bytes: int
    listens_on_loopback: bool
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()

    def guard(
        self, app: ASGIApp, refuse: Callable[[JackstayError], Response], is_public: bool = False
    ) -> ASGIApp:
        """`app` for those who are let in, with their tenant in `scope["tenant"]`.

        `refuse` words an error in the API's own way. A public app needs no key, and stays open
        while the server drains.
        """

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                scope["tenant"] = self._admit(scope, is_public)
            except JackstayError as error:
                await refuse(error)(scope, receive, send)
            else:
                await app(scope, self._limit_body(receive), send)

        if not self.allowed_origins:
            return guarded
        return CORSMiddleware(
            guarded, self.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    def _admit(self, scope: Scope, is_public: bool) -> str:
        headers = Headers(scope=scope)
        is_liveness = _LIVENESS.fullmatch(scope["path"])
        is_health = scope["method"] != "POST" and (
            is_liveness or _READINESS.fullmatch(scope["path"])
        )
        self._check_origin(headers)
        tenant = NO_TENANT
        if not is_health:
            self._check_host(headers)
        if not (is_health or is_public):
            tenant = self.keyring.authenticate(headers.get(KEY_HEADER, ""))
        self._check_size(int(headers.get("content-length", 0)))
        if not (is_liveness or is_public) and self.drain.has_begun:
            raise UnavailableError("The server is shutting down.")
        return tenant

    def _check_origin(self, headers: Headers) -> None:
        """Browsers name the page that made a request, and other clients send no Origin."""
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin is None or origin in self.allowed_origins:
            return
        # A page can point its own name at this server, so a matching Host alone proves nothing.
        if origin in (f"http://{host}", f"https://{host}") and self._is_own_name(host):
            return
        raise ForbiddenError(
            f"Pages from {origin[:200]!r} may not call this server. "
            "Its operator can list them in --allowed-origins."
        )

    def _check_host(self, headers: Headers) -> None:
        """Stops a page that has pointed its own name at loopback. A key would stop it too."""
        host = headers.get("host", "localhost")
        if self.listens_on_loopback and not self.keyring.has_keys and not self._is_own_name(host):
            raise ForbiddenError(
                f"This server does not answer to the name {host[:200]!r}. "
                "Its operator can list a proxy's name in --allowed-hosts."
            )

    def _is_own_name(self, host: str) -> bool:
        name = _PORT.sub("", host.lower())
        return is_loopback(name) or name in _UNSPECIFIED_HOSTS or name in self.allowed_hosts

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self.max_body_bytes:
            raise TooLargeError(
                f"A request's body may be at most {self.max_body_bytes >> 20} MiB (--max-body-mib)."
            )

    def _limit_body(self, receive: Receive) -> Receive:
        """For a body that is sent in chunks, and so does not declare its length."""
        num_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal num_bytes
            message = await receive()
            num_bytes += len(message.get("body", b""))
            self._check_size(num_bytes)
            return message

        return receive_within_limit


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
