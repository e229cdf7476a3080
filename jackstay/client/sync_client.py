"""The client for code that blocks."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from jackstay.client import background
from jackstay.client.async_client import DEFAULT_MAX_RETRIES, DEFAULT_TIMEOUT_S, AsyncClient, T
from jackstay.client.concurrency import DEFAULT_CONCURRENCY
from jackstay.client.replies import Reply, Stream
from jackstay.client.requests import Options, Prompt
from jackstay.errors import JackstayError
from jackstay.guides import Guide

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class Client:
    """`AsyncClient`, which see, without `await`. Threads may share one, and notebooks can use it.

    >>> Client().generate("Is Paris in France?", Literal["yes", "no"])
    'yes'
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
        self.aio = AsyncClient(
            url,
            api_key=api_key,
            model=model,
            ca_file=ca_file,
            timeout_s=timeout_s,
            max_retries=max_retries,
        )
        """Runs on the `background` loop, and must not be awaited on another."""

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> str: ...
    @overload
    def generate(self, prompt: Prompt, output: TypeForm[T], **options: Unpack[Options]) -> T: ...
    @overload
    def generate(self, prompt: Prompt, output: Guide | None, **options: Unpack[Options]) -> Any: ...
    def generate(self, prompt: Prompt, output: Any = str, **options: Unpack[Options]) -> Any:
        """The answer to `prompt`, as a value of type `output`."""
        return self.reply(prompt, output, **options).value

    @overload
    def reply(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[Options]
    ) -> Reply[T]: ...
    @overload
    def reply(
        self, prompt: Prompt, output: Guide | None = None, **options: Unpack[Options]
    ) -> Reply[Any]: ...
    def reply(self, prompt: Prompt, output: Any = None, **options: Unpack[Options]) -> Reply[Any]:
        """Like `generate`, with the text, the reasoning and the token counts beside the value."""
        return background.run(self.aio.reply(prompt, output, **options))

    @overload
    def stream(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[Options]
    ) -> Stream[T]: ...
    @overload
    def stream(
        self, prompt: Prompt, output: Guide | None = None, **options: Unpack[Options]
    ) -> Stream[Any]: ...
    def stream(self, prompt: Prompt, output: Any = None, **options: Unpack[Options]) -> Stream[Any]:
        """The reply's text as it is generated."""
        return Stream(self.aio.stream(prompt, output, **options))

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: TypeForm[T],
        *,
        concurrency: int = ...,
        return_exceptions: Literal[False] = False,
        **options: Unpack[Options],
    ) -> list[T]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: TypeForm[T],
        *,
        concurrency: int = ...,
        return_exceptions: bool,
        **options: Unpack[Options],
    ) -> list[T | JackstayError]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: Guide | None = None,
        *,
        concurrency: int = ...,
        return_exceptions: bool = ...,
        **options: Unpack[Options],
    ) -> list[Any]: ...
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: Any = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        return_exceptions: bool = False,
        **options: Unpack[Options],
    ) -> list[Any]:
        """A value for each prompt, in order, with `concurrency` requests in flight."""
        # Drawn on the caller's thread: a generator may be tied to it, or use this client itself.
        listed = prompts if isinstance(prompts, str) else list(prompts)
        work = self.aio.generate_many(
            listed, output, concurrency=concurrency, return_exceptions=return_exceptions, **options
        )
        return background.run(work)

    def is_ready(self) -> bool:
        return background.run(self.aio.is_ready())

    def close(self) -> None:
        background.run(self.aio.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
