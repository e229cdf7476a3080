"""What the scheduler works on: token ids and block numbers, and no tensors."""

from collections import deque
from dataclasses import dataclass, field

from jackstay.core.runtime import CacheScope
from jackstay.engine.blocks import BlockTable


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt chunk, a decode step and a jump-forward are all `tokens[num_computed:]`."""

    tokens: list[int]
    request_id: int = 0
    scope: CacheScope = field(default_factory=CacheScope)
    unscored: range = range(0)
    """The prompt positions whose log-probabilities are still to be computed."""
    table: BlockTable = field(default_factory=BlockTable)
    num_computed: int = 0
    num_cached: int | None = None
    """How many prompt tokens the prefix cache held when the sequence was first admitted."""
    prefill_end: int = 0
    """How many tokens it had when it was last admitted."""
    protected_until: int = 0
    """No waiting sequence may take its blocks before it has computed this many tokens."""
    last_step: int = 0
    """The number of the step that last fed it."""

    @property
    def is_running(self) -> bool:
        return bool(self.table.blocks)

    @property
    def is_prefilling(self) -> bool:
        return self.is_running and self.num_computed < self.prefill_end

    @property
    def num_cacheable(self) -> int:
        """The cache holds no logits, so the token before a sample point must always be fed."""
        return (self.unscored.start if self.unscored else len(self.tokens)) - 1


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """The sequences of one request. Steps, slots and blocks are shared out among groups."""

    arrival: int
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)
    num_refusals: int = 0
    """The steps in which it has found too few blocks, since it last got some."""
    total_cost: float = 0
    """Of all that it has fed, in the scheduler's unit."""
    credit: float = 0
    """Its equal shares of the steps so far, less what it has used of them."""


@dataclass(slots=True)
class Chunk:
    """The tokens that one sequence feeds in one step, from position `start`."""

    sequence: Sequence
    start: int
    token_ids: list[int]
    sample_offsets: list[int] = field(default_factory=list)
    """The offsets into `token_ids` after which a next token is needed."""
    max_draft_tokens: int = 0
    """By how much a draft may lengthen the chunk."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)
