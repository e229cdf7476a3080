"""From logits to one token."""

import numpy as np
from numpy.typing import NDArray

from jackstay.core.runtime import Job
from jackstay.errors import RequestError

Mask = NDArray[np.bool_]


class Sampler:
    """Draws one random number per token, so a seed gives one reply however it is batched."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._settings = job.sampling
        is_greedy = not job.sampling.get("temperature")
        self._rng = None if is_greedy else np.random.default_rng(job.sampling.get("seed", 0))

    def pick(self, logits: NDArray[np.float32], mask: Mask | None, tokens: list[int]) -> int:
        """Choose what follows `tokens`, the prompt and the reply so far. Overwrites `logits`."""
        self._penalize(logits, tokens)
        for *lead, last in self._job.bad_words:
            if tokens[len(tokens) - len(lead) :] == lead:
                logits[last] = -np.inf
        if len(tokens) - len(self._job.prompt) < self._settings.get("min_tokens", 0):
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
        if (factor := settings.get("repetition_penalty", 1)) != 1:
            seen = np.array(tokens)
            scores = logits[seen].astype(np.float64)
            scores = np.where(scores > 0, scores / factor, scores * factor)
            logits[seen] = scores.clip(-1e30, 1e30)
        presence = settings.get("presence_penalty", 0)
        frequency = settings.get("frequency_penalty", 0)
        if presence or frequency:
            reply = np.array(tokens[len(self._job.prompt) :], np.intp)
            seen, counts = np.unique(reply, return_counts=True)
            logits[seen] -= presence + frequency * counts

    def _draw(self, gaps: NDArray[np.float32], rng: np.random.Generator) -> int:
        """Temperature, top-k, top-p, then min-p: the order of transformers."""
        settings = self._settings
        temperature, top_k = settings["temperature"], settings.get("top_k", 0)
        # Beyond 30 nats below the best token, the chance is too small to matter.
        token_ids = np.flatnonzero(gaps >= -min(30 * temperature, 1e30))
        if 0 < top_k < len(token_ids):
            likeliest = np.argpartition(gaps[token_ids], -top_k)[-top_k:]
            token_ids = np.sort(token_ids[likeliest])
        weights = np.exp(gaps[token_ids].astype(np.float64) / temperature)
        floor = max(settings.get("min_p", 0), _nucleus_floor(weights, settings.get("top_p", 1)))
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
