"""Which rows warm a server up, and which are timed at which concurrency. No row does both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

from jackstay.bench.workload import Row, Workload
from jackstay.errors import SetupError

_MIN_WARM_UP_ROWS = 2
_WAVES_PER_TURN = 3
"""A turn fills the server this many times over, so that filling and emptying it count little."""


@dataclass(frozen=True)
class WorkloadPlan:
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
        # Beyond the rows that fill it once, a cell's share grows as its rate roughly does.
        num_spare = _share_out(len(workload.rows) - num_needed, [*map(math.sqrt, concurrencies)])
        cells = _cut(timed, [sum(sizes) for sizes in zip(concurrencies, num_spare, strict=True)])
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
