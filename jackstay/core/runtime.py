"""What the request's path asks of a backend: token ids in, token ids out."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from jackstay.guides.compiled import CompiledGuide
from jackstay.guides.translation import GrammarEngine
from jackstay.types import FinishReason, SamplingParams


@dataclass(frozen=True, slots=True)
class CacheScope:
    """What a job may share with others, in the prefix cache and in learned drafts."""

    partition: bytes = b""
    """Jobs of different partitions share nothing."""
    owner: bytes = b""
    """Jobs of one owner share to the token, and share drafts. Others of their partition share only
    whole blocks and whole messages, so that nobody can probe another's text token by token."""
    message_ends: tuple[int, ...] = ()
    """The lengths, ascending, at which the prompt ends a chat message."""


@dataclass(frozen=True, slots=True)
class Job:
    """One sequence to generate. The prompt and `max_tokens` together fit `max_seq_len`."""

    prompt: list[int]
    max_tokens: int
    end_token_ids: tuple[int, ...]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    guide: CompiledGuide | None = None
    stream: bool = False
    """Whether the caller wants tokens as they come. If not, one update may hold them all."""
    bad_words: tuple[tuple[int, ...], ...] = ()
    request_id: int = 0
    """The jobs of one request together get one fair share of the runtime."""
    cache: CacheScope = CacheScope()
    num_top_logprobs: int | None = None
    """None asks for no log-probabilities, and 0 for those of the chosen tokens alone."""
    score_from: int | None = None
    """Report `prompt_logprobs` for `prompt[score_from:]`, from 1 up. `max_tokens` may then be 0."""


class TokenLogprob(NamedTuple):
    """A token's log-probability after the guide's mask, and before any sampling setting."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at its place with their log-probabilities, the best first."""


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
    logprobs: list[TokenLogprob] = field(default_factory=list)
    """If the job asks, one for each of `token_ids`. A forced token has 0."""
    end_logprob: float = 0.0
    """That of the end token, where the job asks and the model chose to end."""
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    """All of them come with a job's first update."""


class Runtime(Protocol):
    max_seq_len: int
    max_prompt_len: int
    num_logits: int

    grammar_engines: tuple[GrammarEngine, ...]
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


@runtime_checkable
class BeamSearcher(Protocol):
    """A runtime with a beam search of its own, which the core then uses in place of its own."""

    async def search_beams(self, job: Job, beam_width: int, length_penalty: float) -> list[Update]:
        """One finished update for each beam, the best first."""
