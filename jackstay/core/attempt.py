"""One try at a stretch of text: generate it, detokenize it and, under a guide, check it."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from jackstay.core.detokenizer import Detokenizer, Piece
from jackstay.core.loops import LoopBreaker, find_cycle
from jackstay.core.preparation import PreparedRequest
from jackstay.core.runtime import Update
from jackstay.core.seam import generate_across_seam
from jackstay.core.sequence import Sequence
from jackstay.errors import CheckFailedError, TruncatedError
from jackstay.guides.compiled import CompiledGuide
from jackstay.types import FinishReason

_MAX_SHOWN_CHARS = 40

Emit = Callable[[Piece], None]
"""Takes text that will not be taken back."""


class Attempt:
    def __init__(
        self,
        sequence: Sequence,
        guide: CompiledGuide | None,
        emit: Emit,
        num_retries: int = 0,
        fault: str = "",
        is_narrowed: bool = False,
    ) -> None:
        """`fault` is why the latest text that was finished failed the final check.

        Masks that were narrowed since then rule out that fault, with no need for hotter sampling.
        """
        self._sequence = sequence
        self._services = sequence.services
        self._guide = guide
        self._emit = emit
        self._num_retries = num_retries
        self._fault = fault
        prepared = sequence.prepared
        # Text that may yet fail the final check is held back, so that it can be tried again.
        self._is_held = guide is not None and (num_retries > 0 or _may_fail(guide, prepared))
        self._held: list[Piece] = []
        # Several stop words may begin at one place, which needs only one check.
        self._unfit_lengths: set[int] = set()
        stream = prepared.stop_words or (prepared.request.stream and not self._is_held)
        self._job = sequence.make_job(guide, bool(stream), 0 if is_narrowed else num_retries)
        self._written = Detokenizer(
            prepared.token_bytes,
            prepared.stop_words,
            self._find_skipped(),
            keeps_stop=bool(prepared.request.include_stop_str_in_output),
        )

    def generate(self) -> AsyncGenerator[Update, None]:
        if not self._job.max_tokens:
            return _cut_at_once()
        if self._guide is None:
            return self._sequence.generate(self._job)
        generate = LoopBreaker(self._sequence, self._guide).generate
        if self._guide.seam == "none":
            return generate(self._job)
        token_bytes, runtime = self._services.tokenizer.token_bytes, self._services.runtime
        return generate_across_seam(generate, self._job, token_bytes, runtime.max_seq_len)

    async def detokenize(self, updates: AsyncGenerator[Update, None]) -> None:
        take = self._held.append if self._is_held else self._emit
        min_tokens = self._job.sampling.get("min_tokens", 0)
        async with aclosing(self._written.read(updates, self._may_stop, min_tokens)) as pieces:
            async for piece in pieces:
                take(piece)

    async def check(self) -> bool:
        """The final check. False means that the text is no success, and is worth a retry."""
        if self._guide is None:
            return True
        written, prepared = self._written, self._sequence.prepared
        if written.finish_reason == "length" and await self._lacks_only_end_token(self._guide):
            written.finish_reason = "stop"
        if written.finish_reason == "stop":
            self._fault = await self._find_fault(self._guide, written.text)
            self._services.metrics.failed_checks += bool(self._fault)
            return not self._fault
        if self._num_retries:
            # A retry samples at a high temperature, so its running long is not the caller's fault.
            return False
        if not prepared.request.allow_truncation:
            raise TruncatedError(self._explain_cut(), written.text)
        return True

    async def retry(self) -> "Attempt":
        """The next attempt. Raises `CheckFailedError` if there is none."""
        num_made = self._num_retries + 1
        if not self._is_held or num_made >= self._services.limits.max_attempts:
            raise CheckFailedError(f"{self._fault} (attempts: {num_made})")
        self._sequence.count_attempt()
        guide, written = self._guide, self._written
        if guide and written.finish_reason == "stop":
            share = self._sequence.prepared.share
            guide = await self._services.guiding.narrow(guide, written.text, share)
        is_narrowed = guide is not self._guide
        return Attempt(self._sequence, guide, self._emit, num_made, self._fault, is_narrowed)

    async def accept(self) -> FinishReason:
        for piece in self._held:
            self._emit(piece)
        if self._guide and self._guide.has_quotes and self._written.finish_reason == "stop":
            text, share = self._written.text, self._sequence.prepared.share
            quotes = await self._services.guiding.find_quotes(self._guide, text, share)
            self._emit(Piece("", quotes=quotes))
        self._sequence.keep(self._written)
        assert self._written.finish_reason, "the runtime ended a job without a finish reason"
        return self._written.finish_reason

    def _explain_cut(self) -> str:
        reached = f"reached `max_tokens` ({self._sequence.prepared.max_tokens})"
        if cycle := find_cycle(self._written.token_ids, self._services.tokenizer.token_bytes):
            return (
                f"The reply fell into a loop, and repeated {cycle[:_MAX_SHOWN_CHARS]!r} until it "
                f"{reached}. More tokens will not help: bound that part of the guide, or change "
                "the prompt."
            )
        return (
            f"The reply {reached} before its guide was finished. Raise `max_tokens`, or bound the "
            "guide's lengths."
        )

    def _find_skipped(self) -> str:
        """The seam's space is no part of the reply, nor is that with which SentencePiece begins."""
        if self._guide:
            return "" if self._guide.seam == "none" else " "
        request = self._sequence.prepared.request
        begins_turn = request.messages is not None and not request.reply_prefix
        has_space = begins_turn and self._services.tokenizer.adds_leading_space
        return " " if has_space else ""

    async def _may_stop(self, num_dropped: int) -> bool:
        """A stop word counts only if the text before it fits the guide."""
        if self._guide is None:
            return True
        text = self._written.text[:-num_dropped]
        if len(text) in self._unfit_lengths:
            return False
        self._unfit_lengths.add(len(text))
        return not await self._find_fault(self._guide, text)

    async def _lacks_only_end_token(self, guide: CompiledGuide) -> bool:
        """A runtime that keeps its matchers to itself cannot tell that the grammar is finished."""
        return (
            self._services.runtime.takes_grammar_text
            and not await self._find_fault(guide, self._written.text)
            and await self._services.guiding.is_finished(
                guide, self._written.token_ids, self._sequence.prepared.share
            )
        )

    async def _find_fault(self, guide: CompiledGuide, text: str) -> str:
        prepared = self._sequence.prepared
        return await self._services.guiding.find_fault(
            guide, text, prepared.share, prepared.bad_words
        )


def _may_fail(guide: CompiledGuide, prepared: PreparedRequest) -> bool:
    """Any JSON might repeat a key that is not listed, which is too rare to hold a stream for."""
    is_whole_json = guide.guide.kind in ("json", "json_schema") and not prepared.request.stream
    return not guide.is_exact or bool(prepared.bad_words) or is_whole_json


async def _cut_at_once() -> AsyncGenerator[Update, None]:
    """In place of a job for which no token is left."""
    yield Update(finish_reason="length")
