"""Runs a long native call that releases the GIL, out of the decode loop's way."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")

STACK_BYTES = 256 * 2**20
"""The engines follow references between rules by recursion. Only what is used takes memory."""
_stack_size_lock = threading.Lock()


def call_native(call: Callable[[], _T], stack_bytes: int, niceness: int = 5) -> _T:
    """On a thread of its own. On Linux, a priority belongs to a thread."""
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(niceness,)) as thread:
        with _stack_size_lock:
            usual_bytes = threading.stack_size(stack_bytes)
            try:
                future = thread.submit(call)
            finally:
                threading.stack_size(usual_bytes)
        return future.result()
