"""Getting a guided reply out of a loop.

GPU runtimes have no hook for each step. So the job is cancelled, its text is cut back to where the
repetition began, and a new job goes on from there under masks that leave the loop. Text that
repeats is held back meanwhile, so that a stream never has to take any back.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from itertools import cycle, islice

from jackstay.core.repetition import LoopSize, Repetition, find_repetition, pack
from jackstay.core.runtime import Job, TokenLogprob, Update
from jackstay.core.sequence import Sequence
from jackstay.errors import GuideError
from jackstay.guides.compiled import CompiledGuide
from jackstay.guides.translation import Detour

# A model may end a long repetition by itself, so the first is given much room. Less is enough once
# it has used up `max_tokens`, or if the reply has looped before.
_FIRST_LOOP = LoopSize(min_length=512, min_cycles=24)
_CERTAIN_LOOP = LoopSize(min_length=96, min_cycles=3)
_MAX_SEPARATOR_TOKENS = 4
_MAX_PREDICTED_TOKENS = 4096


def find_cycle(token_ids: list[int], token_bytes: list[bytes]) -> str:
    """The text that a reply was repeating when it was cut, or "" if it was in no loop."""
    repetition = find_repetition(pack(token_ids))
    if not repetition.lasts(_CERTAIN_LOOP):
        return ""
    start = len(token_ids) - repetition.length
    return _spell(token_ids[start - repetition.period : start], token_bytes)


class LoopBreaker:
    """Runs one job, which to the caller looks as if it had never looped."""

    def __init__(self, sequence: Sequence, guide: CompiledGuide) -> None:
        self._sequence = sequence
        self._services = sequence.services
        self._token_bytes = sequence.services.tokenizer.token_bytes
        self._guide = guide
        self._token_ids: list[int] = []
        self._packed = ""
        self._logprobs: list[TokenLogprob] = []
        self._num_released = 0
        self._num_settled = 1
        """No cut goes back past these. The first token may hold the seam's space."""
        self._loop_size = _FIRST_LOOP

    def generate(self, job: Job) -> AsyncGenerator[Update, None]:
        can_loop = job.max_tokens > _CERTAIN_LOOP.min_length and self._guide.guide.kind != "choice"
        # Only llguidance knows what is left of a Lark grammar.
        if can_loop and self._has_attempts_left() and self._guide.guide.kind != "lark":
            return self._generate_watched(job)
        return self._sequence.generate(job)

    async def _generate_watched(self, first: Job) -> AsyncGenerator[Update, None]:
        # A GPU runtime's tokens cost far more one by one, so there a first loop runs to its end.
        may_end_early = first.max_tokens > _FIRST_LOOP.min_length
        is_watched = may_end_early and not self._services.runtime.takes_grammar_text
        job: Job | None = replace(first, stream=first.stream or is_watched)
        while job:
            async with aclosing(self._sequence.generate(job)) as updates:
                job = None
                async for update in updates:
                    self._add(update)
                    repetition = find_repetition(self._packed)
                    if self._is_loop(repetition, update) and (
                        job := await self._cut_back(first, repetition)
                    ):
                        break
                    if update.finish_reason:
                        yield self._release(update, len(self._token_ids))
                    elif first.stream:
                        yield self._release(update, self._find_cut(repetition))

    def _add(self, update: Update) -> None:
        self._token_ids += update.token_ids
        self._packed += pack(update.token_ids)
        self._logprobs += update.logprobs

    def _release(self, update: Update, end: int) -> Update:
        new = slice(self._num_released, end)
        self._num_released = max(self._num_released, end)
        return replace(update, token_ids=self._token_ids[new], logprobs=self._logprobs[new])

    def _has_attempts_left(self) -> bool:
        return self._sequence.output.num_attempts < self._services.limits.max_attempts

    def _is_loop(self, repetition: Repetition, update: Update) -> bool:
        if update.finish_reason == "stop" or not self._has_attempts_left():
            return False
        size = _CERTAIN_LOOP if update.finish_reason else self._loop_size
        num_unsettled = len(self._token_ids) - self._num_settled
        return repetition.lasts(size) and num_unsettled >= size.min_length

    def _find_cut(self, repetition: Repetition, max_back: int = _MAX_SEPARATOR_TOKENS) -> int:
        """Before the repetition and the separator that leads to it, as a list ends there."""
        cut = len(self._token_ids) - repetition.length
        earliest = max(cut - max_back, 0)
        while cut > earliest and _is_separator(self._token_bytes[self._token_ids[cut - 1]]):
            cut -= 1
        return min(max(cut, self._num_settled), len(self._token_ids))

    async def _cut_back(self, first: Job, repetition: Repetition) -> Job | None:
        """The job that leaves the loop. None if there is none, and the present job goes on."""
        token_ids, services = self._token_ids, self._services
        cut = self._find_cut(repetition, min(_MAX_SEPARATOR_TOKENS, repetition.period))
        cut = max(cut, self._num_released)
        while cut < len(token_ids) and _is_inside_character(self._token_bytes[token_ids[cut]]):
            cut += 1
        self._num_settled = len(token_ids)
        if cut == len(token_ids) or len(first.prompt) + cut > services.runtime.max_prompt_len:
            return None
        detour = self._describe_loop(cut, repetition, first.max_tokens)
        try:
            guide = await services.guiding.compile(
                self._guide.guide, self._guide.engine, self._sequence.prepared.share, detour
            )
        except GuideError:
            return None
        del token_ids[cut:], self._logprobs[cut:]
        self._packed = self._packed[:cut]
        self._num_settled, self._loop_size = cut, _CERTAIN_LOOP
        self._sequence.count_attempt()
        prompt, max_tokens = first.prompt + token_ids, first.max_tokens - cut
        return replace(first, prompt=prompt, max_tokens=max_tokens, guide=guide, stream=True)

    def _describe_loop(self, cut: int, repetition: Repetition, max_tokens: int) -> Detour:
        token_ids = self._token_ids
        num_predicted = min(max_tokens - len(token_ids), _MAX_PREDICTED_TOKENS)
        predicted = islice(cycle(token_ids[-repetition.period :]), num_predicted)
        written = _spell(token_ids[:cut], self._token_bytes)
        repeated = _spell(token_ids[cut:], self._token_bytes)
        ahead = _spell([*token_ids[cut:], *predicted], self._token_bytes)
        if self._guide.seam != "none":
            written = written.removeprefix(" ")
        return Detour(written, repeated, ahead[len(repeated) :])


def _spell(token_ids: list[int], token_bytes: list[bytes]) -> str:
    return b"".join([token_bytes[token_id] for token_id in token_ids]).decode(errors="ignore")


def _is_separator(piece: bytes) -> bool:
    return piece.isascii() and not any(chr(byte).isalnum() for byte in piece)


def _is_inside_character(piece: bytes) -> bool:
    return b"\x80" <= piece[:1] <= b"\xbf"
