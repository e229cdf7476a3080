"""One sequence of a reply: think if asked, answer, check, and try again where that is allowed."""

import re
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from jackstay.config import Limits
from jackstay.core.detokenizer import Draft, Opening
from jackstay.core.guiding import Guiding
from jackstay.core.metrics import Metrics
from jackstay.core.runtime import Job, Runtime, Update
from jackstay.core.sampling import derive_sampling
from jackstay.core.thinking import Thinking
from jackstay.core.validation import Plan
from jackstay.errors import CheckFailedError, TruncatedError
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import FinishReason, Output


@dataclass(frozen=True, slots=True)
class Shared:
    """What all the sequences of a server use."""

    tokenizer: Tokenizer
    runtime: Runtime
    guiding: Guiding
    metrics: Metrics
    limits: Limits


class Sequence:
    """Writes to its `piece`, and calls `wake` when that has news."""

    def __init__(
        self, shared: Shared, plan: Plan, piece: Output, wake: Callable[[], None], start_time: float
    ) -> None:
        self._shared = shared
        self._plan = plan
        self._piece = piece
        self._wake = wake
        self._start_time = start_time
        self._has_started = False
        self._num_thought_tokens = 0
        self._num_cached_tokens = 0
        self._num_forced_tokens = 0

    async def run(self) -> None:
        plan, piece, metrics = self._plan, self._piece, self._shared.metrics
        prompt = plan.prompt
        if plan.thinking:
            prompt = prompt + await self._think(plan.thinking)
        max_tokens = min(
            plan.max_tokens - self._num_thought_tokens,
            self._shared.runtime.max_seq_len - len(prompt),
        )
        if max_tokens < 1:
            piece.finish_reason = "length"
        elif plan.guide:
            piece.finish_reason = await self._answer_guided(prompt, max_tokens)
        else:
            piece.finish_reason = await self._answer_freely(prompt, max_tokens)
        piece.num_cached_tokens = self._num_cached_tokens
        piece.num_forced_tokens = self._num_forced_tokens
        metrics.input_tokens += piece.num_input_tokens
        metrics.cached_tokens += piece.num_cached_tokens
        metrics.forced_tokens += piece.num_forced_tokens
        self._wake()

    async def _think(self, thinking: Thinking) -> list[int]:
        """Returns the tokens by which the prompt grows. The prefix cache already holds most."""
        plan, token_bytes = self._plan, self._shared.tokenizer.token_bytes
        sampling = derive_sampling(plan.sampling, plan.prompt, self._piece.sequence_index) | {
            "min_tokens": 0
        }
        ends = plan.end_token_ids + thinking.end_token_ids
        job = Job(
            plan.prompt, thinking.budget, ends, sampling, stream=True, bad_words=plan.bad_word_ids
        )
        draft = Draft(token_bytes, [thinking.end])
        opening = Opening(thinking.opening_tag)
        async with aclosing(self._generate(job, draft)) as texts:
            async for text in texts:
                thought = opening.strip(text, is_last=draft.finish_reason is not None)
                if thinking.needs_tag and opening.has_tag is False:
                    return []
                self._piece.reasoning_output += thought
                self._wake()
        self._num_thought_tokens = len(draft.token_ids)
        return draft.token_ids_of_text() + thinking.closing

    async def _answer_freely(self, prompt: list[int], max_tokens: int) -> FinishReason:
        request, tokenizer = self._plan.request, self._shared.tokenizer
        # SentencePiece begins a turn with a space that is no part of what the model says.
        begins_turn = request.messages is not None and not request.reply_prefix
        skip = " " if begins_turn and tokenizer.adds_leading_space else ""
        draft = Draft(tokenizer.token_bytes, self._plan.stop_words, skip)
        return await self._write(self._make_job(prompt, max_tokens, is_live=True), draft, True)

    async def _answer_guided(self, prompt: list[int], max_tokens: int) -> FinishReason:
        plan, metrics = self._plan, self._shared.metrics
        assert plan.guide
        # Streamed text cannot be taken back, so text that the masks do not vouch for is held.
        is_live = plan.guide.is_exact and not plan.bad_words
        num_attempts = 1 if is_live else self._shared.limits.max_attempts
        failure = ""
        for num_retries in range(num_attempts):
            metrics.retries += num_retries > 0
            self._piece.num_attempts = num_retries + 1
            job = self._make_job(prompt, max_tokens, is_live, num_retries)
            draft = Draft(self._shared.tokenizer.token_bytes, plan.stop_words)
            finish_reason = await self._write(job, draft, is_live)
            if finish_reason == "length" and await self._lacks_only_end_token(draft):
                finish_reason = "stop"
            if finish_reason == "stop":
                if failure := await self._find_fault(draft.text):
                    metrics.failed_checks += 1
                    continue
            elif failure:
                continue  # It was our hotter sampling that ran on, not the request.
            elif not plan.request.allow_truncation:
                raise TruncatedError(
                    f"The reply reached `max_tokens` ({plan.max_tokens}) before its guide was "
                    "finished. Raise `max_tokens`, or bound the guide's lengths."
                )
            if not is_live:
                self._piece.text_output += draft.text
            return finish_reason
        raise CheckFailedError(f"{failure} (attempts: {num_attempts})")

    async def _lacks_only_end_token(self, draft: Draft) -> bool:
        """A runtime that keeps its matchers to itself cannot tell that the grammar is finished."""
        assert self._plan.guide
        return (
            self._shared.runtime.takes_grammar_text
            and not await self._find_fault(draft.text)
            and await self._shared.guiding.is_finished(self._plan.guide, draft.token_ids)
        )

    async def _find_fault(self, text: str) -> str:
        """Why a guided text cannot be a success, or "" if it can."""
        assert self._plan.guide
        try:
            await self._shared.guiding.check(self._plan.guide, text)
        except CheckFailedError as error:
            return str(error)
        # A guide can force a banned word, or lead the model to spell it with other tokens.
        for word in self._plan.bad_words:
            if re.search(rf"(?<!\w){re.escape(word.strip() or word)}(?!\w)", text):
                return f"The guide led to {word!r}, which is one of `bad_words`."
        return ""

    def _make_job(
        self, prompt: list[int], max_tokens: int, is_live: bool, num_retries: int = 0
    ) -> Job:
        plan = self._plan
        sampling = derive_sampling(
            plan.sampling, plan.prompt, self._piece.sequence_index, num_retries
        )
        if sampling.get("min_tokens", 0) > max_tokens:
            sampling = sampling | {"min_tokens": max_tokens}
        stream = bool(plan.stop_words or (is_live and plan.request.stream))
        return Job(
            prompt, max_tokens, plan.end_token_ids, sampling, plan.guide, stream, plan.bad_word_ids
        )

    async def _write(self, job: Job, draft: Draft, is_live: bool) -> FinishReason:
        async with aclosing(self._generate(job, draft)) as texts:
            async for text in texts:
                if is_live and text:
                    self._piece.text_output += text
                    self._wake()
        assert draft.finish_reason, "the runtime ended a job without a finish reason"
        return draft.finish_reason

    async def _generate(self, job: Job, draft: Draft) -> AsyncGenerator[str, None]:
        """Run a job into `draft`, and yield its text as that becomes certain."""
        piece, metrics = self._piece, self._shared.metrics
        is_first_job = not self._has_started
        async with aclosing(self._shared.runtime.generate(job)) as updates:
            async for update in updates:
                if not self._has_started:
                    self._note_start(update)
                if is_first_job:
                    self._num_cached_tokens = update.num_cached_tokens
                if draft.stop_words:
                    await self._add_until_stop(update.token_ids, job, draft)
                else:
                    draft.add(update.token_ids)
                draft.finish_reason = draft.finish_reason or update.finish_reason
                metrics.output_tokens += len(update.token_ids)
                piece.num_output_tokens = self._num_thought_tokens + len(draft.token_ids)
                self._num_forced_tokens = min(update.num_forced_tokens, len(draft.token_ids))
                yield draft.release()
                if draft.finish_reason:
                    return

    async def _add_until_stop(self, token_ids: list[int], job: Job, draft: Draft) -> None:
        """A stop word counts only after `min_tokens`, and if the text before it fits the guide."""
        for token_id in token_ids:
            draft.add([token_id])
            for num_dropped in draft.find_stops():
                if len(draft.token_ids) > job.sampling.get("min_tokens", 0) and not (
                    job.guide and await self._find_fault(draft.text[:-num_dropped])
                ):
                    draft.stop(num_dropped)
                    return

    def _note_start(self, update: Update) -> None:
        self._has_started = True
        first_token_time = update.first_token_time or time.monotonic()
        self._shared.metrics.time_to_first_token_seconds.append(first_token_time - self._start_time)
