"""Tokens to text, released only once no later token can change it."""

import codecs
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from jackstay.types import FinishReason

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Draft:
    """The text of one job. It holds back half a character, and what may begin a stop word."""

    def __init__(
        self, token_bytes: list[bytes], stop_words: Sequence[str] = (), skip: str = ""
    ) -> None:
        """`skip` is a character to drop if the text begins with it."""
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.stop_words = stop_words
        self._token_bytes = token_bytes
        self._decoder = _Utf8Decoder("replace")
        self._released: list[str] = []
        self._held = ""
        self._num_searched = 0
        self._skip = skip

    @property
    def text(self) -> str:
        return "".join(self._released) + self._held

    def add(self, token_ids: list[int]) -> None:
        self.token_ids += token_ids
        self._held += self._decoder.decode(b"".join([self._token_bytes[i] for i in token_ids]))
        if self._skip and self._held:
            self._held, self._skip = self._held.removeprefix(self._skip), ""

    def token_ids_of_text(self) -> list[int]:
        """The tokens without those that hold any part of the stop word or of half a character."""
        ends = accumulate(len(self._token_bytes[i]) for i in self.token_ids)
        return self.token_ids[: bisect_right(list(ends), len(self.text.encode()))]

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
        return [len(self._held) - start for _, start in sorted(spans)]

    def stop(self, num_dropped: int) -> None:
        self._held = self._held[:-num_dropped]
        self.finish_reason = "stop"

    def release(self) -> str:
        """The text that has become certain since the last call."""
        end = len(self._held)
        if self.stop_words and not self.finish_reason:
            end = min(self._find_beginning(word) for word in self.stop_words)
            self._num_searched -= end
        text, self._held = self._held[:end], self._held[end:]
        self._released.append(text)
        return text

    def _find_beginning(self, word: str) -> int:
        """Where the held text ends in an unfinished `word`, or else its length."""
        start = max(len(self._held) - len(word), -1)
        while (start := self._held.find(word[0], start + 1)) >= 0:
            if word.startswith(self._held[start:]):
                return start
        return len(self._held)


class Opening:
    """Drops a tag from the start of a text that arrives in pieces, and the blanks around it."""

    def __init__(self, tag: str) -> None:
        self.has_tag: bool | None = None
        """None until there is enough text to tell."""
        self._tag = tag
        self._held = ""
        self._is_past = False

    def strip(self, text: str, is_last: bool) -> str:
        if self.has_tag is None:
            text = self._held = (self._held + text).lstrip()
            if self._tag.startswith(text) and text != self._tag and not is_last:
                return ""
            self.has_tag = text.startswith(self._tag)
            text = text.removeprefix(self._tag)
        if not self._is_past:
            text = text.lstrip()
            self._is_past = bool(text)
        return text
