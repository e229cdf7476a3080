"""The client. `Client` is a thin layer over this one."""

from __future__ import annotations

import math
import secrets
from collections.abc import AsyncGenerator, Iterable, Sized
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
from jackstay.client.progress import progress_bar
from jackstay.client.replies import AsyncStream, Reply
from jackstay.client.requests import Options, Prompt, ToolOptions, as_messages, build_request
from jackstay.client.seeds import derive_seed
from jackstay.client.tools import answer_call
from jackstay.client.transports import Transport, open_transport
from jackstay.errors import JackstayError, RequestError, UnavailableError
from jackstay.guides import Guide
from jackstay.types import Output, Request

if TYPE_CHECKING:
    # Unlike `type`, it covers Literal. mypy reads it only outside a union, hence the overloads.
    from typing_extensions import TypeForm

T = TypeVar("T")

DEFAULT_TIMEOUT_S = 600
DEFAULT_MAX_RETRIES = 3
MAX_TOOL_ROUNDS = 8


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

    shows_progress = False
    """The default of `progress`."""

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
        transport = open_transport(url, api_key, model=model, ca_file=ca_file)
        self._attach(transport, timeout_s, max_retries)

    def _attach(
        self, transport: Transport, timeout_s: float, max_retries: int = DEFAULT_MAX_RETRIES
    ) -> None:
        self.transport = transport
        # With it this client's requests share the cache with each other, and with no one else's.
        self._cache_salt = secrets.token_urlsafe(16)
        self._defaults = ToolOptions(timeout_s=timeout_s)
        self._retrying = AsyncRetrying(
            retry=retry_if_exception_type(UnavailableError),
            stop=stop_after_attempt(1 + max_retries),
            wait=wait_exponential(multiplier=0.25, max=8) + wait_random(0, 0.25),
            reraise=True,
        )

    @overload
    async def generate(self, prompt: Prompt, **options: Unpack[ToolOptions]) -> str: ...
    @overload
    async def generate(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[ToolOptions]
    ) -> T: ...
    @overload
    async def generate(
        self, prompt: Prompt, output: Guide | None, **options: Unpack[ToolOptions]
    ) -> Any: ...
    @overload
    async def generate(
        self, prompt: Prompt, output: TypeForm[T], *, n: int, **options: Unpack[ToolOptions]
    ) -> list[T]: ...
    @overload
    async def generate(
        self, prompt: Prompt, output: Guide | None = None, *, n: int, **options: Unpack[ToolOptions]
    ) -> list[Any]: ...
    async def generate(
        self,
        prompt: Prompt,
        output: Any = str,
        *,
        n: int | None = None,
        **options: Unpack[ToolOptions],
    ) -> Any:
        """The answer to `prompt`, as a value of type `output`. With `n`, a list of so many.

        Functions in `tools` are run as the model calls them, until it answers.
        """
        if options.get("tools"):
            if n is not None:
                raise RequestError("generate takes either n or tools; reply takes both")
            return await self._run_tools(prompt, output, options)
        if n is None:
            return (await self.reply(prompt, output, **options)).value
        return [reply.value for reply in await self.reply(prompt, output, n=n, **options)]

    @overload
    async def reply(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[ToolOptions]
    ) -> Reply[T]: ...
    @overload
    async def reply(
        self, prompt: Prompt, output: Guide | None = None, **options: Unpack[ToolOptions]
    ) -> Reply[Any]: ...
    @overload
    async def reply(
        self, prompt: Prompt, output: TypeForm[T], *, n: int, **options: Unpack[ToolOptions]
    ) -> list[Reply[T]]: ...
    @overload
    async def reply(
        self, prompt: Prompt, output: Guide | None = None, *, n: int, **options: Unpack[ToolOptions]
    ) -> list[Reply[Any]]: ...
    async def reply(
        self,
        prompt: Prompt,
        output: Any = None,
        *,
        n: int | None = None,
        **options: Unpack[ToolOptions],
    ) -> Any:
        """Like `generate`, with the text, the reasoning and the token counts beside the value."""
        wanted = read_output(output)
        options = self._defaults | options
        request = build_request(prompt, wanted.guide, options, num_return_sequences=n)
        tools = options.get("tools", ())
        sequences = await self._fetch(request)
        replies: list[Reply[Any]] = [
            Reply.join(outputs, wanted, request, tools) for outputs in sequences
        ]
        return replies[0] if n is None else replies

    async def score(
        self, prompt: Prompt, options: Iterable[str], **settings: Unpack[Options]
    ) -> dict[str, float]:
        """The probability that the model answers with each whole option. They add up to 1."""
        texts = [] if isinstance(options, str) else list(dict.fromkeys(options))
        if not texts:
            raise RequestError("score takes a list of one or more options")
        request = build_request(prompt, None, self._defaults | settings, score_options=texts)
        sequences = await self._fetch(request)
        logprobs = [outputs[-1].cum_log_probs for outputs in sequences]
        best = max(logprobs)
        weights = [math.exp(logprob - best) for logprob in logprobs]
        total = sum(weights)
        return {text: weight / total for text, weight in zip(texts, weights, strict=True)}

    @overload
    def stream(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[ToolOptions]
    ) -> AsyncStream[T]: ...
    @overload
    def stream(
        self, prompt: Prompt, output: Guide | None = None, **options: Unpack[ToolOptions]
    ) -> AsyncStream[Any]: ...
    def stream(
        self, prompt: Prompt, output: Any = None, **options: Unpack[ToolOptions]
    ) -> AsyncStream[Any]:
        """The reply's text as it is generated. It is tried again only until the first arrives."""
        wanted = read_output(output)
        request = build_request(prompt, wanted.guide, self._defaults | options, stream=True)
        return AsyncStream(self._responses(request), wanted, request, options.get("tools", ()))

    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: TypeForm[T],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ToolOptions],
    ) -> list[T]: ...
    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: TypeForm[T],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool,
        **options: Unpack[ToolOptions],
    ) -> list[T | JackstayError]: ...
    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: Guide | None = None,
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool = ...,
        **options: Unpack[ToolOptions],
    ) -> list[Any]: ...
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: Any = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[ToolOptions],
    ) -> list[Any]:
        """A value for each prompt, in order, with `concurrency` requests in flight.

        The first error cancels the rest, unless `return_exceptions` puts errors in the list.
        `progress` shows a bar once the list has taken a few seconds.
        """
        if isinstance(prompts, str):
            raise RequestError("generate_many takes a list of prompts; see generate")
        values: dict[int, Any] = {}

        async def answer(numbered: tuple[int, Prompt]) -> None:
            index, prompt = numbered
            try:
                values[index] = await self.generate(prompt, output, **derive_seed(options, index))
            except JackstayError as error:
                if not return_exceptions:
                    error.add_note(f"in prompt {index}")
                    raise
                values[index] = error
            bar.update()

        total = len(prompts) if isinstance(prompts, Sized) else None
        is_shown = self.shows_progress if progress is None else progress
        with progress_bar(total, "prompts", is_shown) as bar:
            await for_each(enumerate(prompts), answer, concurrency)
        return [values[index] for index in range(len(values))]

    async def is_ready(self) -> bool:
        return await self.transport.is_ready()

    async def aclose(self) -> None:
        await self.transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run_tools(self, prompt: Prompt, output: Any, options: ToolOptions) -> Any:
        """`tool_choice` is about the first turn. After the last round the model has to answer."""
        if not all(map(callable, options["tools"])):
            raise RequestError("generate runs its tools, so each must be a function; see reply")
        messages = as_messages(prompt)
        num_rounds = 0
        while (reply := await self.reply(messages, output, **options)).tool_calls:
            num_rounds += 1
            messages += [reply.message, *[await answer_call(call) for call in reply.tool_calls]]
            options = options | {"tool_choice": "auto" if num_rounds < MAX_TOOL_ROUNDS else "none"}
        return reply.value

    async def _send(self, request: Request) -> AsyncGenerator[list[Output], None]:
        if request.cache_salt is None and await self.transport.takes("cache_salt"):
            request.cache_salt = self._cache_salt
        return self.transport.send(request)

    async def _fetch(self, request: Request) -> list[list[Output]]:
        """The outputs of each sequence."""
        return await self._retrying.copy()(self._collect, request)

    async def _collect(self, request: Request) -> list[list[Output]]:
        sequences: list[list[Output]] = [[] for _ in range(request.num_sequences)]
        async for outputs in await self._send(request):
            for output in outputs:
                sequences[output.sequence_index].append(output)
        return sequences

    async def _responses(self, request: Request) -> AsyncGenerator[list[Output], None]:
        async for attempt in self._retrying.copy():
            with attempt:
                responses = await self._send(request)
                first = await anext(responses)
        async with aclosing(responses):
            yield first
            async for outputs in responses:
                yield outputs
