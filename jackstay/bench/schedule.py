"""Which rows warm a server up, and which are timed at which concurrency. No row does both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

from jackstay.bench.workload import Row, Workload
from jackstay.errors import SetupError

MIN_CELL_ROWS = 12
"""Fewer give a rate that is mostly chance."""
_MIN_WARM_UP_ROWS = 2
_WAVES_PER_TURN = 3
"""A turn fills the server this many times over, so that filling and emptying it count little."""


@dataclass(frozen=True)
class Schedule:
    workload: Workload
    warm_up: list[Row]
    turns: dict[int, list[list[Row]]]
    """For each concurrency, the rows that every server gets in each of its turns."""

    @classmethod
    def of(cls, workload: Workload, concurrencies: Sequence[int]) -> Self:
        num_warm_up = max(*concurrencies, _MIN_WARM_UP_ROWS)  # One for each slot of a server.
        num_needed = num_warm_up + sum(concurrencies)
        if len(workload.rows) < num_needed:
            raise SetupError(
                f"{workload.name} has {len(workload.rows)} different prompts, and this "
                f"--concurrency needs at least {num_needed}: none is sent to a server twice"
            )
        warm_up, timed = workload.rows[:num_warm_up], workload.rows[num_warm_up:]
        floors = [max(concurrency, MIN_CELL_ROWS) for concurrency in concurrencies]
        if sum(floors) > len(timed):
            floors = list(concurrencies)
        # Rates grow roughly as the root of the concurrency, and so do the shares of the other rows.
        num_spare = _share_out(len(timed) - sum(floors), [*map(math.sqrt, concurrencies)])
        cells = _cut(timed, [sum(sizes) for sizes in zip(floors, num_spare, strict=True)])
        turns = {
            concurrency: _in_turns(rows, concurrency)
            for concurrency, rows in zip(concurrencies, cells, strict=True)
        }
        return cls(workload, warm_up, turns)


def _in_turns(rows: list[Row], concurrency: int) -> list[list[Row]]:
    num_turns = max(1, round(len(rows) / (_WAVES_PER_TURN * concurrency)))
    return _cut(rows, _share_out(len(rows), [1] * num_turns))


def _share_out(total: int, weights: Sequence[float]) -> list[int]:
    sums = [0, *accumulate(weights)]
    return [end - start for start, end in pairwise(round(total * at / sums[-1]) for at in sums)]


def _cut(rows: list[Row], sizes: list[int]) -> list[list[Row]]:
    return [rows[start:end] for start, end in pairwise([0, *accumulate(sizes)])]
