"""The client for code that blocks."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from jackstay.client import background
from jackstay.client.async_client import DEFAULT_MAX_RETRIES, DEFAULT_TIMEOUT_S, AsyncClient, T
from jackstay.client.replies import Reply, Stream
from jackstay.client.requests import Options, Prompt, ToolOptions
from jackstay.errors import JackstayError
from jackstay.guides import Guide

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class Client:
    """`AsyncClient`, which see, without `await`. Threads may share one, and notebooks can use it.

    >>> Client().generate("What is the capital of Japan?", Literal["Oslo", "Tokyo"])
    'Tokyo'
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

    @staticmethod
    def around(aio: AsyncClient) -> Client:
        """The blocking form of an async client, which it takes over."""
        client = Client.__new__(Client)
        client.aio = aio
        return client

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[ToolOptions]) -> str: ...
    @overload
    def generate(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[ToolOptions]
    ) -> T: ...
    @overload
    def generate(
        self, prompt: Prompt, output: Guide | None, **options: Unpack[ToolOptions]
    ) -> Any: ...
    @overload
    def generate(
        self, prompt: Prompt, output: TypeForm[T], *, n: int, **options: Unpack[ToolOptions]
    ) -> list[T]: ...
    @overload
    def generate(
        self, prompt: Prompt, output: Guide | None = None, *, n: int, **options: Unpack[ToolOptions]
    ) -> list[Any]: ...
    def generate(self, prompt: Prompt, output: Any = str, **options: Any) -> Any:
        """The answer to `prompt`, as a value of type `output`. With `n`, a list of so many.

        Functions in `tools` are run as the model calls them, until it answers.
        """
        return background.run(self.aio.generate(prompt, output, **options))

    @overload
    def reply(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[ToolOptions]
    ) -> Reply[T]: ...
    @overload
    def reply(
        self, prompt: Prompt, output: Guide | None = None, **options: Unpack[ToolOptions]
    ) -> Reply[Any]: ...
    @overload
    def reply(
        self, prompt: Prompt, output: TypeForm[T], *, n: int, **options: Unpack[ToolOptions]
    ) -> list[Reply[T]]: ...
    @overload
    def reply(
        self, prompt: Prompt, output: Guide | None = None, *, n: int, **options: Unpack[ToolOptions]
    ) -> list[Reply[Any]]: ...
    def reply(self, prompt: Prompt, output: Any = None, **options: Any) -> Any:
        """Like `generate`, with the text, the reasoning and the token counts beside the value."""
        return background.run(self.aio.reply(prompt, output, **options))

    def score(
        self, prompt: Prompt, options: Iterable[str], **settings: Unpack[Options]
    ) -> dict[str, float]:
        """The probability that the model answers with each whole option. They add up to 1."""
        return background.run(self.aio.score(prompt, options, **settings))

    @overload
    def stream(
        self, prompt: Prompt, output: TypeForm[T], **options: Unpack[ToolOptions]
    ) -> Stream[T]: ...
    @overload
    def stream(
        self, prompt: Prompt, output: Guide | None = None, **options: Unpack[ToolOptions]
    ) -> Stream[Any]: ...
    def stream(
        self, prompt: Prompt, output: Any = None, **options: Unpack[ToolOptions]
    ) -> Stream[Any]:
        """The reply's text as it is generated."""
        return Stream(self.aio.stream(prompt, output, **options))

    @overload
    def generate_many(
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
    def generate_many(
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
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        output: Guide | None = None,
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool = ...,
        **options: Unpack[ToolOptions],
    ) -> list[Any]: ...
    def generate_many(
        self, prompts: Iterable[Prompt], output: Any = None, **options: Any
    ) -> list[Any]:
        """A value for each prompt, in order, with `concurrency` requests in flight."""
        # Drawn on the caller's thread: a generator may be tied to it, or use this client itself.
        listed = prompts if isinstance(prompts, str) else list(prompts)
        return background.run(self.aio.generate_many(listed, output, **options))

    def is_ready(self) -> bool:
        return background.run(self.aio.is_ready())

    def close(self) -> None:
        background.run(self.aio.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
