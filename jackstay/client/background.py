"""One event loop on a thread of its own, which runs the async client for callers that block.

The caller's thread may therefore have a running loop, as in a notebook, or be one of many.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_starting = threading.Lock()


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:
        loop = _loop_of(os.getpid())
    return asyncio.run_coroutine_threadsafe(work, loop)


def run(work: Coroutine[Any, Any, T]) -> T:
    """Wait for `work`. Ctrl-C cancels it."""
    tasks: list[asyncio.Task[Any]] = []

    async def tracked() -> T:
        tasks.append(task := asyncio.create_task(work))
        return await task

    future = submit(tracked())
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        if tasks:  # Let it unwind, so that the caller can close what it was using.
            submit(asyncio.wait(tasks)).result()
        raise


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """A forked child inherits the parent's loop but not its thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jackstay-client", daemon=True).start()
    return loop
