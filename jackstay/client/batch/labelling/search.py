"""How near a text is to each example: by BM25, and by embeddings where there is a model."""

import asyncio
import hashlib
from itertools import pairwise
from typing import NamedTuple

import bm25s
import numpy as np
import regex

from jackstay.client.batch.labelling.embeddings import Embedder, Floats
from jackstay.client.batch.values import normalize_text

_MAX_SEARCHED_CHARS = 4000
_EMBEDDING_BATCH_SIZE = 32
_WORD = regex.compile(r"\w+|\p{So}")
_IDEOGRAPH = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]")


def split_terms(text: str) -> list[str]:
    """Words, pairs of words, and four-letter pieces that match across endings and typos."""
    words = _WORD.findall(normalize_text(text[:_MAX_SEARCHED_CHARS]))
    terms = [f"{first}+{second}" for first, second in pairwise(["^", *words])]
    for word in words:
        padded, size = f" {word} ", 2 if _IDEOGRAPH.search(word) else 4
        terms += [f"<{word}>", *(padded[at : at + size] for at in range(len(padded) - size + 1))]
    return terms or ["<>"]


class Match(NamedTuple):
    """One text, compared with every example."""

    terms: list[str]
    keyword_scores: Floats
    label_scores: Floats
    """BM25 scores of the labels' own names."""
    vector: Floats | None
    cosines: Floats | None
    own: list[int]
    """The examples with this very text. They would give its answer away, and must not be used."""

    def find_nearest(self, count: int) -> list[int]:
        """The nearest first, and among equals the one that comes first in the file."""
        scores = (self.keyword_scores if self.cosines is None else self.cosines).copy()
        scores[self.own] = -np.inf
        if (count := min(count, len(scores) - len(self.own))) <= 0:
            return []
        near = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        return near[np.argsort(-scores[near], kind="stable")[:count]].tolist()


class Search:
    def __init__(self, texts: list[str], labels: list[str]) -> None:
        self.texts = texts
        self.vectors: Floats | None = None
        self._embedder: Embedder | None = None
        self._by_identity: dict[bytes, list[int]] = {}
        for index, text in enumerate(texts):
            self._by_identity.setdefault(_identify(text), []).append(index)
        self.label_names = [label.replace("_", " ") for label in labels]
        self._bm25 = bm25s.BM25()
        self._bm25.index([*map(split_terms, [*texts, *self.label_names])], show_progress=False)

    async def add_embeddings(self, embedder: Embedder) -> None:
        """A batch at a time, so that Ctrl-C is heard. Texts of like length need less padding."""
        order = np.argsort([len(text) for text in self.texts], kind="stable")
        batches = []
        for start in range(0, len(order), _EMBEDDING_BATCH_SIZE):
            indexes = order[start : start + _EMBEDDING_BATCH_SIZE]
            texts = [self.texts[index][:_MAX_SEARCHED_CHARS] for index in indexes]
            batches.append(await asyncio.to_thread(embedder.embed, texts))
        self.vectors = np.concatenate(batches)[np.argsort(order)]
        self._embedder = embedder

    def match(self, text: str) -> Match:
        terms, own = split_terms(text), self._by_identity.get(_identify(text), [])
        scores = np.split(self._bm25.get_scores(terms), [len(self.texts)])
        if self._embedder is None or self.vectors is None:
            return Match(terms, scores[0], scores[1], None, None, own)
        vector = (
            self.vectors[own[0]] if own else self._embedder.embed([text[:_MAX_SEARCHED_CHARS]])[0]
        )
        return Match(terms, scores[0], scores[1], vector, self.vectors @ vector, own)


def _identify(text: str) -> bytes:
    return hashlib.sha256(normalize_text(text).encode(errors="replace")).digest()
