"""The client. `Client` is a thin layer over this one."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from tenacity import (
    AsyncRetrying,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from jackstay.client.concurrency import DEFAULT_CONCURRENCY, for_each
from jackstay.client.outputs import read_output
from jackstay.client.replies import AsyncStream, Reply
from jackstay.client.requests import Options, Prompt, build_request
from jackstay.client.transports import open_transport
from jackstay.errors import JackstayError, RequestError, UnavailableError
from jackstay.guides import Guide
from jackstay.types import Output, Request

if TYPE_CHECKING:
    # Unlike `type`, it covers Literal. mypy reads it only outside a union, hence the overloads.
    from typing_extensions import TypeForm

T = TypeVar("T")

DEFAULT_TIMEOUT_S = 600
DEFAULT_MAX_RETRIES = 3


class AsyncClient:
    """Typed values from a jackstay server, or from any OpenAI-compatible one.

    Each method's `output` is a Pydantic model, dataclass, Enum, Literal, another type that
    Pydantic knows, or a `Guide`. Without one, the reply is free text.

    Args:
        url: `grpc://` or `http://` for Triton, `grpcs://` or `https://` with TLS, or a URL that
            ends in `/v1`. Default: `JACKSTAY_URL`, or `grpc://localhost:8001`.
        api_key: Default: `JACKSTAY_API_KEY`, or the content of `JACKSTAY_API_KEY_FILE`.
        model: Needed only where a `/v1` server lists several.
        ca_file: Certificates to trust. Default: `SSL_CERT_FILE`, or the public authorities.
        timeout_s: For each attempt at a request.
        max_retries: Further attempts while the server is unreachable or full.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        model: str | None = None,
        ca_file: str | Path | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        max_retries: int = DEFAULT_MAX_RETRIES,
    ) -> None:
        self._transport = open_transport(url, api_key, model=model, ca_file=ca_file)
        self._defaults = Options(timeout_s=timeout_s)
        self._retrying = AsyncRetrying(
            retry=retry_if_exception_type(UnavailableError),
            stop=stop_after_attempt(1 + max_retries),
            wait=wait_exponential(multiplier=0.25, max=8) + wait_random(0, 0.25),
            reraise=True,
        )

    @overload
    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> str: ...
    @overload
    async def generate(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[Options]
    ) -> T: ...
    @overload
    async def generate(
        self, prompt: Prompt, output: Guide | None, **options: Unpack[Options]
    ) -> Any: ...
    async def generate(self, prompt: Prompt, output: Any = str, **options: Unpack[Options]) -> Any:
        """The answer to `prompt`, as a value of type `output`."""
        return (await self.reply(prompt, output, **options)).value

    @overload
    async def reply(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[Options]
    ) -> Reply[T]: ...
    @overload
    async def reply(
        self, prompt: Prompt, output: Guide | None = None, **options: Unpack[Options]
    ) -> Reply[Any]: ...
    async def reply(
        self, prompt: Prompt, output: Any = None, **options: Unpack[Options]
    ) -> Reply[Any]:
        """Like `generate`, with the text, the reasoning and the token counts beside the value."""
        wanted = read_output(output)
        request = build_request(prompt, wanted.guide, self._defaults | options)
        return Reply.join(await self._retrying.copy()(self._collect, request), wanted)

    @overload
    def stream(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[Options]
    ) -> AsyncStream[T]: ...
    @overload
    def stream(
        self, prompt: Prompt, output: Guide | None = None, **options: Unpack[Options]
    ) -> AsyncStream[Any]: ...
    def stream(
        self, prompt: Prompt, output: Any = None, **options: Unpack[Options]
    ) -> AsyncStream[Any]:
        """The reply's text as it is generated. It is tried again only until the first arrives."""
        wanted = read_output(output)
        request = build_request(prompt, wanted.guide, self._defaults | options, stream=True)
        return AsyncStream(self._responses(request), wanted)

    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: TypeForm[T],
        *,
        concurrency: int = ...,
        return_exceptions: Literal[False] = False,
        **options: Unpack[Options],
    ) -> list[T]: ...
    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: TypeForm[T],
        *,
        concurrency: int = ...,
        return_exceptions: bool,
        **options: Unpack[Options],
    ) -> list[T | JackstayError]: ...
    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: Guide | None = None,
        *,
        concurrency: int = ...,
        return_exceptions: bool = ...,
        **options: Unpack[Options],
    ) -> list[Any]: ...
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: Any = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        return_exceptions: bool = False,
        **options: Unpack[Options],
    ) -> list[Any]:
        """A value for each prompt, in order, with `concurrency` requests in flight.

        The first error cancels the rest, unless `return_exceptions` puts errors in the list.
        """
        if isinstance(prompts, str):
            raise RequestError("generate_many takes a list of prompts; see generate")
        values: dict[int, Any] = {}

        async def answer(numbered: tuple[int, Prompt]) -> None:
            index, prompt = numbered
            try:
                values[index] = await self.generate(prompt, output, **options)
            except JackstayError as error:
                if not return_exceptions:
                    error.add_note(f"in prompt {index}")
                    raise
                values[index] = error

        await for_each(enumerate(prompts), answer, concurrency)
        return [values[index] for index in range(len(values))]

    async def is_ready(self) -> bool:
        return await self._transport.is_ready()

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _collect(self, request: Request) -> list[Output]:
        return [piece async for pieces in self._transport.send(request) for piece in pieces]

    async def _responses(self, request: Request) -> AsyncGenerator[list[Output], None]:
        async for attempt in self._retrying.copy():
            with attempt:
                responses = self._transport.send(request)
                first = await anext(responses)
        async with aclosing(responses):
            yield first
            async for pieces in responses:
                yield pieces
