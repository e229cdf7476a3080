"""A request's sampling inputs as runtimes take them, for each sequence and attempt."""

import hashlib
import secrets

from jackstay.models.tokenizer import Tokenizer
from jackstay.types import Request, SamplingParams

# `embedding_bias_weights` have no bound. Past this one, more only risks an overflow.
_MAX_BIAS = 1000
_FIRST_RETRY_TEMPERATURE = 0.7
_RETRY_TEMPERATURE_STEP = 0.2
_MAX_RETRY_TEMPERATURE = 1.5


def read_words(words: list[str] | None) -> tuple[str, ...]:
    """The stop words or bad words of a request. NVIDIA's clients send "" for none."""
    return tuple(dict.fromkeys(filter(None, words or ())))


def read_sampling(request: Request, tokenizer: Tokenizer) -> SamplingParams:
    sampling = request.sampling
    if "temperature" in sampling:
        sampling.setdefault("seed", secrets.randbits(64))
    if words := request.embedding_bias_words:
        # NVIDIA's spelling of `logit_bias`: a word's weight goes to each of its tokens.
        bias = sampling["logit_bias"] = dict(sampling.get("logit_bias", {}))
        for word, weight in zip(words, request.embedding_bias_weights or (), strict=True):
            for token_id in tokenizer.encode(word, add_special_tokens=False):
                bias[token_id] = max(-_MAX_BIAS, min(bias.get(token_id, 0) + weight, _MAX_BIAS))
    return sampling


def encode_bad_words(words: tuple[str, ...], tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    # In the middle of a text a word comes with its space, which makes other tokens.
    spellings = (text for word in words for text in (word, " " + word.removeprefix(" ")))
    encoded = (tuple(tokenizer.encode_continuation(text)) for text in spellings)
    return tuple(dict.fromkeys(filter(None, encoded)))


def derive_sampling(
    sampling: SamplingParams, prompt: list[int], index: int, num_retries: int = 0
) -> SamplingParams:
    """The settings of sequence `index`, which the same request always derives the same way.

    A retry must differ from the tries that failed, so it samples, unfiltered and ever hotter.
    """
    if index == num_retries == 0:
        return sampling
    digest = hashlib.blake2b(repr((sampling.get("seed", 0), index, num_retries, prompt)).encode())
    sampling = sampling | {"seed": int.from_bytes(digest.digest()[:8])}
    if not num_retries:
        return sampling
    heat = _FIRST_RETRY_TEMPERATURE + _RETRY_TEMPERATURE_STEP * (num_retries - 1)
    temperature = max(sampling.get("temperature", 0), min(heat, _MAX_RETRY_TEMPERATURE))
    return sampling | {"temperature": temperature, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
