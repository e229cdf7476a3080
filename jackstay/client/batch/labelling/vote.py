"""The examples' own vote on a text's label, with no language model.

Several measures say how well the text fits each label. Their weights are fitted by letting the
other examples vote on each example.
"""

import numpy as np
from numpy.typing import NDArray

from jackstay.client.batch.labelling.classifiers import NaiveBayes, Ridge
from jackstay.client.batch.labelling.embeddings import Floats, normalize
from jackstay.client.batch.labelling.search import Match, Search
from jackstay.client.batch.labelling.weights import fit_weights, log_softmax

_MAX_FITTED_EXAMPLES = 1000
_PRIOR_WEIGHT = 1.5
_PRIOR_SPREAD = 1.5
_COSINE_SCALE = 4.0
"""Measures made of cosines differ less between labels than the rest. With this, one prior suits."""


class Vote:
    def __init__(self, search: Search, answers: list[int], labels: list[str]) -> None:
        """`answers` has each example's label, as a position in `labels`."""
        self._answers = np.array(answers)
        self._num_labels = len(labels)
        self._vectors = search.vectors
        if search.vectors is not None:
            self._vector_sums = np.zeros((len(labels), search.vectors.shape[1]))
            np.add.at(self._vector_sums, self._answers, search.vectors)
        # A label's name serves as one more example of it.
        known = [*search.texts, *search.label_names], [*answers, *range(len(labels))], len(labels)
        self._naive_bayes, self._ridge = NaiveBayes(*known), Ridge(*known)

        fitted = np.random.default_rng(0).permutation(len(answers))[:_MAX_FITTED_EXAMPLES]
        measured = [self._measure(search.match(search.texts[index])) for index in fitted]
        evidence, has_examples = map(np.array, zip(*measured, strict=True))
        is_usable = has_examples[np.arange(len(fitted)), self._answers[fitted]]
        self._weights = fit_weights(
            evidence[is_usable],
            self._answers[fitted[is_usable]],
            np.full(evidence.shape[-1], _PRIOR_WEIGHT),
            _PRIOR_SPREAD,
            offsets=np.where(has_examples[is_usable], 0.0, -np.inf),
        )
        sureness = [self._combine(*each).max() for each in measured]
        self.hardest: list[int] = fitted[np.argsort(sureness, kind="stable")].tolist()
        """Examples, starting with those whose label the others are least sure of."""

    def cast(self, match: Match) -> Floats:
        """The log-probability of each label."""
        return self._combine(*self._measure(match))

    def _combine(self, evidence: Floats, has_examples: NDArray[np.bool_]) -> Floats:
        """The vote knows nothing of a label with no examples, which keeps an even share."""
        logprobs = np.full(self._num_labels, -np.log(self._num_labels))
        if has_examples.any():
            share = np.log(has_examples.mean())
            logprobs[has_examples] = log_softmax(evidence[has_examples] @ self._weights) + share
        return logprobs

    def _measure(self, match: Match) -> tuple[Floats, NDArray[np.bool_]]:
        """The evidence, shaped (labels, measures), and which labels have examples."""
        answers = np.delete(self._answers, match.own)
        counts = np.bincount(answers, minlength=self._num_labels)
        keyword_scores = np.delete(match.keyword_scores, match.own)
        best = max(keyword_scores.max(initial=0), match.label_scores.max(), 1e-9)

        def best_by_label(scores: Floats) -> Floats:
            maxima = np.zeros(self._num_labels, scores.dtype)
            np.maximum.at(maxima, answers, scores)
            return maxima

        sums = np.bincount(answers, keyword_scores, self._num_labels)
        measures = [
            np.log(np.maximum(counts, 1)),
            best_by_label(keyword_scores) / best,
            sums / np.maximum(counts, 1) / best,
            match.label_scores / best,
            self._naive_bayes.score(match.terms, match.own),
            _COSINE_SCALE * self._ridge.score(match.terms, match.own),
        ]
        if self._vectors is not None and match.vector is not None and match.cosines is not None:
            centroids = self._vector_sums.copy()
            np.subtract.at(centroids, self._answers[match.own], self._vectors[match.own])
            measures += [
                _COSINE_SCALE * best_by_label(np.delete(match.cosines, match.own)),
                _COSINE_SCALE * normalize(centroids) @ match.vector,
            ]
        return np.stack(measures, axis=1), counts > 0
