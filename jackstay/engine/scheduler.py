"""Continuous batching: which tokens of the running sequences the next step feeds.

The unit of cost is the time of one token at the start of a sequence. Later tokens attend to more,
so a step holds fewer of them and takes about as long.
"""

from operator import attrgetter

from jackstay.engine.blocks import BlockPool
from jackstay.engine.sequence import Chunk, Sequence, SequenceGroup

DOUBLING_CONTEXT = 4096
"""The context at which a token costs twice as much."""
SEQUENCE_COST = 2
"""What a chunk costs beside its tokens and its context, mostly for sampling."""
CONTEXT_READ_TOKENS = 256
"""Each chunk reads its context's keys and values, at a cost of one for this many tokens."""
LARGE_RATIO = 4


class Scheduler:
    """Deficit round robin over requests: each is credited an equal share of every step.

    A reply gets about one token a step however full the step is. So that a small request is
    answered soon, a much larger one beside it may fill only a `LARGE_RATIO`th of each step.
    """

    def __init__(self, pool: BlockPool, max_step_tokens: int) -> None:
        self._pool = pool
        self._budget = max_step_tokens
        self._num_steps = 0

    def schedule(self, groups: list[SequenceGroup]) -> list[Chunk]:
        """The chunks of the next step, the sequence that has waited longest first."""
        self._num_steps += 1
        demands = {group: _measure_demand(group) for group in groups}
        limits = self._choose_limits(demands)
        for group in groups:
            demands[group] = min(demands[group], limits[group])
            group.credit = min(group.credit + self._budget / len(groups), demands[group])

        chunks: list[Chunk] = []
        left: float = self._budget
        for group in sorted(groups, key=lambda g: (demands[g] - g.credit, demands[g])):
            if left < 0.5:
                break
            own, cost = _cut_chunks(group, min(left, limits[group]))
            for chunk in own:
                unused = (limits[group] - cost) / len(own)
                chunk.max_draft_tokens = int(unused / _token_cost(chunk.sequence))
            chunks += own
            left -= cost
            group.total_cost += cost
            group.credit = max(group.credit - cost, 0)
        return sorted(chunks, key=attrgetter("sequence.last_step"))

    def record(self, sequence: Sequence, num_computed: int) -> None:
        """Note that the cache now holds the sequence's first `num_computed` tokens."""
        # Others may be waiting for the last tokens of a prompt, but not for those of a reply.
        held_back = 0 if sequence.is_prefilling else num_computed % self._pool.block_size
        self._pool.publish(sequence.table, sequence.tokens, num_computed - held_back)
        sequence.num_computed, sequence.last_step = num_computed, self._num_steps

    def _choose_limits(self, demands: dict[SequenceGroup, float]) -> dict[SequenceGroup, float]:
        sizes = {group: group.total_cost + demand for group, demand in demands.items()}
        smallest = min(sizes.values(), default=0)
        limits = {}
        for group, size in sizes.items():
            fills_steps = len(group.running) > 1 or size > LARGE_RATIO * self._budget
            is_large = fills_steps and size > LARGE_RATIO * smallest
            limits[group] = self._budget / (LARGE_RATIO if is_large else 1)
        return limits


def _cut_chunks(group: SequenceGroup, allowance: float) -> tuple[list[Chunk], float]:
    """At least one token. The group's sequences take turns if not all of them fit."""
    chunks: list[Chunk] = []
    cost = 0.0
    for sequence in sorted(group.running, key=attrgetter("last_step")):
        fixed_cost = _chunk_cost(sequence) if chunks else 0
        num_tokens = round((allowance - cost - fixed_cost) / _token_cost(sequence))
        if chunks and num_tokens < 1:
            break
        start = sequence.num_computed
        chunks.append(Chunk(sequence, start, sequence.tokens[start : start + max(num_tokens, 1)]))
        cost += fixed_cost + len(chunks[-1].token_ids) * _token_cost(sequence)
    return chunks, cost


def _measure_demand(group: SequenceGroup) -> float:
    """The cost of feeding all of the group's tokens now."""
    tokens = sum((len(s.tokens) - s.num_computed) * _token_cost(s) for s in group.running)
    return tokens + sum(map(_chunk_cost, group.running[1:]))


def _token_cost(sequence: Sequence) -> float:
    return 1 + sequence.num_computed / DOUBLING_CONTEXT


def _chunk_cost(sequence: Sequence) -> float:
    """Not charged for a request's first chunk, so that a full batch of replies fits one step."""
    return SEQUENCE_COST + sequence.num_computed / CONTEXT_READ_TOKENS
