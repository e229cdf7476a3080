"""From logits to one token, and its log-probability."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jackstay.core.runtime import Job, TokenLogprob
from jackstay.errors import RequestError

Mask = NDArray[np.bool_]
Logits = NDArray[np.float32]
TokenIds = NDArray[np.intp]

NO_TOKEN_LEFT = "bad_words and min_tokens forbid every token that may come next"


class Sampler:
    """One job's sampling settings, applied to logits in the host's memory."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._rng: np.random.Generator | None = None
        self._draws: list[float] = []
        bias = job.sampling.get("logit_bias", {})
        self._bias = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)

    def sample(self, logits: Logits, point: "SamplePoint") -> TokenLogprob:
        """May overwrite `logits`."""
        if not point.needs_logprob:
            return TokenLogprob(self._choose(logits, point), 0.0)
        token = self._choose(logits.copy(), point) if point.target is None else point.target
        return _compute_logprob(logits, point.mask, token, self.job.num_top_logprobs or 0)

    def draw(self, position: int) -> float:
        """The random number of a position. A seed thus gives one reply however it is batched."""
        self._rng = self._rng or np.random.default_rng(self.job.sampling.get("seed", 0))
        index = position - len(self.job.prompt)
        self._draws += self._rng.random(max(index + 1 - len(self._draws), 0)).tolist()
        return self._draws[index]

    def compute_biases(
        self, point: "SamplePoint"
    ) -> Iterator[tuple[TokenIds, NDArray[np.floating] | float]]:
        """Distinct tokens and what to add to their logits, for each setting that works that way."""
        job, settings, end = self.job, self.job.sampling, point.position
        if settings.get("logit_bias"):
            yield self._bias
        presence = settings.get("presence_penalty", 0)
        frequency = settings.get("frequency_penalty", 0)
        if presence or frequency:
            reply = np.array(point.tokens[len(job.prompt) : end], np.intp)
            seen, counts = np.unique(reply, return_counts=True)
            yield seen, -(presence + frequency * counts)
        banned = {
            last for *lead, last in job.bad_words if point.tokens[end - len(lead) : end] == lead
        }
        if end - len(job.prompt) < settings.get("min_tokens", 0):
            banned.update(job.end_token_ids)
        if banned:
            yield np.fromiter(banned, np.intp), -np.inf

    def _choose(self, logits: Logits, point: "SamplePoint") -> int:
        if (factor := self.job.sampling.get("repetition_penalty", 1)) != 1:
            seen = np.array(point.tokens[: point.position])
            scores = logits[seen].astype(np.float64)
            scores = np.where(scores > 0, scores / factor, scores * factor)
            logits[seen] = scores.clip(-1e30, 1e30)
        for token_ids, bias in self.compute_biases(point):
            logits[token_ids] += bias

        is_greedy = not self.job.sampling.get("temperature")
        best = int(logits.argmax())
        if point.mask is not None and not (is_greedy and point.mask[best]):
            logits = np.where(point.mask, logits, -np.inf)
            best = int(logits.argmax())
        if logits[best] == -np.inf:
            raise RequestError(NO_TOKEN_LEFT)
        if is_greedy:
            return best
        return self._choose_at_random(logits - logits[best], self.draw(point.position))

    def _choose_at_random(self, gaps: Logits, draw: float) -> int:
        """Temperature, top-k, top-p, then min-p: the order of transformers."""
        settings = self.job.sampling
        temperature, top_k = settings["temperature"], settings.get("top_k", 0)
        # Beyond 30 nats below the best token, the chance is too small to matter.
        token_ids = np.flatnonzero(gaps >= -min(30 * temperature, 1e30))
        if 0 < top_k < len(token_ids):
            likeliest = np.argpartition(gaps[token_ids], -top_k)[-top_k:]
            token_ids = np.sort(token_ids[likeliest])
        weights = np.exp(gaps[token_ids].astype(np.float64) / temperature)
        floor = max(settings.get("min_p", 0), _nucleus_floor(weights, settings.get("top_p", 1)))
        totals = np.cumsum(np.where(weights >= floor, weights, 0))
        return int(token_ids[np.searchsorted(totals, draw * totals[-1], side="right")])


@dataclass(slots=True)
class SamplePoint:
    """A place where a job needs the token that follows `tokens[:position]`."""

    sampler: Sampler
    tokens: list[int]
    position: int
    mask: Mask | None = None
    target: int | None = None
    """A prompt token to score. Nothing is chosen then."""

    @property
    def needs_logprob(self) -> bool:
        return self.target is not None or self.sampler.job.num_top_logprobs is not None


def _compute_logprob(logits: Logits, mask: Mask | None, token: int, num_top: int) -> TokenLogprob:
    allowed = None if mask is None else np.flatnonzero(mask)
    scores = logits if allowed is None else logits[allowed]
    highest = scores.max()
    log_total = float(highest) + math.log(np.exp(scores - highest).sum())
    top: tuple[tuple[int, float], ...] = ()
    if num_top := min(num_top, len(scores)):
        places = np.argpartition(scores, -num_top)[-num_top:]
        token_ids = (places if allowed is None else allowed[places]).tolist()
        token_ids.sort(key=lambda each: (-logits[each], each))
        top = tuple((each, float(logits[each]) - log_total) for each in token_ids)
    return TokenLogprob(token, float(logits[token]) - log_total, top)


def _nucleus_floor(weights: NDArray[np.float64], top_p: float) -> float:
    """The least weight in the smallest set of tokens that holds `top_p` of the total."""
    if top_p >= 1:
        return 0
    total = weights.sum()
    # Tokens below this weight cannot reach the nucleus even all together, so skip sorting them.
    descending = -np.sort(-weights[weights >= (1 - top_p) * total / len(weights)])
    last = np.searchsorted(np.cumsum(descending), top_p * total)
    return descending[min(last, len(descending) - 1)]
