"""From a job to orders that TensorRT-LLM carries out as they are meant, or to a refusal."""

from dataclasses import replace

from jackstay.backends.trtllm.driver import Order
from jackstay.core.runtime import Job
from jackstay.errors import RequestError
from jackstay.types import SamplingParams

MAX_TOP_K = 1024
"""TensorRT-LLM lowers a larger one, and says so only in its log."""
MAX_SCALE = 1000
"""How far logits may be stretched or shrunk. Overflow would leave no token to sample."""


def make_order(job: Job, num_logits: int) -> Order:
    if job.guide and job.bad_words:
        raise RequestError(
            "`bad_words` cannot go with a guide on TensorRT-LLM: between them they could forbid "
            "every token. Leave the words out of the guide instead."
        )
    return Order(
        job.prompt,
        job.max_tokens,
        job.end_token_ids,
        _choice(job.sampling, num_logits) | _penalties(job.sampling, len(job.prompt)),
        [list(word) for word in job.bad_words],
        job.guide.grammar if job.guide else None,
        job.stream,
    )


def forbid_ending(order: Order, num_tokens: int) -> Order:
    """The order's first tokens. TensorRT-LLM's own `min_tokens` holds back `end_id` alone."""
    bad_words = order.bad_words + [[token_id] for token_id in order.end_token_ids]
    return replace(order, max_tokens=num_tokens, bad_words=bad_words)


def continue_after(order: Order, token_ids: list[int]) -> Order:
    sampling = dict(order.sampling)
    if "seed" in sampling:  # The same seed would repeat the same draws.
        sampling["seed"] = int(sampling["seed"]) ^ 1
    return replace(
        order,
        prompt=order.prompt + token_ids,
        max_tokens=order.max_tokens - len(token_ids),
        sampling=sampling,
    )


def _choice(sampling: SamplingParams, num_logits: int) -> dict[str, float]:
    temperature, top_k = sampling.get("temperature", 0), sampling.get("top_k", 0)
    if temperature < 1 / MAX_SCALE:
        return {"top_k": 1}
    if temperature > MAX_SCALE:
        raise RequestError(f"`temperature` must be at most {MAX_SCALE} on TensorRT-LLM.")
    # Without a top-k or a top-p, an engine is greedy whatever the temperature.
    keywords = {
        "temperature": temperature,
        "top_p": sampling.get("top_p", 1.0),
        "seed": sampling.get("seed", 0) % 2**63,
    }
    if 0 < top_k < num_logits:
        if top_k > MAX_TOP_K:
            raise RequestError(f"`top_k` must be at most {MAX_TOP_K} on TensorRT-LLM, or 0.")
        keywords["top_k"] = top_k
    if min_p := sampling.get("min_p"):
        keywords["min_p"] = min_p
    return keywords


def _penalties(sampling: SamplingParams, prompt_len: int) -> dict[str, float]:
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
