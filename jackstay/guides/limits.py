"""How much a guide may ask of the server."""

import itertools
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jackstay.errors import GuideError

MAX_GUIDE_BYTES = 4 * 2**20
MAX_NESTING = 128
"""Levels of JSON in a schema, or of groups in a regex or a grammar."""
MAX_FORCED_CHARS = 100_000
"""The most text that one part of a guide may demand."""
MAX_COMPILE_S = 20.0
"""Processor time for compiling one guide."""
MAX_COMPILE_BYTES = 2**30
MAX_CHECK_S = 2.0
"""Processor time for checking one text."""

_TICKS_PER_CHECK = 256
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
_ticks = itertools.count()


class OutOfTimeError(GuideError):
    """The work would take longer than it was given."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Make `tick` raise once this thread has computed for so long. An outer limit still holds."""
    token = _deadline.set(min(_deadline.get(), time.thread_time() + seconds))
    try:
        yield
    except RecursionError:
        raise GuideError("the guide is nested too deeply") from None
    finally:
        _deadline.reset(token)


def compute_time_left_s() -> float:
    return _deadline.get() - time.thread_time()


def run_out_of_time() -> None:
    """Mark the time as spent, for whoever set the limit to see even if an error is swallowed."""
    _deadline.set(-math.inf)


def check_time() -> None:
    if compute_time_left_s() < 0:
        raise OutOfTimeError("the guide is too complex: it passes the limit on processor time")


def tick() -> None:
    """Called by every loop whose length a guide decides."""
    if next(_ticks) % _TICKS_PER_CHECK:
        return
    check_time()
    if threading.current_thread() is not threading.main_thread():
        # Hand over the GIL, or the decode loop would wait 5 ms each time that it needs it.
        time.sleep(0)
