"""What a client hands back: a whole reply, or a stream that ends in one."""

import math
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

from jackstay.client import background
from jackstay.client.confidence import find_field_confidence
from jackstay.client.outputs import OutputType, index_quotes, is_json
from jackstay.client.tools import Message, Tool, ToolCall, read_calls
from jackstay.types import FinishReason, Logprob, Output, Request, join_outputs

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Reply(Generic[T]):
    value: T
    """The text, parsed as the type that was asked for. None if calls came in place of that."""
    text: str
    reasoning: str
    """What the model thought before it answered."""
    finish_reason: FinishReason
    """Only free text can end in "length": a guided reply that is cut raises `TruncatedError`."""
    num_input_tokens: int
    num_output_tokens: int
    num_cached_tokens: int
    """Input tokens that the prefix cache spared."""
    num_forced_tokens: int
    """Output tokens that the guide left no choice about."""
    num_attempts: int
    quotes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By JSON pointer, where each quote first stands in its source: it is `source[start:end]`."""
    confidence: float | None = None
    """With `logprobs=True`: the probability of this text among those that the guide allows."""
    field_confidence: dict[str, float] | None = None
    """Likewise for each value of a JSON reply, by JSON pointer such as "/address/city"."""
    logprobs: list[Logprob] | None = field(default=None, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> Message:
        """The reply as the assistant's turn, with which to go on in a chat."""
        calls = [call.as_openai() for call in self.tool_calls]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}

    @classmethod
    def join(
        cls, outputs: list[Output], wanted: OutputType, request: Request, tools: Sequence[Tool] = ()
    ) -> Self:
        """From the outputs of one sequence."""
        whole = join_outputs(outputs)
        calls = read_calls(whole.tool_calls, tools)
        value: Any = None if calls and wanted.guide else wanted.parse(whole.text_output)
        reply = cls(
            value=value,
            text=whole.text_output,
            reasoning=whole.reasoning_output,
            finish_reason=whole.finish_reason or "stop",
            num_input_tokens=whole.num_input_tokens,
            num_output_tokens=whole.num_output_tokens,
            num_cached_tokens=whole.num_cached_tokens,
            num_forced_tokens=whole.num_forced_tokens,
            num_attempts=whole.num_attempts,
            quotes=index_quotes(whole.quotes),
            tool_calls=calls,
        )
        # A server that ignored the request for them must not seem certain.
        if calls or not request.return_log_probs or (whole.text_output and not whole.logprobs):
            return reply
        by_field = None
        if is_json(wanted.guide):
            by_field = find_field_confidence(reply.text, whole.logprobs)
        confidence = math.exp(whole.cum_log_probs)
        return replace(
            reply, confidence=confidence, field_confidence=by_field, logprobs=whole.logprobs
        )


class AsyncStream(Generic[T]):
    """Yields text as it comes. Only a stream that ends without an error satisfies its guide.

    Closing it, or dropping it, cancels the request.
    """

    def __init__(
        self,
        responses: AsyncGenerator[list[Output], None],
        wanted: OutputType,
        request: Request,
        tools: Sequence[Tool] = (),
    ) -> None:
        self._tools = tools
        self._responses = responses
        self._wanted = wanted
        self._request = request
        self._outputs: list[Output] = []
        self._reply: Reply[T] | None = None

    @property
    def reply(self) -> Reply[T]:
        """The whole reply, once the stream has been read to its end."""
        if self._reply is None:
            raise RuntimeError("the stream has not been read to a successful end")
        return self._reply

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        async for outputs in self._responses:
            self._outputs += outputs
            if text := "".join(output.text_output for output in outputs):
                return text
        if self._outputs and self._outputs[-1].finish_reason:
            self._reply = Reply.join(self._outputs, self._wanted, self._request, self._tools)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await self._responses.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Stream(Generic[T]):
    """An `AsyncStream` for code that blocks."""

    def __init__(self, stream: AsyncStream[T]) -> None:
        self._stream = stream

    @property
    def reply(self) -> Reply[T]:
        return self._stream.reply

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if (text := background.run(self._read())) is None:
            raise StopIteration
        return text

    async def _read(self) -> str | None:
        return await anext(self._stream, None)

    def close(self) -> None:
        background.run(self._stream.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
