"""One sequence of a reply. Its thinking, answer and tool calls are jobs that extend it in turn."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from jackstay.config import Limits
from jackstay.core.detokenizer import Detokenizer, Piece
from jackstay.core.guiding import Guiding
from jackstay.core.logprobs import remove_seam, spell_logprobs
from jackstay.core.metrics import Metrics
from jackstay.core.preparation import PreparedRequest
from jackstay.core.runtime import Job, Runtime, Update
from jackstay.core.sampling import derive_sampling
from jackstay.guides.compiled import CompiledGuide
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import FinishReason, Output


@dataclass(frozen=True, slots=True)
class Services:
    """What all the sequences of a server use."""

    tokenizer: Tokenizer
    runtime: Runtime
    guiding: Guiding
    metrics: Metrics
    limits: Limits


class Sequence:
    """Holds the tokens so far and the one token budget, and writes to its `output`."""

    def __init__(
        self,
        services: Services,
        prepared: PreparedRequest,
        output: Output,
        notify: Callable[[], None],
        start_time: float,
    ) -> None:
        self.services = services
        self.prepared = prepared
        self.output = output
        self.notify = notify
        """Call it after writing to `output`."""
        self.tokens = prepared.prompt
        """The prompt and all that was kept or appended. Jobs share it, so it is only replaced."""
        self._start_time = start_time
        self._has_started = False
        self._num_kept = 0
        self._num_cached_tokens = 0
        self._num_forced_tokens = 0

    @property
    def num_tokens_left(self) -> int:
        runtime = self.services.runtime
        if len(self.tokens) > runtime.max_prompt_len:
            return 0
        room = runtime.max_seq_len - len(self.tokens)
        return max(min(self.prepared.max_tokens - self._num_kept, room), 0)

    def make_job(
        self, guide: CompiledGuide | None = None, stream: bool = False, num_retries: int = 0
    ) -> Job:
        """A job that goes on from `tokens`, with all of the budget that is left."""
        prepared, request = self.prepared, self.prepared.request
        index, max_tokens = self.output.sequence_index, self.num_tokens_left
        sampling = derive_sampling(prepared.sampling, prepared.prompt, index, num_retries)
        if sampling.get("min_tokens", 0) > max_tokens:
            sampling = sampling | {"min_tokens": max_tokens}
        return Job(
            self.tokens,
            max_tokens,
            prepared.end_token_ids,
            sampling,
            guide,
            stream,
            bad_words=prepared.bad_word_ids,
            request_id=prepared.request_id,
            cache=prepared.cache,
            num_top_logprobs=(request.top_logprobs or 0) if request.return_log_probs else None,
        )

    async def generate(self, job: Job) -> AsyncGenerator[Update, None]:
        """Run a job, and count its tokens. They join the sequence only through `keep`."""
        metrics = self.services.metrics
        is_first_job = not self._has_started
        self._has_started = True
        self.output.num_output_tokens = self._num_kept
        is_first_update = is_first_job
        async with aclosing(self.services.runtime.generate(job)) as updates:
            async for update in updates:
                if is_first_update:
                    is_first_update = False
                    first_token_time = update.first_token_time or time.monotonic()
                    metrics.time_to_first_token_seconds.append(first_token_time - self._start_time)
                if is_first_job:
                    self._num_cached_tokens = update.num_cached_tokens
                metrics.output_tokens += len(update.token_ids)
                self.output.num_output_tokens += len(update.token_ids)
                yield update

    def keep(self, written: Detokenizer) -> None:
        """Go on from a job's text, and charge its tokens to the budget."""
        self._num_kept += written.num_tokens
        self._num_forced_tokens += written.num_forced_tokens
        self.output.num_output_tokens = self._num_kept
        self.append(written.token_ids_of_text())

    def keep_tokens(self, token_ids: list[int]) -> None:
        """Go on from the start of a job's text, and charge only that to the budget."""
        self._num_kept = min(self._num_kept + len(token_ids), self.prepared.max_tokens)
        self.output.num_output_tokens = self._num_kept
        self.append(token_ids)

    def append(self, token_ids: list[int]) -> None:
        """Go on from tokens that the model did not write. They cost none of the budget."""
        self.tokens = self.tokens + token_ids

    def count_attempt(self) -> None:
        """Call it for each retry, and each time that a loop is cut back."""
        self.services.metrics.retries += 1
        self.output.num_attempts += 1

    def emit(self, piece: Piece) -> None:
        """Add to the text of the reply."""
        output = self.output
        output.text_output += piece.text
        output.quotes += piece.quotes
        request = self.prepared.request
        if request.return_log_probs:
            self.prepared.logprob_budget.spend(len(piece.logprobs), request.top_logprobs)
            spelled = spell_logprobs(piece.logprobs, self.services.tokenizer)
            output.logprobs += remove_seam(spelled) if spelled and piece.has_seam else spelled
            output.cum_log_probs += sum(t.logprob for t in piece.logprobs) + piece.end_logprob
        if output.has_news:
            self.notify()

    def finish(self, reason: FinishReason) -> None:
        output, metrics = self.output, self.services.metrics
        output.finish_reason = reason
        output.num_cached_tokens = min(self._num_cached_tokens, output.num_input_tokens)
        output.num_forced_tokens = self._num_forced_tokens
        metrics.input_tokens += output.num_input_tokens
        metrics.cached_tokens += output.num_cached_tokens
        metrics.forced_tokens += output.num_forced_tokens
        self.notify()
