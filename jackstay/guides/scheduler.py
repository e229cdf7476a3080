"""Schedules all work on guides, whose cost users control and nobody can tell in advance.

This is a multilevel feedback queue. A task starts at the level with the shortest time slice, and
starts over at the next level if it does not finish. So a quick task never waits behind a slow one
for more than a slice. A request has one task in the queue at a time, so requests take turns.
"""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from jackstay.guides.limits import SliceOverError, TimeSlice

_T = TypeVar("_T")


class Level(NamedTuple):
    slice_s: float
    """Processor time for one task."""
    num_threads: int
    uses_worker: bool = False
    """Whether the task computes in a worker process, which holds no GIL and can be killed."""


LEVELS = (
    Level(0.02, num_threads=2),
    Level(0.15, num_threads=1),
    Level(0.5, num_threads=4, uses_worker=True),
    Level(math.inf, num_threads=2, uses_worker=True),
)
_LOOP_S_PER_REQUEST = 0.002

Task = Callable[[Level], _T]
"""Blocks, and raises `SliceOverError` to be started again at the next level."""


@dataclass(slots=True)
class Share:
    """One request's share of the scheduler, for all of its sequences and steps."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    loop_s: float = _LOOP_S_PER_REQUEST
    """The time that it may still spend on the event loop."""


class Scheduler:
    def __init__(self) -> None:
        self._queues = {level: ThreadPoolExecutor(level.num_threads, "guides") for level in LEVELS}

    async def run(self, task: Task[_T], share: Share) -> _T:
        """Cancelling this drops the task from its queue, or interrupts it."""
        async with share.turn:
            for level in LEVELS[:-1]:
                with suppress(SliceOverError):
                    return await self._run_at(level, task)
            return await self._run_at(LEVELS[-1], task)

    async def run_inline_first(self, task: Task[_T], share: Share) -> _T:
        """For tasks that mostly take microseconds, less than it costs to wake a thread."""
        if share.loop_s > 0:
            start = time.thread_time()
            try:
                with suppress(SliceOverError):
                    return _run_in(TimeSlice(share.loop_s), task, Level(share.loop_s, 0))
            finally:
                share.loop_s -= time.thread_time() - start
        return await self.run(task, share)

    def close(self) -> None:
        for queue in self._queues.values():
            queue.shutdown(wait=False, cancel_futures=True)

    async def _run_at(self, level: Level, task: Task[_T]) -> _T:
        time_slice = _make_slice(level)
        try:
            return await asyncio.wrap_future(
                self._queues[level].submit(_run_in, time_slice, task, level)
            )
        finally:
            time_slice.is_over = True


def run_unscheduled(task: Task[_T]) -> _T:
    """The same levels on the calling thread, for a program that serves nobody else."""
    for level in LEVELS[:-1]:
        with suppress(SliceOverError):
            return _run_in(_make_slice(level), task, level)
    return task(LEVELS[-1])


def _make_slice(level: Level) -> TimeSlice:
    """A worker keeps its own time. The thread that waits for it has a slice only to be stopped."""
    return TimeSlice(math.inf if level.uses_worker else level.slice_s)


def _run_in(time_slice: TimeSlice, task: Task[_T], level: Level) -> _T:
    with time_slice:
        return task(level)
