"""The outputs of one request or several, as one stream of a reply's choices."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from jackstay.client.transports import Transport
from jackstay.types import Output, Request

Outputs = AsyncGenerator[list[Output]]
"""Each one's `sequence_index` is that of its choice."""


def generate(transport: Transport, requests: list[Request]) -> Outputs:
    """Run requests that have equally many sequences at once. The first failure ends them all."""
    if len(requests) == 1:
        return transport.send(requests[0])
    return _merge([_renumber(transport, request, at) for at, request in enumerate(requests)])


async def _renumber(transport: Transport, request: Request, position: int) -> Outputs:
    async with aclosing(transport.send(request)) as responses:
        async for outputs in responses:
            for output in outputs:
                output.sequence_index += position * request.num_sequences
            yield outputs


async def _merge(streams: list[Outputs]) -> Outputs:
    waiting = {asyncio.ensure_future(anext(stream, None)): stream for stream in streams}
    try:
        while waiting:
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for step in done:
                stream = waiting.pop(step)
                if (outputs := step.result()) is not None:
                    waiting[asyncio.ensure_future(anext(stream, None))] = stream
                    yield outputs
    finally:
        for step in waiting:
            step.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
