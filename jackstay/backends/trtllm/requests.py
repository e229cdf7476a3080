"""From a job to executor requests that mean the same to TensorRT-LLM, or to a refusal."""

import hashlib
import secrets
from dataclasses import replace

from jackstay.backends.trtllm.driver import ExecutorRequest
from jackstay.backends.trtllm.features import MAX_SCALE, is_greedy
from jackstay.core.runtime import Job
from jackstay.errors import RequestError
from jackstay.types import SamplingParams

MAX_TOP_K = 1024
"""TensorRT-LLM lowers a larger one, and says so only in its log."""


def make_request(job: Job, num_logits: int) -> ExecutorRequest:
    if job.guide and job.bad_words:
        raise RequestError(
            "`bad_words` cannot go with a guide on TensorRT-LLM: between them they could forbid "
            "every token. Leave the words out of the guide instead."
        )
    sampling = job.sampling
    return ExecutorRequest(
        job.prompt,
        job.max_tokens,
        job.end_token_ids,
        _read_filters(sampling, num_logits) | _read_penalties(sampling, len(job.prompt)),
        bad_words=[list(word) for word in job.bad_words],
        logit_bias=sampling.get("logit_bias", {}),
        grammar=job.guide.grammar if job.guide else None,
        stream=job.stream,
        request_id=job.request_id,
        cache_salt=int.from_bytes(hashlib.blake2b(job.cache.partition, digest_size=8).digest()),
        num_top_logprobs=job.num_top_logprobs,
    )


def make_scoring_request(job: Job) -> ExecutorRequest:
    """Tokens that come from the KV cache get no logits, so this one has a salt of its own."""
    return ExecutorRequest(
        job.prompt,
        max_tokens=1,
        request_id=job.request_id,
        cache_salt=secrets.randbits(64),
        num_top_logprobs=job.num_top_logprobs,
        score_from=job.score_from,
    )


def forbid_ending(request: ExecutorRequest, num_tokens: int) -> ExecutorRequest:
    """The first tokens of a reply. TensorRT-LLM's own `min_tokens` holds back `end_id` alone."""
    bad_words = request.bad_words + [[token_id] for token_id in request.end_token_ids]
    return replace(request, max_tokens=num_tokens, bad_words=bad_words)


def continue_after(request: ExecutorRequest, token_ids: list[int]) -> ExecutorRequest:
    sampling = dict(request.sampling)
    if "seed" in sampling:  # The same seed would repeat the same draws.
        sampling["seed"] = int(sampling["seed"]) ^ 1
    return replace(
        request,
        prompt=request.prompt + token_ids,
        max_tokens=request.max_tokens - len(token_ids),
        sampling=sampling,
    )


def _read_filters(sampling: SamplingParams, num_logits: int) -> dict[str, float]:
    if is_greedy(sampling):
        return {"top_k": 1}
    if sampling["temperature"] > MAX_SCALE:
        raise RequestError(f"`temperature` must be at most {MAX_SCALE} on TensorRT-LLM.")
    # Without a top-k or a top-p, an engine is greedy whatever the temperature.
    keywords = {
        "temperature": sampling["temperature"],
        "top_p": sampling.get("top_p") or 1.0,
        "seed": sampling.get("seed", 0) % 2**63,
    }
    if 0 < (top_k := sampling.get("top_k", 0)) < num_logits:
        if top_k > MAX_TOP_K:
            raise RequestError(f"`top_k` must be at most {MAX_TOP_K} on TensorRT-LLM, or 0.")
        keywords["top_k"] = top_k
    if min_p := sampling.get("min_p"):
        keywords["min_p"] = min_p
    return keywords


def _read_penalties(sampling: SamplingParams, prompt_len: int) -> dict[str, float]:
    keywords: dict[str, float] = {}
    repetition = sampling.get("repetition_penalty", 1)
    presence = sampling.get("presence_penalty", 0.0)
    frequency = sampling.get("frequency_penalty", 0.0)
    if not 1 / MAX_SCALE <= repetition <= MAX_SCALE:
        raise RequestError(
            f"`repetition_penalty` must be from {1 / MAX_SCALE} to {MAX_SCALE} on TensorRT-LLM."
        )
    if repetition != 1:
        keywords["repetition_penalty"] = repetition
    if presence or frequency:
        keywords["presence_penalty"] = presence
        keywords["frequency_penalty"] = frequency
        keywords["prompt_ignore_length"] = prompt_len
    return keywords
