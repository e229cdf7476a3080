"""One event loop on a thread of its own, which runs the async client for callers that block.

The caller's thread may therefore have a running loop, as in a notebook, or be one of many.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_starting = threading.Lock()


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _get_loop())


def run(work: Coroutine[Any, Any, T]) -> T:
    """Wait for `work`. Ctrl-C cancels it.

    It waits on plain queues, since a `Future` is not safe against an interrupt at any moment.
    """
    tasks: list[asyncio.Task[T]] = []
    done: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
    unwound: SimpleQueue[object] = SimpleQueue()

    def start() -> None:
        tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(done.put)

    def cancel() -> None:
        if tasks:
            tasks[0].cancel()
            tasks[0].add_done_callback(unwound.put)
        else:
            work.close()
            unwound.put(None)

    try:
        _get_loop().call_soon_threadsafe(start)
        return done.get().result()
    except KeyboardInterrupt:
        _get_loop().call_soon_threadsafe(cancel)
        unwound.get()  # So that the caller can close what it was using.
        raise


def _get_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _loop_of(os.getpid())


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """A forked child inherits the parent's loop but not its thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jackstay-client", daemon=True).start()
    return loop
