"""Who holds which block of the KV cache. No tensors."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jackstay.core.runtime import CacheScope
from jackstay.engine.prefixes import Place, PrefixIndex
from jackstay.errors import SetupError


def count_fitting_blocks(kv_cache_mib: int, block_bytes: int) -> int:
    if (needed_mib := -(-block_bytes // 2**20)) > kv_cache_mib:
        raise SetupError(f"This model needs --kv-cache-mib {needed_mib} at the very least.")
    return kv_cache_mib * 2**20 // block_bytes


@dataclass(slots=True)
class BlockTable:
    """The blocks of one sequence."""

    blocks: list[int] = field(default_factory=list)
    place: Place = field(default_factory=lambda: Place.first(CacheScope()))
    """That of the first block which is not yet full and published."""


class Match(NamedTuple):
    """A cached prefix: whole blocks to share, then perhaps a block to copy the start of."""

    table: BlockTable
    partial_block: int | None
    num_tokens: int


class BlockPool:
    """A block is free, held by sequences, or reusable: held by none, but still in the index."""

    def __init__(self, num_blocks: int, block_size: int, prefix_cache: bool = True) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.prefix_cache = prefix_cache
        self.num_holders = [0] * num_blocks
        self._free = list(reversed(range(num_blocks)))
        self._reusable: OrderedDict[int, None] = OrderedDict()
        self._index = PrefixIndex(block_size)

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._reusable)

    def count_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def match(self, tokens: Sequence[int], scope: CacheScope) -> Match:
        """The longest cached prefix of `tokens` that this scope may use. Changes nothing."""
        table = BlockTable(place=Place.first(scope))
        while True:
            start = table.place.start
            wanted = tuple(tokens[start : start + self.block_size])
            length, block = self._index.find(table.place, wanted)
            if length < self.block_size:
                return Match(table, block if length else None, start + length)
            table.blocks.append(block)
            table.place = table.place.after(wanted)

    def count_shortage(self, match: Match, num_tokens: int) -> int:
        """How many more blocks must be available before `claim` can be called. May be negative."""
        num_held = sum(self.num_holders[block] > 0 for block in match.table.blocks)
        return self.count_blocks(num_tokens) - num_held - self.num_available

    def claim(self, match: Match, num_tokens: int) -> None:
        """Hold a match's blocks, and room for `num_tokens` in all."""
        for block in match.table.blocks:
            self._reusable.pop(block, None)
            self.num_holders[block] += 1
            self._index.add_owner(block, match.table.place.scope.owner)
        if match.partial_block is not None and match.partial_block in self._reusable:
            self._reusable.move_to_end(match.partial_block)
        self.grow(match.table, num_tokens)

    def grow(self, table: BlockTable, num_tokens: int) -> bool:
        """Make room for `num_tokens` in all, or change nothing."""
        num_missing = self.count_blocks(num_tokens) - len(table.blocks)
        if num_missing > self.num_available:
            return False
        for _ in range(num_missing):
            block = self._free.pop() if self._free else self._evict()
            self.num_holders[block] = 1
            table.blocks.append(block)
        return True

    def publish(self, table: BlockTable, tokens: Sequence[int], num_tokens: int) -> None:
        """Offer the first `num_tokens` to other sequences. The last block may be partly filled."""
        if not self.prefix_cache:
            return
        for start in range(table.place.start, num_tokens, self.block_size):
            content = tuple(tokens[start : min(start + self.block_size, num_tokens)])
            self._index.add(table.blocks[start // self.block_size], table.place, content)
            if len(content) == self.block_size:
                table.place = table.place.after(content)

    def release(self, table: BlockTable) -> None:
        """Give up a table. Of what it has published, the end will be evicted before the start."""
        for block in reversed(table.blocks):
            self.num_holders[block] -= 1
            if self.num_holders[block]:
                continue
            if block in self._index:
                self._reusable[block] = None
            else:
                self._free.append(block)

    def _evict(self) -> int:
        block, _ = self._reusable.popitem(last=False)
        self._index.remove(block)
        return block
