"""Guesses at the next tokens. The model checks each one, so a wrong guess only costs time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jackstay.runtimes.cpu.sampler import Mask

MAX_MATCH = 6


class Guess(NamedTuple):
    token: int
    evidence: tuple[int, ...]
    """What speaks for the token. Guesses with the same evidence share one track record."""


class Drafter:
    """Proposes to copy what followed the current tokens earlier in the same sequence."""

    def __init__(self) -> None:
        self._records: defaultdict[tuple[int, ...], list[float]] = defaultdict(lambda: [0.5, 1])

    def guess(self, tokens: list[int], mask: Mask | None) -> list[Guess]:
        best = max(_copies(tokens, mask), default=None)
        return [Guess(tokens[best[1]], (best[0],))] if best else []

    def estimate(self, guess: Guess) -> float:
        hits, tries = self._records[guess.evidence]
        return hits / tries

    def learn(self, guesses: list[Guess], token: int) -> None:
        for guess in guesses:
            record = self._records[guess.evidence]
            record[0] += guess.token == token
            record[1] += 1


def _copies(tokens: list[int], mask: Mask | None) -> Iterator[tuple[int, int]]:
    for place in range(1, len(tokens)):
        if tokens[place - 1] == tokens[-1] and (mask is None or mask[tokens[place]]):
            length = 1
            while (
                length < min(MAX_MATCH, place) and tokens[place - 1 - length] == tokens[-1 - length]
            ):
                length += 1
            yield length, place
