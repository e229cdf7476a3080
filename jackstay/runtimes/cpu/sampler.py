"""From logits to one token."""

import numpy as np
from numpy.typing import NDArray

from jackstay.errors import RequestError
from jackstay.runtimes.protocol import Job

Mask = NDArray[np.bool_]


class Sampler:
    """Draws one random number per token, so a seed gives one reply however it is batched."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._settings = job.sampling
        self._rng = np.random.default_rng(job.sampling.seed) if job.sampling.temperature else None

    def pick(self, logits: NDArray[np.float32], mask: Mask | None, tokens: list[int]) -> int:
        """Choose what follows `tokens`, the prompt and the reply so far. Overwrites `logits`."""
        self._penalize(logits, tokens)
        for *lead, last in self._settings.bad_words:
            if tokens[len(tokens) - len(lead) :] == lead:
                logits[last] = -np.inf
        if len(tokens) - len(self._job.prompt) < self._settings.min_tokens:
            logits[list(self._job.end_token_ids)] = -np.inf

        best = int(logits.argmax())
        if mask is not None and (self._rng or not mask[best]):
            logits = np.where(mask, logits, -np.inf)
            best = int(logits.argmax())
        if logits[best] == -np.inf:
            raise RequestError("bad_words and min_tokens forbid every token that may come next")
        return self._draw(logits - logits[best], self._rng) if self._rng else best

    def _penalize(self, logits: NDArray[np.float32], tokens: list[int]) -> None:
        settings = self._settings
        if settings.repetition_penalty != 1:
            seen, factor = np.array(tokens), settings.repetition_penalty
            scores = logits[seen].astype(np.float64)
            scores = np.where(scores > 0, scores / factor, scores * factor)
            logits[seen] = scores.clip(-1e30, 1e30)
        if settings.presence_penalty or settings.frequency_penalty:
            reply = np.array(tokens[len(self._job.prompt) :], np.intp)
            seen, counts = np.unique(reply, return_counts=True)
            logits[seen] -= settings.presence_penalty + settings.frequency_penalty * counts

    def _draw(self, gaps: NDArray[np.float32], rng: np.random.Generator) -> int:
        """Temperature, top-k, top-p, then min-p: the order of transformers."""
        settings = self._settings
        # Beyond 30 nats below the best token, the chance is too small to matter.
        token_ids = np.flatnonzero(gaps >= -min(30 * settings.temperature, 1e30))
        if 0 < settings.top_k < len(token_ids):
            likeliest = np.argpartition(gaps[token_ids], -settings.top_k)[-settings.top_k :]
            token_ids = np.sort(token_ids[likeliest])
        weights = np.exp(gaps[token_ids].astype(np.float64) / settings.temperature)
        floor = max(settings.min_p, _nucleus_floor(weights, settings.top_p))
        totals = np.cumsum(np.where(weights >= floor, weights, 0))
        return int(token_ids[np.searchsorted(totals, rng.random() * totals[-1], side="right")])


def _nucleus_floor(weights: NDArray[np.float64], top_p: float) -> float:
    """The least weight in the smallest set of tokens that holds `top_p` of the total."""
    if top_p >= 1:
        return 0
    total = weights.sum()
    # Tokens below this weight cannot reach the nucleus even all together, so skip sorting them.
    descending = -np.sort(-weights[weights >= (1 - top_p) * total / len(weights)])
    last = np.searchsorted(np.cumsum(descending), top_p * total)
    return descending[min(last, len(descending) - 1)]
