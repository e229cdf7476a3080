"""Which prefixes the KV cache's blocks hold, and who may find them.

A cache hit shows in a reply's counts and in its timing. If hits were to the token, a client could
read another's text by guessing one token at a time. So only the owner of a text finds it to the
token; the rest of its partition must send a whole block of it, or all of it up to a message's end.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from hashlib import blake2b
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from jackstay.core.runtime import CacheScope

MAX_OWNERS_PER_BLOCK = 16
"""Each unsalted request is an owner, so a popular block forgets all but its latest ones."""

Tokens = tuple[int, ...]


class Place(NamedTuple):
    """Where in a sequence a block starts."""

    scope: CacheScope
    start: int
    digest: bytes
    """Stands for the partition and all the tokens before `start`."""

    @classmethod
    def first(cls, scope: CacheScope) -> "Place":
        return cls(scope, 0, blake2b(scope.partition, digest_size=16, person=b"partition").digest())

    def after(self, tokens: Tokens) -> "Place":
        digest = blake2b(self.digest + array("I", tokens).tobytes(), digest_size=16).digest()
        return Place(self.scope, self.start + len(tokens), digest)


class Hit(NamedTuple):
    num_tokens: int = 0
    block: int = 0


class _Entry(NamedTuple):
    parent: bytes
    content: Tokens
    digests: list[bytes]
    owners: list[bytes]


class PrefixIndex:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._entries: dict[int, _Entry] = {}
        self._by_digest: dict[bytes, int] = {}
        """Prefixes that end with a block or a message: these anyone in the partition may find."""
        self._by_owner: dict[tuple[bytes, bytes], list[tuple[Tokens, int]]] = {}
        """An owner's blocks after a prefix. They are sorted, so that the one which agrees longest
        with some tokens is a neighbour of those tokens' place in the list."""

    def __contains__(self, block: int) -> bool:
        return block in self._entries

    def find(self, place: Place, wanted: Tokens) -> Hit:
        """The block that gives the most of `wanted`, which is at most one block long."""
        own = self._find_own(place, wanted)
        for length in reversed(self._list_public_lengths(place, len(wanted))):
            if length <= own.num_tokens:
                break
            if (block := self._by_digest.get(place.after(wanted[:length]).digest)) is not None:
                return Hit(length, block)
        return own

    def add(self, block: int, place: Place, content: Tokens) -> None:
        """Index a block, or index it again now that it holds more. A duplicate is left out."""
        self.remove(block)
        owner = place.scope.owner
        if len(content) < self._block_size:
            # Not `find`: what an owner gets back later must not depend on others' partial blocks.
            if self._find_own(place, content).num_tokens == len(content):
                return
        elif (twin := self.find(place, content)).num_tokens == len(content):
            self.add_owner(twin.block, owner)
            return
        lengths = self._list_public_lengths(place, len(content))
        digests = [place.after(content[:length]).digest for length in lengths]
        digests = [digest for digest in digests if digest not in self._by_digest]
        self._by_digest.update(dict.fromkeys(digests, block))
        self._entries[block] = _Entry(place.digest, content, digests, [])
        self.add_owner(block, owner)

    def add_owner(self, block: int, owner: bytes) -> None:
        """Note that `owner` has sent all of this block's text."""
        parent, content, _, owners = self._entries[block]
        if owner in owners:
            owners.remove(owner)
        else:
            insort(self._by_owner.setdefault((parent, owner), []), (content, block))
        owners.append(owner)
        if len(owners) > MAX_OWNERS_PER_BLOCK:
            self._remove_owner(block, owners.pop(0))

    def remove(self, block: int) -> None:
        if entry := self._entries.get(block):
            for owner in entry.owners:
                self._remove_owner(block, owner)
            for digest in entry.digests:
                del self._by_digest[digest]
            del self._entries[block]

    def _remove_owner(self, block: int, owner: bytes) -> None:
        entry = self._entries[block]
        siblings = self._by_owner[entry.parent, owner]
        del siblings[bisect_left(siblings, (entry.content, block))]
        if not siblings:
            del self._by_owner[entry.parent, owner]

    def _find_own(self, place: Place, wanted: Tokens) -> Hit:
        siblings = self._by_owner.get((place.digest, place.scope.owner), [])
        index = bisect_left(siblings, (wanted,))
        neighbours = siblings[max(index - 1, 0) : index + 1]
        hits = (Hit(count_common(wanted, content), block) for content, block in neighbours)
        return max(hits, default=Hit())

    def _list_public_lengths(self, place: Place, num_tokens: int) -> list[int]:
        """Where a message or the block ends, within the block's first `num_tokens`."""
        ends, start = place.scope.message_ends, place.start
        last = start + min(num_tokens, self._block_size - 1)
        lengths = [
            end - start for end in ends[bisect_right(ends, start) : bisect_right(ends, last)]
        ]
        return [*lengths, num_tokens] if num_tokens == self._block_size else lengths


def count_common(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def count_shareable(num_common: int, first: CacheScope, second: CacheScope, block_size: int) -> int:
    """How much of their common prefix one sequence would find, once the other had published it."""
    if first.partition != second.partition:
        return 0
    if first.owner == second.owner:
        return num_common
    ends = set(first.message_ends).intersection(second.message_ends)
    return max([num_common - num_common % block_size, *(end for end in ends if end <= num_common)])
