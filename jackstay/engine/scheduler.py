"""Continuous batching: which tokens of which sequences the next step feeds. No tensors."""

from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

from jackstay.engine.blocks import BlockPool, BlockTable


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt chunk, a decode step and a jump-forward are all `tokens[num_computed:]`."""

    tokens: list[int]
    num_computed: int = 0
    num_cached: int | None = None
    """How many prompt tokens the prefix cache held when the sequence was first admitted."""
    table: BlockTable = field(default_factory=BlockTable)
    unscored: range = range(0)
    """The prompt positions whose log-probabilities are still to be computed."""

    @property
    def num_cacheable(self) -> int:
        """The cache holds no logits, so the token before a sample point must always be fed."""
        return (self.unscored.start if self.unscored else len(self.tokens)) - 1


@dataclass(slots=True)
class Chunk:
    """The tokens that one sequence feeds in one step, from position `start`."""

    sequence: Sequence
    start: int
    token_ids: list[int]
    sample_offsets: list[int] = field(default_factory=list)
    """The offsets into `token_ids` after which a next token is needed."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class StepLimits(NamedTuple):
    max_sequences: int
    max_tokens: int


class Scheduler:
    """First come, first served. When the cache is full, the youngest sequence starts over."""

    def __init__(
        self, pool: BlockPool, limits: StepLimits, copy_block: Callable[[int, int], None]
    ) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.num_preemptions = 0
        self._limits = limits
        self._copy_block = copy_block

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._vacate(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self, resting: Container[Sequence] = ()) -> list[Chunk]:
        num_preemptions = self.num_preemptions
        budget = self._limits.max_tokens
        chunks: list[Chunk] = []
        index = 0
        while budget:
            if index >= len(self.running):
                is_crowded = self.num_preemptions > num_preemptions
                if is_crowded or not self._admit():
                    break
            sequence = self.running[index]
            if not self.pool.grow(sequence.table, len(sequence.tokens)):
                self._preempt(self.running[-1])
                continue
            index += 1
            if sequence in resting:
                continue
            start = sequence.num_computed
            token_ids = sequence.tokens[start : start + budget]
            chunks.append(Chunk(sequence, start, token_ids))
            budget -= len(token_ids)
        return chunks

    def record(self, sequence: Sequence, num_computed: int) -> None:
        """Note that the cache now holds the sequence's first `num_computed` tokens."""
        sequence.num_computed = num_computed
        self.pool.publish(sequence.table, sequence.tokens, num_computed)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._limits.max_sequences:
            return False
        sequence = self.waiting[0]
        match = self.pool.match(sequence.tokens[: sequence.num_cacheable])
        if self._is_being_computed(sequence, len(match.table.blocks) + 1):
            return False
        num_shared = len(match.table.blocks)
        if not self.pool.claim(match, len(sequence.tokens)):
            return False
        if match.partial_block is not None:
            self._copy_block(match.partial_block, match.table.blocks[num_shared])
        sequence.table, sequence.num_computed = match.table, match.num_tokens
        if sequence.num_cached is None:
            sequence.num_cached = match.num_tokens
        self.running.append(self.waiting.popleft())
        return True

    def _is_being_computed(self, sequence: Sequence, num_blocks: int) -> bool:
        """Whether a running sequence is about to publish these first blocks: worth the wait."""
        length = num_blocks * self.pool.block_size
        return self.pool.prefix_cache and any(
            other.num_computed < length <= len(other.tokens)
            and other.tokens[:length] == sequence.tokens[:length]
            for other in self.running
        )

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.table, sequence.tokens, sequence.num_computed)
        sequence.table, sequence.num_computed = BlockTable(), 0
