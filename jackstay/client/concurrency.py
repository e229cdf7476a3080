"""Keeping a fixed number of requests in flight."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from jackstay.core.tasks import run_together
from jackstay.errors import RequestError

Item = TypeVar("Item")

DEFAULT_CONCURRENCY = 64


async def for_each(
    items: Iterable[Item], handle: Callable[[Item], Awaitable[None]], concurrency: int
) -> None:
    """Draws an item only when there is room for it. The first error cancels the rest."""
    if concurrency < 1:
        raise RequestError("concurrency must be at least 1")
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await handle(item)
            # An item that fails before it is sent never yields to the loop by itself.
            await asyncio.sleep(0)

    await run_together([work() for _ in range(concurrency)])
