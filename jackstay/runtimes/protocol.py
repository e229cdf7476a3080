"""What the request's path asks of a backend: token ids in, token ids out."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Protocol

from jackstay.guides.compiled import CompiledGuide, Engine
from jackstay.wire import FinishReason


@dataclass(frozen=True, slots=True)
class Sampling:
    """The defaults change nothing: greedy, with no filter and no penalty."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    bad_words: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True, slots=True)
class Job:
    """One sequence to generate. The prompt and `max_tokens` together fit `max_seq_len`."""

    prompt: list[int]
    max_tokens: int
    end_token_ids: tuple[int, ...]
    sampling: Sampling = Sampling()
    guide: CompiledGuide | None = None
    stream: bool = False
    """Whether the caller wants tokens as they come. If not, one update may hold them all."""


@dataclass(slots=True)
class Update:
    """New tokens of a job, without the end token. The counts are totals so far."""

    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    """On the last update: "stop" for an end token or a finished grammar, else "length"."""
    num_cached_tokens: int = 0
    num_forced_tokens: int = 0
    first_token_time: float | None = None
    """By `time.monotonic`, if the runtime held tokens back."""


class Runtime(Protocol):
    max_seq_len: int
    max_prompt_len: int
    num_logits: int

    grammar_engines: tuple[Engine, ...]
    """The engines that can mask for this runtime, the preferred one first."""

    takes_grammar_text: bool
    """True if the runtime compiles `CompiledGuide.grammar` itself, False if it uses matchers."""

    def generate(self, job: Job) -> AsyncGenerator[Update, None]:
        """Run a job; closing the generator cancels it. Always called on the same event loop.

        Raises `RequestError` for a setting that the backend lacks, `ServerError` for a failure.
        """

    def check_health(self) -> None:
        """Raise `ServerError` if the runtime is dead or stuck. Cheap, and safe from any thread."""

    def read_stats(self) -> dict[str, int]:
        """Those it knows of `kv_blocks`, `kv_blocks_available` and `preemptions`."""

    def close(self) -> None: ...
