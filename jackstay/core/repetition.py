"""Finding the repetition at the end of a text's tokens."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

MAX_PERIOD = 256


class LoopSize(NamedTuple):
    min_length: int
    min_cycles: int


class Repetition(NamedTuple):
    """Each of the last `length` tokens equals the token `period` places before it."""

    length: int = 0
    period: int = 1

    def lasts(self, size: LoopSize) -> bool:
        return self.length >= max(size.min_length, (size.min_cycles - 1) * self.period)


def pack(token_ids: Iterable[int]) -> str:
    """One character for each token, so that string search does the work."""
    return "".join(map(chr, token_ids))


def find_repetition(packed: str) -> Repetition:
    """The longest, and of those the one with the shortest period."""
    end = len(packed)

    def is_new(length: int) -> bool:
        earliest = max(end - length - MAX_PERIOD, 0)
        return length >= end or packed.find(packed[-length:], earliest, end - 1) < 0

    # Most repetitions are a few tokens long, so the search starts small.
    bound = 1
    while not is_new(bound):
        bound *= 2
    length = bisect_left(range(bound), True, lo=bound // 2 + 1, key=is_new) - 1
    if not length:
        return Repetition()
    return Repetition(length, end - length - packed.rfind(packed[-length:], 0, end - 1))
