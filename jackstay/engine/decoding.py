"""One job's progress: what it may say next, what its guide forces, and when it is over."""

import time

import numpy as np

from jackstay.core.runtime import Job, TokenLogprob, Update
from jackstay.engine.sampler import Mask, SamplePoint, Sampler
from jackstay.engine.sequence import Sequence
from jackstay.engine.speculation import PromptLookup
from jackstay.errors import RequestError
from jackstay.guides.compiled import Matcher
from jackstay.types import FinishReason

MAX_REPLAYED_TOKENS = 128


class Cursor:
    """Tokens, and the grammar's state after them. A fork can run ahead on a draft."""

    def __init__(self, job: Job, tokens: list[int], num_logits: int, jumps: bool) -> None:
        self.tokens = tokens
        self.finish_reason: FinishReason | None = None
        self.num_forced = 0
        self._job = job
        self._matcher: Matcher | None = None
        self._num_logits = num_logits
        self._jumps = jumps

    def start(self) -> None:
        self._matcher = self._job.guide.new_matcher() if self._job.guide else None
        self._jump_forward()

    @property
    def forks_cheaply(self) -> bool:
        """An xgrammar matcher is forked by replaying the whole reply."""
        replays = self._job.guide is not None and self._job.guide.engine == "xgrammar"
        return not replays or len(self.tokens) - len(self._job.prompt) < MAX_REPLAYED_TOKENS

    def fork(self) -> "Cursor":
        twin = Cursor(self._job, self.tokens.copy(), self._num_logits, self._jumps)
        twin._matcher = self._matcher and self._matcher.fork()
        return twin

    def compute_mask(self) -> Mask | None:
        if self._matcher is None:
            return None
        bitmask = np.empty(-(-self._num_logits // 32), np.int32)
        self._matcher.fill_bitmask(bitmask)
        bits = np.unpackbits(bitmask.view(np.uint8), count=self._num_logits, bitorder="little")
        return bits.view(np.bool_)

    def accept(self, token: int) -> None:
        if token in self._job.end_token_ids:
            self.finish_reason = "stop"
        else:
            self._append([token])
            self._jump_forward()

    def _jump_forward(self) -> None:
        """Append what the grammar forces, and see whether that ends the reply."""
        room = len(self._job.prompt) + self._job.max_tokens - len(self.tokens)
        if self._matcher and self._jumps and room:
            forced = self._matcher.compute_forced_tokens()[:room]
            self._append(forced)
            self.num_forced += len(forced)
            room -= len(forced)
        if self._matcher and self._matcher.is_finished():
            self.finish_reason = "stop"
        elif not room:
            self.finish_reason = "length"

    def _append(self, token_ids: list[int]) -> None:
        if self._matcher and token_ids:
            self._matcher.consume(token_ids)
        self.tokens += token_ids


class Decoding:
    """A job inside the engine."""

    def __init__(self, job: Job, num_logits: int, jump_forward: bool) -> None:
        if max(job.sampling.get("logit_bias", ()), default=0) >= num_logits:
            raise RequestError(f"`logit_bias` takes token ids below {num_logits}.")
        self.job = job
        unscored = range(job.score_from or len(job.prompt), len(job.prompt))
        self.sequence = Sequence(list(job.prompt), job.request_id, job.cache, unscored)
        # Only the sampler knows bad words, so with them every token goes through it.
        jumps = jump_forward and not job.bad_words
        self.cursor = Cursor(job, self.sequence.tokens, num_logits, jumps)
        self.lookup = PromptLookup(self.sequence.tokens)
        self.sampler = Sampler(job)
        self._num_reported = len(job.prompt)
        self._first_token_time: float | None = None
        self._prompt_logprobs: list[TokenLogprob] = []
        self._logprobs_by_position: dict[int, TokenLogprob] = {}

    @property
    def is_finished(self) -> bool:
        return self.cursor.finish_reason is not None and not self.sequence.unscored

    def start(self) -> None:
        self.cursor.start()
        if self.cursor.finish_reason:
            # At most the prompt's scores are left to compute, and they do not need its last token.
            self.sequence.tokens = self.job.prompt[:-1]

    def make_point(self, cursor: Cursor) -> SamplePoint:
        """The point after the job's own cursor, or after a fork of it."""
        return SamplePoint(self.sampler, cursor.tokens, len(cursor.tokens), cursor.compute_mask())

    def list_score_points(self, end: int) -> list[SamplePoint]:
        """Those that feeding the tokens up to `end` reaches."""
        prompt, unscored = self.job.prompt, self.sequence.unscored
        return [
            SamplePoint(self.sampler, prompt, position, target=prompt[position])
            for position in range(unscored.start, min(unscored.stop, end + 1))
        ]

    def accept_score(self, score: TokenLogprob) -> None:
        self._prompt_logprobs.append(score)
        self.sequence.unscored = self.sequence.unscored[1:]

    def accept(self, sample: TokenLogprob) -> None:
        self._first_token_time = self._first_token_time or time.monotonic()
        if self.job.num_top_logprobs is not None:
            self._logprobs_by_position[len(self.cursor.tokens)] = sample
        self.cursor.accept(sample.token_id)

    def take_update(self) -> Update:
        """What has happened since the last call."""
        start, end = self._num_reported, len(self.cursor.tokens)
        update = Update(
            self.cursor.tokens[start:],
            self.cursor.finish_reason,
            num_cached_tokens=min(self.sequence.num_cached or 0, len(self.job.prompt)),
            num_forced_tokens=self.cursor.num_forced,
            first_token_time=self._first_token_time,
            prompt_logprobs=self._prompt_logprobs,
        )
        self._num_reported, self._prompt_logprobs = end, []
        if self.job.num_top_logprobs is not None:
            update.logprobs = [self._take_logprob(position) for position in range(start, end)]
            if end_token := self._logprobs_by_position.get(end):
                update.end_logprob = end_token.logprob
        return update

    def _take_logprob(self, position: int) -> TokenLogprob:
        token = self.cursor.tokens[position]
        forced = TokenLogprob(token, 0.0, ((token, 0.0),) if self.job.num_top_logprobs else ())
        return self._logprobs_by_position.pop(position, forced)
