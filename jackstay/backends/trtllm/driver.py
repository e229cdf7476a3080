"""What the three ways into TensorRT-LLM have in common: one request, in TensorRT-LLM's terms."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from jackstay.backends.trtllm.features import Features
from jackstay.core.runtime import TokenLogprob, Update
from jackstay.types import FinishReason


@dataclass(frozen=True, slots=True)
class ExecutorRequest:
    prompt: list[int]
    max_tokens: int
    end_token_ids: Sequence[int] = ()
    sampling: dict[str, float] = field(default_factory=dict)
    """Keywords of TensorRT-LLM's `SamplingConfig`. With none, decoding is greedy."""
    bad_words: list[list[int]] = field(default_factory=list)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str | None = None
    stream: bool = False
    request_id: int = 0
    """That of its job."""
    cache_salt: int = 0
    """64 bits. Requests with different ones share no block of the KV cache."""
    num_top_logprobs: int | None = None
    score_from: int | None = None

    @property
    def beam_width(self) -> int:
        return int(self.sampling.get("beam_width", 1))

    @property
    def wants_logprobs(self) -> bool:
        return self.num_top_logprobs is not None

    @property
    def end_id(self) -> int | None:
        """TensorRT-LLM drops this token together with its log-probability, unless beams end at it.

        So a request that wants log-probabilities has none, and ends at stop words, which are kept.
        """
        loses_logprob = self.wants_logprobs and self.beam_width == 1
        return self.end_token_ids[0] if self.end_token_ids and not loses_logprob else None

    @property
    def stop_words(self) -> list[list[int]]:
        """The end tokens other than `end_id`, as words of one token."""
        return [[token_id] for token_id in self.end_token_ids if token_id != self.end_id]

    def infer_finish_reason(self, num_tokens: int) -> FinishReason:
        """Where TensorRT-LLM gives none: only an end token stops a reply short."""
        return "stop" if num_tokens < self.max_tokens else "length"

    def make_embedding_bias(self, vocab_size: int) -> np.ndarray:
        """A vector of any other size than the model's vocabulary would fail the whole batch."""
        bias = np.zeros(vocab_size, np.float32)
        bias[list(self.logit_bias)] = list(self.logit_bias.values())
        return bias


class Driver(Protocol):
    features: Features

    def run(self, request: ExecutorRequest) -> AsyncGenerator[Update, None]:
        """Yield new tokens, with or without the end token. Closing the generator cancels.

        A beam search yields one finished update for each beam, the best first.
        Any exception but `RequestError` is a failure of TensorRT-LLM.
        """

    def is_alive(self) -> bool:
        """False once TensorRT-LLM is known to have ended. Safe from any thread."""

    def close(self) -> None: ...


def add_engine_logprobs(
    update: Update, request: ExecutorRequest, logprobs: Sequence[float], cum_logprob: float
) -> None:
    """Each response of an engine holds the log-probabilities of the whole reply so far."""
    newest = logprobs[len(logprobs) - len(update.token_ids) :]
    for token_id, logprob in zip(update.token_ids, newest, strict=True):
        # Only a greedy request may ask an engine for a top token, which is then the chosen one.
        top = ((token_id, logprob),) if request.num_top_logprobs else ()
        update.logprobs.append(TokenLogprob(token_id, logprob, top))
    if request.beam_width > 1:
        update.end_logprob = min(cum_logprob - sum(logprobs), 0.0)
