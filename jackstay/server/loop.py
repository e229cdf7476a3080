"""An event loop on a thread of its own, so that a model's `execute` can return at once."""

import asyncio
import threading
import traceback
from collections.abc import Coroutine
from typing import Any, TypeVar

import triton_python_backend_utils as pb_utils

_Result = TypeVar("_Result")


class LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: _report(context.get("exception")))
        self._thread = threading.Thread(target=self.loop.run_forever, name="requests", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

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
