"""Who holds which block of the KV cache, and which prefixes the blocks hold. No tensors."""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import takewhile
from operator import eq
from typing import NamedTuple

Tokens = tuple[int, ...]
ROOT = b""


@dataclass(slots=True)
class BlockTable:
    """The blocks of one sequence."""

    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=lambda: [ROOT])
    """Entry `i` stands for all the tokens before block `i`. It grows as blocks are published."""


class Match(NamedTuple):
    """A cached prefix: whole blocks to share, then perhaps a block that only begins alike."""

    table: BlockTable
    partial_block: int | None
    num_tokens: int


class BlockPool:
    """A block is free, held by sequences, or reusable: held by none, but worth remembering.

    Published blocks form a tree in which the children of a prefix are kept sorted, so that the
    one that agrees longest with a prompt is a neighbour of the prompt's place among them.
    """

    def __init__(self, num_blocks: int, block_size: int, prefix_cache: bool = True) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.prefix_cache = prefix_cache
        self._free = list(reversed(range(num_blocks)))
        self._reusable: OrderedDict[int, None] = OrderedDict()
        self._holders = [0] * num_blocks
        self._children: dict[bytes, list[tuple[Tokens, int]]] = {}
        self._contents: dict[int, tuple[bytes, Tokens]] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._reusable)

    def count_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def match(self, tokens: Sequence[int]) -> Match:
        """The longest cached prefix of `tokens`, to the token. Changes nothing."""
        table = BlockTable()
        for start in range(0, len(tokens), self.block_size):
            wanted = tuple(tokens[start : start + self.block_size])
            length, block = self._closest_child(table.digests[-1], wanted)
            if length < self.block_size:
                return Match(table, block if length else None, start + length)
            table.blocks.append(block)
            table.digests.append(_digest(table.digests[-1], wanted))
        return Match(table, None, len(tokens))

    def claim(self, match: Match, num_tokens: int) -> bool:
        """Hold a match's blocks and room for `num_tokens` in all, or change nothing."""
        shared = match.table.blocks
        num_revived = sum(block in self._reusable for block in shared)
        if self.count_blocks(num_tokens) - len(shared) + num_revived > self.num_available:
            return False
        for block in shared:
            self._reusable.pop(block, None)
            self._holders[block] += 1
        if match.partial_block is not None and match.partial_block in self._reusable:
            self._reusable.move_to_end(match.partial_block)
        return self.grow(match.table, num_tokens)

    def grow(self, table: BlockTable, num_tokens: int) -> bool:
        """Make room for `num_tokens` in all, or change nothing."""
        num_missing = self.count_blocks(num_tokens) - len(table.blocks)
        if num_missing > self.num_available:
            return False
        for _ in range(num_missing):
            block = self._free.pop() if self._free else self._evict()
            self._holders[block] = 1
            table.blocks.append(block)
        return True

    def publish(self, table: BlockTable, tokens: Sequence[int], num_computed: int) -> None:
        """Offer the blocks that have filled up to other sequences."""
        for index in range(len(table.digests) - 1, num_computed // self.block_size):
            content = tuple(tokens[index * self.block_size : (index + 1) * self.block_size])
            self._remember(table.blocks[index], table.digests[-1], content)
            table.digests.append(_digest(table.digests[-1], content))

    def release(self, table: BlockTable, tokens: Sequence[int], num_computed: int) -> None:
        """Give up a table, keeping what it computed. Its tail will be evicted before its head."""
        self.publish(table, tokens, num_computed)
        last = num_computed // self.block_size
        if tail := tuple(tokens[last * self.block_size : num_computed]):
            self._remember(table.blocks[last], table.digests[-1], tail)
        for block in reversed(table.blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._contents:
                self._reusable[block] = None
            else:
                self._free.append(block)

    def _closest_child(self, parent: bytes, wanted: Tokens) -> tuple[int, int]:
        """How many tokens agree, and in which block."""
        children = self._children.get(parent, [])
        place = bisect_left(children, (wanted,))
        neighbours = children[max(place - 1, 0) : place + 1]
        agreements = ((_count_common(wanted, held), block) for held, block in neighbours)
        return max(agreements, default=(0, 0))

    def _remember(self, block: int, parent: bytes, content: Tokens) -> None:
        if self.prefix_cache and self._closest_child(parent, content)[0] < len(content):
            insort(self._children.setdefault(parent, []), (content, block))
            self._contents[block] = parent, content

    def _evict(self) -> int:
        block, _ = self._reusable.popitem(last=False)
        parent, content = self._contents.pop(block)
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, (content, block))]
        if not siblings:
            del self._children[parent]
        return block


def _count_common(first: Tokens, second: Tokens) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _digest(parent: bytes, content: Tokens) -> bytes:
    return blake2b(parent + array("I", content).tobytes(), digest_size=16).digest()
