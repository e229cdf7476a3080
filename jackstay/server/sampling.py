"""A request's sampling inputs as runtimes take them, for each sequence and attempt."""

import hashlib
import secrets
from dataclasses import replace

from jackstay.errors import RequestError
from jackstay.runtimes.protocol import Sampling
from jackstay.tokenizer import Tokenizer
from jackstay.wire import Request

MAX_WORDS = 256
MAX_WORD_CHARS = 256

_FIRST_RETRY_TEMPERATURE = 0.7
_RETRY_TEMPERATURE_STEP = 0.2
_MAX_RETRY_TEMPERATURE = 1.5


def read_words(name: str, words: list[str] | None) -> tuple[str, ...]:
    """The stop words or bad words of a request. NVIDIA's clients send "" for none."""
    if not words:
        return ()
    if len(words) > MAX_WORDS or max(map(len, words)) > MAX_WORD_CHARS:
        raise RequestError(
            f"`{name}` takes up to {MAX_WORDS} words of up to {MAX_WORD_CHARS} characters."
        )
    return tuple(dict.fromkeys(filter(None, words)))


def read_sampling(request: Request, bad_words: tuple[str, ...], tokenizer: Tokenizer) -> Sampling:
    temperature = request.temperature or 0.0
    seed = request.seed
    if seed is None:
        seed = secrets.randbits(64) if temperature else 0
    # In the middle of a text a word comes with its space, which makes other tokens.
    spellings = (text for word in bad_words for text in (word, " " + word.removeprefix(" ")))
    encoded = (tuple(tokenizer.encode_continuation(text)) for text in spellings)
    return Sampling(
        temperature=temperature,
        top_k=request.top_k or 0,
        top_p=request.top_p or 1.0,
        min_p=request.min_p or 0.0,
        seed=seed,
        repetition_penalty=request.repetition_penalty or 1.0,
        presence_penalty=request.presence_penalty or 0.0,
        frequency_penalty=request.frequency_penalty or 0.0,
        min_tokens=request.min_tokens or 0,
        bad_words=tuple(dict.fromkeys(filter(None, encoded))),
    )


def vary(sampling: Sampling, prompt: list[int], index: int, num_retries: int = 0) -> Sampling:
    """The settings of sequence `index`, which the same request always derives the same way.

    A retry must differ from the tries that failed, so it samples, unfiltered and ever hotter.
    """
    if index == num_retries == 0:
        return sampling
    digest = hashlib.blake2b(repr((sampling.seed, index, num_retries, prompt)).encode())
    sampling = replace(sampling, seed=int.from_bytes(digest.digest()[:8]))
    if not num_retries:
        return sampling
    heat = _FIRST_RETRY_TEMPERATURE + _RETRY_TEMPERATURE_STEP * (num_retries - 1)
    temperature = max(sampling.temperature, min(heat, _MAX_RETRY_TEMPERATURE))
    return replace(sampling, temperature=temperature, top_k=0, top_p=1.0, min_p=0.0)
