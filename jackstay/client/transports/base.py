"""What every transport promises: a deadline, and a reply that is whole or an error."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Self

from jackstay.client.transports.endpoint import Endpoint
from jackstay.errors import (
    AuthenticationError,
    DeadlineError,
    JackstayError,
    SetupError,
    UnavailableError,
)
from jackstay.types import Output, Request

PROBE_TIMEOUT_S = 5


class Transport(ABC):
    name: str
    """What messages call the other side."""

    async def send(self, request: Request) -> AsyncGenerator[list[Output], None]:
        """Yield each response's outputs. Closing the generator cancels the request.

        Ends without a `JackstayError` only if every sequence got its finish reason.
        """
        num_unfinished = request.num_sequences
        deadline = request.timeout_s and asyncio.get_running_loop().time() + request.timeout_s
        async with aclosing(self._exchange(request)) as responses:
            while True:
                try:  # Not around the `yield`, where it would interrupt the caller's own code.
                    async with asyncio.timeout_at(deadline):
                        outputs = await anext(responses, None)
                except TimeoutError:
                    message = f"{self.name} did not finish within {request.timeout_s:g} s"
                    raise DeadlineError(message) from None
                if outputs is None:
                    break
                num_unfinished -= sum(1 for output in outputs if output.finish_reason)
                yield outputs
        if num_unfinished > 0:
            raise UnavailableError(f"{self.name} stopped before its reply was finished")

    @abstractmethod
    def _exchange(self, request: Request) -> AsyncGenerator[list[Output], None]: ...

    async def takes(self, input_name: str) -> bool:
        """Whether the other side knows this field of a `Request`."""
        return True

    @abstractmethod
    async def is_ready(self) -> bool:
        """Whether the model can take requests now. A server that cannot be reached is not."""

    @abstractmethod
    async def aclose(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class RemoteTransport(Transport):
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.name = endpoint.url


def key_refused(endpoint: Endpoint) -> AuthenticationError:
    if endpoint.api_key:
        return AuthenticationError(f"{endpoint.url} did not accept the API key")
    return AuthenticationError(
        f"{endpoint.url} needs an API key: set JACKSTAY_API_KEY or JACKSTAY_API_KEY_FILE"
    )


def unreachable(endpoint: Endpoint, cause: str) -> JackstayError:
    if "CERTIFICATE_VERIFY_FAILED" in cause:  # OpenSSL's words, in gRPC as in Python.
        return SetupError(
            f"the certificate of {endpoint.url} is not trusted: "
            f"name its issuer's with --ca-file or SSL_CERT_FILE ({cause})"
        )
    return UnavailableError(f"no answer from {endpoint.url}; is the server running? ({cause})")
