"""Keeps grammars with slow masks from taking the decode loop away from everyone else."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

FIRST_ALLOWANCE_S = 0.04
TOKEN_ALLOWANCE_S = 0.002
SLOW_SHARE = 0.05
MAX_SLOW_STEP_S = 0.05
"""Slow requests begin no more masks in a step after this, since a newcomer waits for its end."""
EXPECT_OTHERS_S = 0.25
"""Slow requests rest this long after the last quick one: its client may be about to send more."""


class Throttle:
    """Each request has an allowance of time for its grammar, which grows with each token.

    One that overspends is slow. While other requests are about, the slow ones rest for so many
    steps that together they get `SLOW_SHARE` of the time.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._balances_s: defaultdict[int, float] = defaultdict(lambda: FIRST_ALLOWANCE_S)
        self._spent_in_step_s: defaultdict[int, float] = defaultdict(float)
        self._slow_in_step_s = 0.0
        self._rest_until = 0.0
        self._others_until = 0.0

    def is_slow(self, request_id: int) -> bool:
        return self._balances_s.get(request_id, 0) < 0

    def must_sit_out(self, request_id: int) -> bool:
        """Whether the rest of this request's work must wait for a later step."""
        return self._slow_in_step_s > MAX_SLOW_STEP_S and self.is_slow(request_id)

    def choose_resting(self) -> set[int]:
        if self._clock() >= min(self._rest_until, self._others_until):
            return set()
        return set(filter(self.is_slow, self._balances_s))

    @contextmanager
    def charge(self, request_id: int) -> Iterator[None]:
        started = self._cpu_clock()
        try:
            yield
        finally:
            spent_s = self._cpu_clock() - started
            self._balances_s[request_id] -= spent_s
            self._spent_in_step_s[request_id] += spent_s
            if self.is_slow(request_id):
                self._slow_in_step_s += spent_s

    def credit(self, request_id: int, num_tokens: int) -> None:
        self._balances_s[request_id] += num_tokens * TOKEN_ALLOWANCE_S

    def end_step(self) -> None:
        now = self._clock()
        for request_id, spent_s in self._spent_in_step_s.items():
            self._balances_s[request_id] = min(self._balances_s[request_id], FIRST_ALLOWANCE_S)
            if self.is_slow(request_id):
                # Time spent with nobody else waiting must not pile up as a debt without end.
                self._rest_until = min(max(self._rest_until, now), now + 1) + spent_s / SLOW_SHARE
                self._others_until += spent_s
            else:
                self._others_until = now + EXPECT_OTHERS_S
        self._spent_in_step_s.clear()
        self._slow_in_step_s = 0.0

    def forget(self, request_id: int) -> None:
        self._balances_s.pop(request_id, None)
