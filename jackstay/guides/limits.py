"""How much a guide may ask of the server, and how work on a guide is interrupted.

Two clocks run. A `time_limit` belongs to the guide: passing it is a refusal. A `TimeSlice` belongs
to the scheduler: passing it says nothing about the guide, only that the work must go on elsewhere.
"""

import itertools
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jackstay.errors import GuideError

MAX_GUIDE_BYTES = 4 * 2**20
MAX_QUOTE_SOURCE_CHARS = 2**20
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


class OutOfTimeError(GuideError):
    """The work would take longer than it was given."""


class SliceOverError(Exception):
    """The work was interrupted by its `TimeSlice`, and has no result."""


class TimeSlice:
    """Processor time for the thread that enters it. Any thread may end it early."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = math.inf
        self.is_over = False

    def __enter__(self) -> None:
        self._end = time.thread_time() + self._seconds
        self._token = _slice.set(self)

    def __exit__(self, *_: object) -> None:
        _slice.reset(self._token)

    def compute_left_s(self, now: float) -> float:
        if now > self._end:
            self.is_over = True
        return -math.inf if self.is_over else self._end - now


_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
_slice: ContextVar[TimeSlice | None] = ContextVar("slice", default=None)
_ticks = itertools.count()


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
        # A library may have turned the interruption into a verdict, which must not be believed.
        if (time_slice := _slice.get()) and time_slice.is_over:
            raise SliceOverError


def compute_slice_left_s() -> float:
    time_slice = _slice.get()
    return time_slice.compute_left_s(time.thread_time()) if time_slice else math.inf


def compute_time_left_s() -> float:
    """By whichever clock ends first."""
    now, time_slice = time.thread_time(), _slice.get()
    return min(_deadline.get() - now, time_slice.compute_left_s(now) if time_slice else math.inf)


def reserve_time(seconds: float) -> None:
    """Call before native code that cannot be interrupted, with the most that it may take."""
    if (time_slice := _slice.get()) and compute_slice_left_s() < seconds:
        time_slice.is_over = True
        raise SliceOverError


def run_out_of_time() -> None:
    """Mark the time as spent, for whoever set the limit to see even if an error is swallowed."""
    _deadline.set(-math.inf)
    reserve_time(math.inf)


def check_time() -> None:
    if compute_time_left_s() < 0:
        reserve_time(0)
        raise OutOfTimeError("the guide is too complex: it passes the limit on processor time")


def tick() -> None:
    """Called by every loop whose length a guide decides."""
    if next(_ticks) % _TICKS_PER_CHECK:
        return
    check_time()
    if threading.current_thread() is not threading.main_thread():
        # Hand over the GIL, or the decode loop would wait 5 ms each time that it needs it.
        time.sleep(0)
