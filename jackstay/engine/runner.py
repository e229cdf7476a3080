"""What the engine asks of the code that runs a model."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol

from jackstay.core.runtime import Job, TokenLogprob
from jackstay.engine.blocks import BlockTable
from jackstay.engine.sampler import Logits, SamplePoint, Sampler
from jackstay.engine.sequence import Chunk, Sequence

Sample = Callable[[], TokenLogprob]
"""Gives the token at one sample point, or raises that job's `RequestError`. A runner may put off
the work until this is called: the points that follow a rejected draft token never are."""


class Runner(Protocol):
    """Owns the weights and the KV cache's memory. No tensor leaves it, so they can be anywhere."""

    num_logits: int
    num_blocks: int
    block_size: int
    max_step_tokens: int
    """About the most tokens in a step. As many draft tokens may come on top."""

    def run(self, chunks: list[Chunk], points: list[SamplePoint]) -> list[Sample]:
        """Feed the chunks in one batch. There is a point for each of their sample offsets.

        The results are valid until the next call.
        """

    def copy_block(self, source: int, target: int) -> None: ...

    def count_min_rows(self, num_chunks: int) -> int:
        """The rows that each of so many chunks takes however short it is. Drafts may fill them."""

    def warm_up(self) -> Iterator[None]:
        """Do the work that would else slow the first requests, a little per iteration."""


def sample_on_host(logits: Iterable[Logits], points: list[SamplePoint]) -> list[Sample]:
    """For runners whose logits are in the host's memory, a row for each point."""
    return [partial(p.sampler.sample, row, p) for p, row in zip(points, logits, strict=True)]


def measure_step_overhead(runner: Runner) -> float:
    """The fixed cost of a step, in tokens that take as long to feed. Overwrites block 0."""
    short, long = (min(_time_step(runner, size) for _ in range(3)) for size in (2, 18))
    return 16 * short / max(long - short, short / 2)


def _time_step(runner: Runner, num_tokens: int) -> float:
    tokens = [0] * num_tokens
    chunk = Chunk(Sequence(tokens, table=BlockTable([0] * num_tokens)), 0, tokens, [num_tokens - 1])
    started = time.perf_counter()
    runner.run([chunk], [SamplePoint(Sampler(Job(tokens, 1, ())), tokens, num_tokens)])
    return time.perf_counter() - started
