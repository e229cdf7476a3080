"""What is new in a reply's choices, before it is put into any of OpenAI's shapes."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from jackstay import types
from jackstay.client.transports import Transport


class Usage(NamedTuple):
    num_input_tokens: int
    num_cached_tokens: int
    num_output_tokens: int


class CallDelta(NamedTuple):
    position: int
    """Which of its choice's calls this is."""
    name: str
    arguments: str
    is_first: bool
    is_last: bool
    """The arguments are whole, and have passed the final check."""


@dataclass(slots=True)
class Delta:
    index: int
    text: str = ""
    reasoning: str = ""
    call: CallDelta | None = None
    finish_reason: str | None = None
    usage: Usage | None = None
    """Comes with `finish_reason`."""


Deltas = AsyncGenerator[list[Delta]]


async def generate(transport: Transport, request: types.Request, first_index: int = 0) -> Deltas:
    async with aclosing(transport.send(request)) as responses:
        async for pieces in responses:
            yield [_delta(piece, first_index) for piece in pieces]


def _delta(piece: types.Output, first_index: int) -> Delta:
    delta = Delta(first_index + piece.sequence_index, piece.text_output, piece.reasoning_output)
    if piece.finish_reason:
        delta.finish_reason = piece.finish_reason
        delta.usage = Usage(
            piece.num_input_tokens, piece.num_cached_tokens, piece.num_output_tokens
        )
    return delta


def merge(streams: list[Deltas]) -> Deltas:
    """Run the streams at once. The first failure ends them all."""
    return streams[0] if len(streams) == 1 else _merge(streams)


async def _merge(streams: list[Deltas]) -> Deltas:
    waiting = {asyncio.ensure_future(anext(stream, None)): stream for stream in streams}
    try:
        while waiting:
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for step in done:
                stream = waiting.pop(step)
                if (deltas := step.result()) is not None:
                    waiting[asyncio.ensure_future(anext(stream, None))] = stream
                    yield deltas
    finally:
        for step in waiting:
            step.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
