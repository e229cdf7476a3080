"""Two classifiers over a text's terms. Each can score as if some examples had not been there.

They learn from `texts`, whose labels are `answers`: positions in a list of `num_labels`.
"""

import math
from collections import Counter

import numpy as np

from jackstay.client.batch.labelling.embeddings import Floats
from jackstay.client.batch.labelling.search import split_terms

_TERM_SMOOTHING = 0.05
_RIDGE_PENALTY = 0.5
_MAX_RIDGE_TEXTS = 1500
"""Its fit takes time that grows with the cube of this. Of more texts, it learns from a sample."""


class NaiveBayes:
    """How typical a text's terms are of each label's examples taken together."""

    def __init__(self, texts: list[str], answers: list[int], num_labels: int) -> None:
        self._answers = np.array(answers)
        self._counts: dict[str, Counter[int]] = {}
        self._totals = np.zeros(num_labels)
        for text, answer in zip(texts, answers, strict=True):
            terms = set(split_terms(text))
            self._totals[answer] += len(terms)
            for term in terms:
                self._counts.setdefault(term, Counter())[answer] += 1

    def score(self, terms: list[str], own: list[int]) -> Floats:
        """The mean log-likelihood of a term, without `own`: the examples with this very text."""
        known = [self._counts[term] for term in dict.fromkeys(terms) if term in self._counts]
        counts = np.zeros((len(known), len(self._totals)))
        for row, by_label in zip(counts, known, strict=True):
            row[list(by_label)] = list(by_label.values())
        num_own = np.bincount(self._answers[own], minlength=len(self._totals))
        counts = np.maximum(counts - num_own, 0)
        counts = counts[counts.any(axis=1)]
        totals = np.maximum(self._totals - num_own * len(known), 0) + _TERM_SMOOTHING * len(
            self._counts
        )
        return np.log((counts + _TERM_SMOOTHING) / totals).sum(axis=0) / max(len(counts), 1)


class Ridge:
    """Kernel ridge regression on TF-IDF cosines. It finds the terms that tell like labels apart."""

    def __init__(self, texts: list[str], answers: list[int], num_labels: int) -> None:
        sample = np.random.default_rng(0).permutation(len(texts))[:_MAX_RIDGE_TEXTS]
        self._positions = {index: position for position, index in enumerate(sample.tolist())}
        documents = [list(dict.fromkeys(split_terms(texts[index]))) for index in sample]
        postings: dict[str, list[int]] = {}
        for position, terms in enumerate(documents):
            for term in terms:
                postings.setdefault(term, []).append(position)
        self._postings = {term: np.array(each) for term, each in postings.items()}
        self._squared_idf = {
            term: (1 + math.log((1 + len(sample)) / (1 + len(each)))) ** 2
            for term, each in postings.items()
        }
        self._norms = np.array([self._compute_norm(terms) for terms in documents])
        gram = np.array([self._compute_cosines(terms) for terms in documents])
        self._inverse = np.linalg.inv(gram + _RIDGE_PENALTY * np.eye(len(sample)))
        targets = np.array(answers)[sample, None] == np.arange(num_labels)
        self._coefficients = self._inverse @ targets

    def score(self, terms: list[str], own: list[int]) -> Floats:
        """About 1 for the right label and 0 for the others."""
        cosines = self._compute_cosines([t for t in dict.fromkeys(terms) if t in self._postings])
        scores = cosines @ self._coefficients
        if left_out := [self._positions[index] for index in own if index in self._positions]:
            # The block inverse formula gives the fit without them, with no need to fit again.
            rows = self._inverse[left_out]
            scores -= (
                rows @ cosines @ np.linalg.solve(rows[:, left_out], self._coefficients[left_out])
            )
        return scores

    def _compute_cosines(self, terms: list[str]) -> Floats:
        products = np.zeros(len(self._norms))
        for term in terms:
            products[self._postings[term]] += self._squared_idf[term]
        return products / self._norms / (self._compute_norm(terms) or 1)

    def _compute_norm(self, terms: list[str]) -> float:
        return math.sqrt(sum(self._squared_idf[term] for term in terms))
