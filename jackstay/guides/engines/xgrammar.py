"""xgrammar. Importing it imports torch, and a guide can hang or crash its compiler."""

import re
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import xgrammar
from numpy.typing import NDArray

from jackstay.errors import GuideError
from jackstay.guides.engines.vocabulary import Vocabulary, is_set

_MAX_HELD_BACK_TOKENS = 4
_MAX_MASK_S = 0.5
"""Masks get ever slower on an ambiguous grammar, and the whole batch waits for them."""
_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+ ")


class XGrammarEngine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._info = xgrammar.TokenizerInfo(
            vocabulary.token_bytes,
            vocab_size=len(vocabulary.token_bytes),
            stop_token_ids=list(vocabulary.end_token_ids),
        )

    def compile(
        self, grammar: str, is_split: bool = False, has_quotes: bool = False
    ) -> Callable[[], "XGrammarMatcher"]:
        """The function that makes a new matcher. Outside the worker, only for a tried grammar.

        The worker's result cannot be handed over: serialised, it grows with the square of the
        number of rules.
        """
        compiler = xgrammar.GrammarCompiler(self._info, max_threads=1, cache_enabled=False)
        try:
            return partial(XGrammarMatcher, self, compiler.compile_grammar(grammar))
        except RuntimeError as error:
            reason = _LOG_PREFIX.sub("", str(error)).strip()[:500]
            raise GuideError(f"xgrammar cannot compile the guide: {reason}") from None

    def find_longer_tokens(self, start: bytes) -> NDArray[np.int64]:
        pieces, token_ids = self._sorted_tokens
        first = bisect_left(pieces, start + b"\0")
        return token_ids[first : bisect_left(pieces, start + b"\xff", first)]

    @cached_property
    def _sorted_tokens(self) -> tuple[list[bytes], NDArray[np.int64]]:
        pieces = self.vocabulary.token_bytes
        order = sorted(range(len(pieces)), key=pieces.__getitem__)
        return [pieces[id_] for id_ in order], np.array(order)


class XGrammarMatcher:
    def __init__(self, engine: XGrammarEngine, compiled: xgrammar.CompiledGrammar) -> None:
        self._engine = engine
        self._vocabulary = engine.vocabulary
        self._compiled = compiled
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._consumed: list[int] = []
        self._mask: NDArray[np.int32] | None = None

    def fill_bitmask(self, bitmask: NDArray[np.int32]) -> None:
        bitmask[:] = self._compute_mask()
        if not bitmask.any():
            raise GuideError("xgrammar cannot go on with the guide: no token fits")

    def consume(self, token_ids: Sequence[int]) -> None:
        count = self._accept(token_ids)
        self._consumed += token_ids[:count]
        self._mask = None
        if count < len(token_ids):
            raise GuideError(f"the guide does not allow token {token_ids[count]} here")

    def compute_forced_tokens(self) -> list[int]:
        token_ids = self._vocabulary.tokenize(self._find_forced_text())
        pieces = self._vocabulary.token_bytes
        # Hold back from the first token that could be the start of a longer, allowed one.
        for keep in range(max(len(token_ids) - _MAX_HELD_BACK_TOKENS, 0), len(token_ids)):
            longer = self._engine.find_longer_tokens(b"".join(pieces[i] for i in token_ids[keep:]))
            if longer.size:
                count = self._accept(token_ids[:keep])
                mask = self._fill(self._vocabulary.allocate_bitmask())
                self._matcher.rollback(count)
                if (mask[longer >> 5] >> (longer & 31) & 1).any():
                    return token_ids[:keep]
        return token_ids

    def count_allowed(self, token_ids: Sequence[int]) -> int:
        count = self._accept(token_ids)
        self._matcher.rollback(count)
        return count

    def can_end(self) -> bool:
        return is_set(self._compute_mask(), self._vocabulary.end_token_ids[0])

    def is_finished(self) -> bool:
        if not self.can_end():
            return False
        num_allowed = np.unpackbits(self._compute_mask().view(np.uint8)).sum()
        return bool(num_allowed <= len(self._vocabulary.end_token_ids))

    def fork(self) -> "XGrammarMatcher":
        twin = XGrammarMatcher(self._engine, self._compiled)
        twin.consume(self._consumed)
        return twin

    def _accept(self, token_ids: Sequence[int]) -> int:
        pieces = self._vocabulary.token_bytes
        for count, token_id in enumerate(token_ids):
            if not pieces[token_id] or not self._matcher.accept_token(token_id):
                return count
        return len(token_ids)

    def _compute_mask(self) -> NDArray[np.int32]:
        if self._mask is None:
            self._mask = self._fill(self._vocabulary.allocate_bitmask())
        return self._mask

    def _fill(self, bitmask: NDArray[np.int32]) -> NDArray[np.int32]:
        start = time.thread_time()
        self._matcher.fill_next_token_bitmask(bitmask[None])
        if time.thread_time() - start > _MAX_MASK_S:
            raise GuideError(f"the guide is too complex: a mask took over {_MAX_MASK_S:g} seconds")
        if spare_bits := -len(self._vocabulary.token_bytes) % 32:
            bitmask.view(np.uint32)[-1] &= np.uint32(0xFFFFFFFF >> spare_bits)
        return bitmask

    def _find_forced_text(self) -> str:
        try:
            return self._matcher.find_jump_forward_string()
        except UnicodeDecodeError as error:
            # The forced bytes begin or end inside a character.
            return error.object[: error.start].decode()
