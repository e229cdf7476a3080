"""What the engine asks of the code that runs a model."""

from collections.abc import Callable, Iterator
from typing import Protocol

from jackstay.core.runtime import TokenLogprob
from jackstay.engine.sampler import SamplePoint
from jackstay.engine.sequence import Chunk

Sample = Callable[[], TokenLogprob]
"""Gives the token at one sample point, or raises that job's `RequestError`. A runner may put off
the work until this is called: the points that follow a rejected draft token never are."""


class Runner(Protocol):
    """Owns the weights and the KV cache's memory. No tensor leaves it, so they can be anywhere."""

    num_logits: int
    num_blocks: int
    block_size: int
    max_step_tokens: int

    def run(self, chunks: list[Chunk], points: list[SamplePoint]) -> list[Sample]:
        """Feed the chunks in one batch. There is a point for each of their sample offsets.

        The results are valid until the next call.
        """

    def copy_block(self, source: int, target: int) -> None: ...

    def count_min_rows(self, num_chunks: int) -> int:
        """The rows that each of so many chunks takes however short it is. Drafts may fill them."""

    def measure_step_overhead(self) -> float:
        """The fixed cost of a step, in tokens that could be fed in the same time."""

    def warm_up(self) -> Iterator[None]:
        """Do the work that would else slow the first requests, a little per iteration."""
