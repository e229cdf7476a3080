"""Which sequences run. A running sequence holds a slot of the batch, and blocks of the KV cache."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

from jackstay.engine.blocks import BlockPool, BlockTable, Match
from jackstay.engine.prefixes import count_common, count_shareable
from jackstay.engine.sequence import Sequence, SequenceGroup

SHRINK_RATIO = 2
"""A request gives up a sequence for another request if it holds this many times as much."""
PAUSE_RATIO = 8
"""The same for its last running sequence."""
PATIENCE_STEPS = 256
"""After waiting this long for blocks, a request takes them from those that came after it."""


class _Wait(NamedTuple):
    """For `other` to compute its first `num_tokens`."""

    other: Sequence
    num_tokens: int


class Admission:
    """The request with the fewest running sequences goes first, and among equals the oldest.

    A preempted sequence publishes its tokens, so it recomputes only what is evicted meanwhile.
    """

    def __init__(
        self, pool: BlockPool, max_sequences: int, copy_block: Callable[[int, int], None]
    ) -> None:
        self.groups: dict[int, SequenceGroup] = {}
        """By request id, the oldest first."""
        self.num_running = 0
        self.num_preemptions = 0
        self._pool = pool
        self._max_sequences = max_sequences
        self._copy_block = copy_block
        self._arrivals = count()
        self._waits: dict[Sequence, _Wait] = {}

    def add(self, sequence: Sequence) -> None:
        if sequence.request_id not in self.groups:
            self.groups[sequence.request_id] = SequenceGroup(next(self._arrivals))
        self.groups[sequence.request_id].waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if not (group := self.groups.get(sequence.request_id)):
            return
        if sequence.is_running:
            self._vacate(sequence)
        elif sequence in group.waiting:
            group.waiting.remove(sequence)
            self._waits.pop(sequence, None)
        if not (group.running or group.waiting):
            del self.groups[sequence.request_id]

    def grow_running(self) -> None:
        """Give each running sequence blocks for all of its tokens."""
        for sequence in self._list_running():
            while sequence.is_running and not self._pool.grow(sequence.table, len(sequence.tokens)):
                groups = [group for group in self.groups.values() if group.running]
                several = [group for group in groups if len(group.running) > 1]
                self._preempt(max(several, key=_count_held, default=groups[-1]).running[-1])

    def admit_waiting(self, resting: Container[int]) -> None:
        """The requests named by `resting` compute nothing at present, so nobody waits for them."""
        queue = [(len(g.running), g.arrival, g) for g in self.groups.values() if g.waiting]
        heapify(queue)
        max_tokens = float("inf")
        while queue:
            *_, group = heappop(queue)
            sequence = group.waiting[0]
            if len(sequence.tokens) > max_tokens or self._is_waiting(sequence, resting):
                continue
            if self.num_running >= self._max_sequences and not self._find_slot_to_take(group):
                return
            match = self._pool.match(sequence.tokens[: sequence.num_cacheable], sequence.scope)
            if wait := self._find_wait(sequence, match.num_tokens, resting):
                self._waits[sequence] = wait
            elif self._free_blocks(group, match):
                self._admit(group, match)
                if group.waiting:
                    heappush(queue, (len(group.running), group.arrival, group))
            else:
                group.num_refusals += 1
                max_tokens = len(sequence.tokens) / 2  # Only a much shorter one may overtake it.

    def _admit(self, group: SequenceGroup, match: Match) -> None:
        if self.num_running >= self._max_sequences and (victim := self._find_slot_to_take(group)):
            self._preempt(victim)
        sequence = group.waiting.popleft()
        num_shared = len(match.table.blocks)
        self._pool.claim(match, len(sequence.tokens))
        if match.partial_block is not None:
            self._copy_block(match.partial_block, match.table.blocks[num_shared])
        sequence.table, sequence.num_computed = match.table, match.num_tokens
        sequence.prefill_end = len(sequence.tokens)
        if sequence.num_cached is None:
            sequence.num_cached = match.num_tokens
        if _is_overdue(group):
            progress = max(sequence.protected_until, sequence.num_computed)
            sequence.protected_until = progress + PATIENCE_STEPS
        group.num_refusals = 0
        group.running.append(sequence)
        self.num_running += 1

    def _is_waiting(self, sequence: Sequence, resting: Container[int]) -> bool:
        if wait := self._waits.get(sequence):
            if _is_pending(wait, resting):
                return True
            del self._waits[sequence]
        return False

    def _find_wait(
        self, sequence: Sequence, num_cached: int, resting: Container[int]
    ) -> _Wait | None:
        """Whether a running sequence is about to publish enough more of this one's prefix."""
        if not self._pool.prefix_cache:
            return None
        block_size = self._pool.block_size
        for other in self._list_running():
            # A wait costs a step or more. The sequences of one request take it for any gain.
            min_gain = 1 if other.request_id == sequence.request_id else max(block_size // 2, 1)
            gain = slice(num_cached, num_cached + min_gain)
            if not other.is_prefilling or other.tokens[gain] != sequence.tokens[gain]:
                continue
            common = min(count_common(sequence.tokens, other.tokens), sequence.num_cacheable)
            wait = _Wait(other, count_shareable(common, sequence.scope, other.scope, block_size))
            if wait.num_tokens >= gain.stop and _is_pending(wait, resting):
                return wait
        return None

    def _find_slot_to_take(self, group: SequenceGroup) -> Sequence | None:
        most = max((other.running for other in self.groups.values()), key=len)
        return most[-1] if len(most) >= SHRINK_RATIO * (len(group.running) + 1) else None

    def _free_blocks(self, group: SequenceGroup, match: Match) -> bool:
        """Make room for the group's next sequence. Preempts nothing unless that is enough."""
        shortage = self._pool.count_shortage(match, len(group.waiting[0].tokens))
        candidates, shared = self._list_victims(group), set(match.table.blocks)
        victims: list[Sequence] = []
        releases: Counter[int] = Counter()
        while shortage > 0:
            if not (victim := next(candidates, None)):
                return False
            victims.append(victim)
            blocks = set(victim.table.blocks) - shared
            releases.update(blocks)
            shortage -= sum(releases[block] == self._pool.num_holders[block] for block in blocks)
        for victim in victims:
            self._preempt(victim)
        return True

    def _list_victims(self, group: SequenceGroup) -> Iterator[Sequence]:
        """The sequences whose blocks `group` may take, from the request that holds most down."""
        wanted = _count_held(group) + self._pool.count_blocks(len(group.waiting[0].tokens))
        others = {g: _count_held(g) for g in self.groups.values() if g.running and g is not group}
        for other in sorted(others, key=others.__getitem__, reverse=True):
            has_priority = _is_overdue(group) and group.arrival < other.arrival
            for num_left, sequence in reversed(list(enumerate(other.running, 1))):
                ratio = others[other] * num_left / len(other.running) / wanted
                if num_left > 1:
                    is_too_large = ratio >= SHRINK_RATIO
                else:
                    is_protected = sequence.num_computed < sequence.protected_until
                    is_too_large = ratio >= PAUSE_RATIO and not is_protected
                if is_too_large or has_priority:
                    yield sequence

    def _preempt(self, sequence: Sequence) -> None:
        # Without this, a stream of small requests could make it redo the same tokens for ever.
        further = sequence.num_computed + self._pool.block_size
        sequence.protected_until = max(sequence.protected_until, further)
        self._vacate(sequence)
        self.groups[sequence.request_id].waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        self.groups[sequence.request_id].running.remove(sequence)
        self.num_running -= 1
        self._pool.publish(sequence.table, sequence.tokens, sequence.num_computed)
        self._pool.release(sequence.table)
        sequence.table, sequence.num_computed = BlockTable(), 0

    def _list_running(self) -> list[Sequence]:
        return [sequence for group in self.groups.values() for sequence in group.running]


def _is_pending(wait: _Wait, resting: Container[int]) -> bool:
    other = wait.other
    is_advancing = other.is_prefilling and other.request_id not in resting
    return is_advancing and other.num_computed < wait.num_tokens


def _is_overdue(group: SequenceGroup) -> bool:
    return not group.running and group.num_refusals >= PATIENCE_STEPS


def _count_held(group: SequenceGroup) -> int:
    return len({block for sequence in group.running for block in sequence.table.blocks})
