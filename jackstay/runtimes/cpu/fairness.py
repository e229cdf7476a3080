"""Keeps grammars with slow masks from taking the decode loop away from everyone else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jackstay.runtimes.cpu.scheduler import Sequence

FIRST_ALLOWANCE_S = 0.04
TOKEN_ALLOWANCE_S = 0.002
SLOW_SHARE = 0.1


class Fairness:
    """Sequences that overspend their allowance sit out steps, for as long as others can run.

    Together they get `SLOW_SHARE` of the time.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._balances_s: dict[Sequence, float] = {}
        self._rest_until = 0.0

    def is_slow(self, sequence: Sequence) -> bool:
        return self._balances_s.get(sequence, 0) < 0

    def choose_resting(self, running: list[Sequence]) -> list[Sequence]:
        if self._clock() >= self._rest_until:
            return []
        slow = [sequence for sequence in running if self.is_slow(sequence)]
        return slow if len(slow) < len(running) else []

    @contextmanager
    def charge(self, sequence: Sequence) -> Iterator[None]:
        started, num_tokens = self._cpu_clock(), len(sequence.tokens)
        try:
            yield
        finally:
            spent_s = self._cpu_clock() - started
            earned_s = (len(sequence.tokens) - num_tokens) * TOKEN_ALLOWANCE_S
            balance_s = self._balances_s.get(sequence, FIRST_ALLOWANCE_S)
            self._balances_s[sequence] = min(balance_s + earned_s, FIRST_ALLOWANCE_S) - spent_s
            if self.is_slow(sequence):
                # Time spent with nobody else waiting must not pile up as a debt without end.
                start = min(max(self._rest_until, self._clock()), self._clock() + 1)
                self._rest_until = start + spent_s / SLOW_SHARE

    def forget(self, sequence: Sequence) -> None:
        self._balances_s.pop(sequence, None)
