"""Compiling guides and checking texts for requests, without holding up the event loop."""

import asyncio
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jackstay.core.metrics import Metrics
from jackstay.core.prompts import read_quote_source
from jackstay.errors import CheckFailedError, GuideError, RequestError
from jackstay.guides import Compiler, Guide
from jackstay.guides.compiled import CompiledGuide
from jackstay.guides.compiler import Compilation
from jackstay.guides.limits import check_time
from jackstay.guides.scheduler import Level, Scheduler, Share
from jackstay.guides.translation import QUOTE, REPEATED_KEYS, Opening, Seam
from jackstay.types import QuoteSpan, Request


@dataclass(slots=True)
class _SharedTask:
    task: asyncio.Task[CompiledGuide]
    num_waiting: int = 0


def read_guide(request: Request) -> Guide | None:
    if not request.guided_decoding_guide_type:
        return None
    return Guide.from_wire(
        request.guided_decoding_guide_type,
        request.guided_decoding_guide,
        bool(request.extra_properties),
    )


class Guiding:
    """Cancelling a call stops its work. All the calls of one request pass the same `Share`."""

    def __init__(self, compiler: Compiler, metrics: Metrics) -> None:
        self._compiler = compiler
        self._metrics = metrics
        self._scheduler = Scheduler()
        self._compiling: dict[Compilation, _SharedTask] = {}

    async def compile_answer(
        self, request: Request, guide: Guide, share: Share, seam: Seam
    ) -> CompiledGuide:
        """The request's own guide."""
        compiled = await self.compile_for(request, guide, share, seam)
        # NVIDIA's default of 1 asks nothing of a guide that has no empty text.
        min_tokens = request.sampling.get("min_tokens", 0)
        if min_tokens > 1 or (min_tokens and not await self.find_fault(compiled, "", share)):
            raise RequestError("`min_tokens` cannot go with a guide, which ends the reply itself.")
        return compiled

    async def compile_for(
        self, request: Request, guide: Guide, share: Share, seam: Seam = "none"
    ) -> CompiledGuide:
        """With the request's engine and, if the guide has quotes, with their source."""
        compiled = await self.compile(guide, request.grammar_engine or "auto", share, seam)
        if not compiled.has_quotes:
            return compiled
        source = read_quote_source(request)
        try:
            return await self.compile(guide.quoting(source), compiled.engine, share, seam)
        except GuideError as error:
            # The guide itself has compiled. A batch would stop at an error that blamed it.
            fault = "does not suit the guide" if source.strip() else "is empty"
            raise RequestError(f"The text to quote from {fault}: {error}") from None

    async def narrow(self, compiled: CompiledGuide, failed: str, share: Share) -> CompiledGuide:
        """For a retry: masks that allow less than the guide, and so rule out the same failure."""
        guide, loose = compiled.guide, {each.keyword for each in compiled.unmasked}
        if REPEATED_KEYS in loose:
            guide = replace(guide, keeps_key_order=True)
        if QUOTE in loose and guide.failed_reply is None:
            guide = replace(guide, failed_reply=failed)
        if guide is compiled.guide:
            return compiled
        return await self.compile(guide, compiled.engine, share, compiled.seam)

    async def compile(
        self, guide: Guide, engine: str, share: Share, opening: Opening = "none"
    ) -> CompiledGuide:
        """Requests with the same new guide share one compilation, until the last of them leaves."""
        wanted = Compilation(guide, self._compiler.choose_engine(guide, engine), opening)
        if wanted.is_private:
            return await self._compile(wanted, share)
        if compiled := self._compiler.cached(wanted):
            return compiled
        if not (shared := self._compiling.get(wanted)):
            shared = _SharedTask(asyncio.create_task(self._compile(wanted, share)))
            self._compiling[wanted] = shared
        shared.num_waiting += 1
        try:
            return await asyncio.shield(shared.task)
        finally:
            shared.num_waiting -= 1
            if not shared.num_waiting:
                shared.task.cancel()
                del self._compiling[wanted]

    async def screen(self, guides: Mapping[str, Guide], share: Share) -> None:
        """Refuse a malformed guide by its name, without compiling it. Heavy ones go unread."""

        def task(level: Level) -> None:
            for name, guide in () if level.uses_worker else guides.items():
                try:
                    _ = guide.parsed
                except GuideError as error:
                    raise GuideError(f"{name}: {error}") from None

        await self._scheduler.run(task, share)

    async def find_fault(
        self, compiled: CompiledGuide, text: str, share: Share, bad_words: Sequence[str] = ()
    ) -> str:
        """The final check: why a guided text cannot be a success, or "" if it can."""

        def task(level: Level) -> str:
            try:
                self._compiler.check(compiled, text, level)
            except CheckFailedError as error:
                return str(error)
            return _find_bad_word(text, bad_words)

        return await self._scheduler.run_inline_first(task, share)

    async def find_quotes(
        self, compiled: CompiledGuide, text: str, share: Share
    ) -> list[QuoteSpan]:
        if not compiled.has_quotes:
            return []
        task = partial(self._compiler.find_quotes, compiled, text)
        return await self._scheduler.run_inline_first(task, share)

    async def is_finished(
        self, compiled: CompiledGuide, token_ids: list[int], share: Share
    ) -> bool:
        """Whether nothing but an end token can follow these tokens."""
        task = partial(self._compiler.is_finished, compiled, token_ids)
        return await self._scheduler.run(task, share)

    def close(self) -> None:
        self._scheduler.close()
        self._compiler.close()

    async def _compile(self, wanted: Compilation, share: Share) -> CompiledGuide:
        start = time.monotonic()
        try:
            return await self._scheduler.run(self._compiler.make_compile_task(wanted), share)
        finally:
            self._metrics.guide_compile_seconds.append(time.monotonic() - start)


def _find_bad_word(text: str, bad_words: Sequence[str]) -> str:
    """A guide can force a banned word, or lead the model to spell it with other tokens."""
    for word in bad_words:
        check_time()
        bare = word.strip() or word
        if bare in text and re.search(rf"(?<!\w){re.escape(bare)}(?!\w)", text):
            return f"The guide led to {word!r}, which is one of `bad_words`."
    return ""
