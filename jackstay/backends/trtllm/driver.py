"""What the three ways into TensorRT-LLM have in common: one request, in TensorRT-LLM's terms."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from jackstay.core.runtime import Update


@dataclass(frozen=True, slots=True)
class Order:
    prompt: list[int]
    max_tokens: int
    end_token_ids: Sequence[int] = ()
    sampling: dict[str, float] = field(default_factory=dict)
    """Keywords of TensorRT-LLM's `SamplingConfig`. With none, decoding is greedy."""
    bad_words: list[list[int]] = field(default_factory=list)
    grammar: str | None = None
    stream: bool = False

    @property
    def end_id(self) -> int | None:
        return self.end_token_ids[0] if self.end_token_ids else None

    @property
    def stop_words(self) -> list[list[int]]:
        """A request has one `end_id`, so the other end tokens are words of one token."""
        return [[token_id] for token_id in self.end_token_ids[1:]]

    def keywords_for(self, settings: type) -> dict[str, float]:
        """`sampling` for this class. Where it cannot skip the prompt, penalties count that too."""
        keywords = dict(self.sampling)
        if not hasattr(settings, "prompt_ignore_length"):
            keywords.pop("prompt_ignore_length", None)
        return keywords


class Driver(Protocol):
    def run(self, order: Order) -> AsyncGenerator[Update, None]:
        """Yield new tokens, with or without the end token. Closing the generator cancels.

        Any exception is a failure of TensorRT-LLM.
        """

    def is_alive(self) -> bool:
        """False once TensorRT-LLM is known to have ended. Safe from any thread."""

    def close(self) -> None: ...
