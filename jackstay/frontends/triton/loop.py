"""An event loop on a thread of its own, so that a model's `execute` waits for no reply."""

import asyncio
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import triton_python_backend_utils as pb_utils

from jackstay.frontends.triton.call import Call

_Result = TypeVar("_Result")

_CATCH_UP_TURNS = 3
_GATHER_S = 0.002


class LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: _report(context.get("exception")))
        self._thread = threading.Thread(target=self.loop.run_forever, name="requests", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def hand_over(self, start: Callable[[list[Call]], None], calls: list[Call]) -> None:
        """Start calls on the loop at once, but return only after it has caught up with its work.

        Meanwhile Triton gathers the next requests into one batch, which costs far less than
        passing them on singly.
        """
        caught_up = threading.Event()

        def count_down(num_turns: int) -> None:
            if num_turns:
                self.loop.call_soon(count_down, num_turns - 1)
            else:
                caught_up.set()

        self.loop.call_soon_threadsafe(start, calls)
        self.loop.call_soon_threadsafe(count_down, _CATCH_UP_TURNS)
        caught_up.wait()
        time.sleep(_GATHER_S)

    def close(self) -> None:
        self.run(_cancel_other_tasks())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()


def log_fault(error: BaseException) -> None:
    """Log the stack but not the message, which may quote a prompt."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    pb_utils.Logger.log_error(f"Unexpected {type(error).__name__}:\n{stack}")


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _report(error: BaseException | None) -> None:
    if isinstance(error, Exception):  # Tasks that are cancelled at shutdown come here too.
        log_fault(error)
