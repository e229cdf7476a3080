"""What the grammar engines need to know of a tokenizer."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray


@dataclass(eq=False)
class Vocabulary:
    token_bytes: list[bytes]
    """One entry per logit. It is empty for end tokens, other special tokens and padding."""
    end_token_ids: tuple[int, ...]
    encode: Callable[[str], list[int]] | None = field(default=None, repr=False)
    """The model's own way to split a text."""

    def __post_init__(self) -> None:
        self._split_short = lru_cache(maxsize=8192)(self._split)

    @classmethod
    def of_bytes(cls) -> "Vocabulary":
        return cls([*(bytes([byte]) for byte in range(256)), b""], end_token_ids=(256,))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Vocabulary, (self.token_bytes, self.end_token_ids)

    def allocate_bitmask(self) -> NDArray[np.int32]:
        return np.zeros(-(-len(self.token_bytes) // 32), np.int32)

    def tokenize(self, text: str) -> list[int]:
        """The tokens that spell exactly this text, as the model would in the middle of a reply."""
        return list(self._split_short(text) if len(text) < 256 else self._split(text))

    def spell(self, data: bytes) -> list[int]:
        """One token for each byte, as far as the vocabulary has them."""
        token_ids = (self._ids.get(bytes([byte]), -1) for byte in data)
        return list(itertools.takewhile(lambda id_: id_ >= 0, token_ids))

    def _split(self, text: str) -> Sequence[int]:
        data = text.encode()
        if self.encode:
            token_ids = self.encode(text)
            pieces = [self.token_bytes[id_] for id_ in token_ids if id_ < len(self.token_bytes)]
            if all(pieces) and b"".join(pieces) == data:
                return token_ids
        return self._split_greedily(data)

    def _split_greedily(self, data: bytes) -> list[int]:
        """For text that the tokenizer would normalise, or read as a special token."""
        token_ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + 32), start, -1)
            end = next((end for end in ends if data[start:end] in self._ids), None)
            if end is None:
                break
            token_ids.append(self._ids[data[start:end]])
            start = end
        return token_ids

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: id_ for id_, piece in enumerate(self.token_bytes)}


def is_set(bitmask: NDArray[np.int32], token_id: int) -> bool:
    return bool(bitmask[token_id >> 5] >> (token_id & 31) & 1)
