"""Tokens to text, released only once no later token can change it."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from itertools import accumulate
from typing import NamedTuple

from jackstay.core.runtime import TokenLogprob, Update
from jackstay.types import FinishReason, QuoteSpan

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_TOKENS_PER_SEARCH = 32

MayStop = Callable[[int], Awaitable[bool]]
"""Whether a stop word counts. It is told how many characters the word would cut off."""


class Piece(NamedTuple):
    """Text that has become certain."""

    text: str
    logprobs: Sequence[TokenLogprob] = ()
    end_logprob: float = 0.0
    quotes: Sequence[QuoteSpan] = ()
    """They come after the last text of a guided stretch."""
    has_seam: bool = False
    """Whether the first of `logprobs` begins with a space that is no part of the text."""


class Detokenizer:
    """The text of one job. It holds back half a character, and what may begin a stop word."""

    def __init__(
        self,
        token_bytes: list[bytes],
        stop_words: Sequence[str] = (),
        skip: str = "",
        keeps_stop: bool = False,
    ) -> None:
        """`skip` is a character to drop if the text begins with it."""
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.num_forced_tokens = 0
        self.stop_words = sorted(stop_words)
        self._max_word_len = max(map(len, stop_words), default=0)
        self._token_bytes = token_bytes
        self._decoder = _Utf8Decoder("replace")
        self._released: list[str] = []
        self._held = ""
        self._num_searched = 0
        self._skip = skip
        self._keeps_stop = keeps_stop
        self._num_skipped = 0
        self._logprobs: list[TokenLogprob] = []
        self._num_released_logprobs = 0

    @property
    def text(self) -> str:
        return "".join(self._released) + self._held

    @property
    def num_tokens(self) -> int:
        """A skipped space that is a token by itself counts with the token after it."""
        is_alone = self._num_skipped and len(self._token_bytes[self.token_ids[0]]) == 1
        return len(self.token_ids) - bool(is_alone)

    async def read(
        self,
        updates: AsyncGenerator[Update, None],
        may_stop: MayStop | None = None,
        min_tokens: int = 0,
    ) -> AsyncGenerator[Piece, None]:
        """A piece for each update, until the job ends, or a stop word after `min_tokens`."""
        async with aclosing(updates):
            async for update in updates:
                yield await self.take(update, may_stop, min_tokens)
                if self.finish_reason:
                    return

    async def take(
        self, update: Update, may_stop: MayStop | None = None, min_tokens: int = 0
    ) -> Piece:
        self._logprobs += update.logprobs
        if self.stop_words:
            num_early = max(min_tokens - len(self.token_ids), 0)
            self._add_unsearched(update.token_ids[:num_early])
            await self._add_until_stop(update.token_ids[num_early:], may_stop)
        else:
            self.add(update.token_ids)
        end_logprob = 0.0 if self.finish_reason else update.end_logprob
        self.finish_reason = self.finish_reason or update.finish_reason
        self.num_forced_tokens = min(update.num_forced_tokens, self.num_tokens)
        has_seam = bool(self._num_skipped) and not self._num_released_logprobs
        return Piece(self.release(), self._release_logprobs(), end_logprob, has_seam=has_seam)

    def add(self, token_ids: list[int]) -> None:
        self.token_ids += token_ids
        self._held += self._decoder.decode(b"".join([self._token_bytes[i] for i in token_ids]))
        if self._skip and self._held:
            self._num_skipped = int(self._held.startswith(self._skip))
            self._held, self._skip = self._held[self._num_skipped :], ""

    def token_ids_of_text(self) -> list[int]:
        """The tokens without those that hold any part of the stop word or of half a character."""
        return self.token_ids[: bisect_right(self._find_token_ends(), self._count_bytes())]

    def find_stops(self) -> list[int]:
        """For each stop word completed since the last call, how many characters it would drop.

        They come in the order of their ends, so how tokens were grouped makes no difference.
        """
        spans = []
        for word in self.stop_words:
            start = max(self._num_searched - len(word), -1)
            while (start := self._held.find(word, start + 1)) >= 0:
                spans.append((start + len(word), start))
        self._num_searched = len(self._held)
        return [len(self._held) - (end if self._keeps_stop else at) for end, at in sorted(spans)]

    def stop(self, num_dropped: int) -> None:
        self._held = self._held[: len(self._held) - num_dropped]
        self.finish_reason = "stop"
        if self._logprobs:  # Keep those of the tokens that begin inside the text.
            del self._logprobs[bisect_left([0, *self._find_token_ends()], self._count_bytes()) :]

    def release(self) -> str:
        """The text that has become certain since the last call."""
        end = len(self._held)
        if self.stop_words and not self.finish_reason:
            end = self._find_unfinished_word()
            self._num_searched -= end
        text, self._held = self._held[:end], self._held[end:]
        self._released.append(text)
        return text

    async def _add_until_stop(self, token_ids: list[int], may_stop: MayStop | None) -> None:
        """A guide can force thousands of tokens at once, too many to search one by one."""
        for start in range(0, len(token_ids), _TOKENS_PER_SEARCH):
            some = token_ids[start : start + _TOKENS_PER_SEARCH]
            if len(some) > 1 and not self._would_complete_word(some):
                self._add_unsearched(some)
                continue
            for token_id in some:
                self.add([token_id])
                for num_dropped in self.find_stops():
                    if may_stop is None or await may_stop(num_dropped):
                        self.stop(num_dropped)
                        return

    def _add_unsearched(self, token_ids: list[int]) -> None:
        self.add(token_ids)
        self._num_searched = len(self._held)

    def _would_complete_word(self, token_ids: list[int]) -> bool:
        data = b"".join([self._decoder.getstate()[0], *(self._token_bytes[i] for i in token_ids)])
        before = self._held[-self._max_word_len :]
        text = before + data.decode(errors="replace")
        return any(
            text.find(word, max(len(before) - len(word) + 1, 0)) >= 0 for word in self.stop_words
        )

    def _release_logprobs(self) -> list[TokenLogprob]:
        """They wait while any text is held back, since a stop word may yet drop their tokens."""
        if self._held or not (self.num_tokens or self.finish_reason):
            return []
        new = self._logprobs[self._num_released_logprobs :]
        self._num_released_logprobs += len(new)
        return new

    def _find_token_ends(self) -> list[int]:
        return list(accumulate(len(self._token_bytes[i]) for i in self.token_ids))

    def _count_bytes(self) -> int:
        return len(self.text.encode()) + self._num_skipped

    def _find_unfinished_word(self) -> int:
        """Where the held text ends in the start of a stop word, or else its length."""
        words, held = self.stop_words, self._held
        for start in range(max(len(held) - self._max_word_len + 1, 0), len(held)):
            index = bisect_right(words, held[start:])
            if index < len(words) and words[index].startswith(held[start:]):
                return start
        return len(held)
