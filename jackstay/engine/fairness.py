"""Keeps grammars with slow masks from taking the decode loop away from everyone else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jackstay.engine.scheduler import Sequence

FIRST_ALLOWANCE_S = 0.04
TOKEN_ALLOWANCE_S = 0.002
SLOW_SHARE = 0.05
EXPECT_OTHERS_S = 0.25
"""Clients send their next request a moment after a reply, and must not find a slow mask begun."""


class Fairness:
    """Sequences that overspend their allowance sit out steps, for as long as others are about.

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
        self._others_until = 0.0

    def is_slow(self, sequence: Sequence) -> bool:
        return self._balances_s.get(sequence, 0) < 0

    def choose_resting(self, running: list[Sequence]) -> list[Sequence]:
        if self._clock() >= min(self._rest_until, self._others_until):
            return []
        return [sequence for sequence in running if self.is_slow(sequence)]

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
                self._others_until += spent_s
            else:
                self._others_until = self._clock() + EXPECT_OTHERS_S

    def forget(self, sequence: Sequence) -> None:
        self._balances_s.pop(sequence, None)
