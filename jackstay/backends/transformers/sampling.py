"""`engine.sampler` for a batch of logits on an accelerator. Only tokens return to the host."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jackstay.core.runtime import TokenLogprob
from jackstay.engine.runner import Sample
from jackstay.engine.sampler import NO_TOKEN_LEFT, SamplePoint
from jackstay.errors import RequestError

MAX_ROWS = 64
"""Sampling makes several float32 copies of its rows, so it takes this many at a time."""


def sample_on_device(logits: Tensor, points: list[SamplePoint]) -> list[Sample]:
    return [
        partial(_require, sample)
        for start in range(0, len(points), MAX_ROWS)
        for sample in _sample(logits[start : start + MAX_ROWS], points[start : start + MAX_ROWS])
    ]


def _require(sample: TokenLogprob | None) -> TokenLogprob:
    if sample is None:
        raise RequestError(NO_TOKEN_LEFT)
    return sample


def _sample(logits: Tensor, points: list[SamplePoint]) -> list[TokenLogprob | None]:
    logits = logits.to(torch.float32, copy=True)
    if masks := {row: point.mask for row, point in enumerate(points) if point.mask is not None}:
        is_allowed = _upload(np.stack(list(masks.values())), logits, torch.bool)
        logits[list(masks)] = logits[list(masks)].where(is_allowed, -torch.inf)
    logprobs = logits.log_softmax(-1) if any(point.needs_logprob for point in points) else None

    choosing = {row: point for row, point in enumerate(points) if point.target is None}
    _penalize_repeats(logits, choosing)
    _add_biases(logits, choosing)
    highest, tokens = logits.max(-1)
    if drawing := {r: p for r, p in choosing.items() if p.sampler.job.sampling.get("temperature")}:
        rows = list(drawing)
        tokens[rows] = _draw(logits[rows] - highest[rows, None], list(drawing.values()))
    chosen = tokens.where(highest > -torch.inf, -1).tolist()

    token_ids = [t if p.target is None else p.target for p, t in zip(points, chosen, strict=True)]
    samples = [TokenLogprob(token, 0.0) for token in token_ids]
    if logprobs is not None:
        samples = _read_logprobs(logprobs, token_ids, points)
    return [sample if sample.token_id >= 0 else None for sample in samples]


def _penalize_repeats(logits: Tensor, points: dict[int, SamplePoint]) -> None:
    changes = [
        (row, np.unique(point.tokens[: point.position]), factor)
        for row, point in points.items()
        if (factor := point.sampler.job.sampling.get("repetition_penalty", 1)) != 1
    ]
    if changes:
        places, factors = _upload_changes(changes, logits)
        seen = logits[places]
        scaled = torch.where(seen > 0, seen / factors, seen * factors).clamp(-1e30, 1e30)
        logits[places] = scaled.where(seen > -torch.inf, seen)


def _add_biases(logits: Tensor, points: dict[int, SamplePoint]) -> None:
    changes = [
        (row, token_ids, bias)
        for row, point in points.items()
        for token_ids, bias in point.sampler.compute_biases(point)
    ]
    if changes:
        logits.index_put_(*_upload_changes(changes, logits), accumulate=True)


def _draw(gaps: Tensor, points: list[SamplePoint]) -> Tensor:
    """`gaps` are the logits less their row's highest."""

    def read(name: str, default: float) -> Tensor:
        return _upload([[p.sampler.job.sampling.get(name) or default] for p in points], gaps)

    temperature, top_p = read("temperature", 1).clamp(min=1e-30), read("top_p", 1)
    num_kept = read("top_k", gaps.shape[1]).clamp(max=gaps.shape[1]).long()
    descending = gaps.sort(descending=True).values
    cumulative = (descending / temperature).exp().cumsum(-1)
    nucleus = top_p * cumulative.gather(1, num_kept - 1)
    num_in_nucleus = (cumulative < nucleus).sum(-1, keepdim=True) + 1
    num_kept = num_kept.where(top_p >= 1, num_kept.minimum(num_in_nucleus))

    weights = (gaps / temperature).exp()
    is_kept = (gaps >= descending.gather(1, num_kept - 1)) & (weights >= read("min_p", 0))
    totals = weights.where(is_kept, 0).cumsum(-1)
    draws = _upload([[point.sampler.draw(point.position)] for point in points], gaps)
    # A parallel sum may round so that it seems to grow at a token of no weight, or not to reach.
    is_past = (totals > draws * totals[:, -1:]) & is_kept & (weights > 0)
    return is_past.int().argmax(-1).where(is_past.any(-1), gaps.argmax(-1))


def _read_logprobs(
    logprobs: Tensor, token_ids: list[int], points: list[SamplePoint]
) -> list[TokenLogprob]:
    counts = [point.sampler.job.num_top_logprobs or 0 for point in points]
    own = logprobs[list(range(len(points))), token_ids].tolist()
    values, top_ids = (each.tolist() for each in logprobs.topk(min(max(counts), logprobs.shape[1])))
    samples = []
    for row, token in enumerate(token_ids):
        top = list(zip(top_ids[row], values[row], strict=True))[: counts[row]]
        samples.append(TokenLogprob(token, own[row], tuple(t for t in top if t[1] > -torch.inf)))
    return samples


def _upload_changes(
    changes: list[tuple[int, Any, Any]], logits: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """From (row, token ids, a value for each or for all) to places in the logits, and values."""
    columns = zip(*(np.broadcast_arrays(*change) for change in changes), strict=True)
    rows, token_ids, values = map(np.concatenate, columns)
    places = _upload(rows, logits, torch.long), _upload(token_ids, logits, torch.long)
    return places, _upload(values, logits)


def _upload(values: Any, beside: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to(beside.device)
