"""Weighing several kinds of evidence for each label, as a conditional logit model does."""

import numpy as np
from numpy.typing import NDArray

from jackstay.client.batch.labelling.embeddings import Floats

_MIN_SHARE_OF_PRIOR = 0.1
_MAX_NEWTON_STEPS = 50
_TOLERANCE = 1e-4


def log_softmax(scores: Floats) -> Floats:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def fit_weights(
    evidence: Floats,
    answers: NDArray[np.intp],
    prior: Floats,
    prior_spread: float,
    offsets: Floats | float = 0.0,
) -> Floats:
    """The weights that make `answers` likeliest under `softmax(evidence @ weights + offsets)`.

    `evidence` is shaped (examples, labels, kinds). With few examples the weights stay near `prior`.
    None falls below a tenth of its prior: evidence that seems to speak against its own label is
    noise, and where the examples show nothing, it should still break the tie.
    """
    weights = _MIN_SHARE_OF_PRIOR * prior
    is_free = np.ones(len(prior), bool)
    while is_free.any():
        fixed = offsets + evidence[:, :, ~is_free] @ weights[~is_free]
        fitted = _maximize(evidence[:, :, is_free], answers, prior[is_free], prior_spread, fixed)
        margins = fitted - weights[is_free]
        if margins.min() >= 0:
            weights[is_free] = fitted
            break
        is_free[np.flatnonzero(is_free)[margins.argmin()]] = False
    return weights


def _maximize(
    evidence: Floats,
    answers: NDArray[np.intp],
    prior: Floats,
    spread: float,
    offsets: Floats | float,
) -> Floats:
    """Newton's method, with its step halved until it helps. The loss is convex."""
    right = np.arange(len(answers)), answers

    def compute_loss(weights: Floats) -> float:
        penalty = np.sum((weights - prior) ** 2) / (2 * spread**2)
        return float(penalty - log_softmax(evidence @ weights + offsets)[right].sum())

    weights = prior.astype(float)
    for _ in range(_MAX_NEWTON_STEPS):
        weighted = np.exp(log_softmax(evidence @ weights + offsets))[:, :, None] * evidence
        expected = weighted.sum(axis=1)
        gradient = (expected - evidence[right]).sum(axis=0) + (weights - prior) / spread**2
        covariance = np.tensordot(weighted, evidence, ([0, 1], [0, 1])) - expected.T @ expected
        step = np.linalg.solve(covariance + np.eye(len(prior)) / spread**2, gradient)
        loss = compute_loss(weights)
        while np.abs(step).max() > _TOLERANCE and compute_loss(weights - step) > loss:
            step /= 2
        weights = weights - step
        if np.abs(step).max() <= _TOLERANCE:
            break
    return weights
