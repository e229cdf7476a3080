"""Compiling guides and checking texts without holding up the event loop."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from jackstay.guides import Compiler, Guide
from jackstay.guides.compiled import CompiledGuide
from jackstay.server.metrics import Metrics
from jackstay.wire import Request

# Most of these only wait for the compiler's worker process.
_NUM_THREADS = 32
_MAX_INLINE_CHARS = 16384


class Guiding:
    def __init__(self, compiler: Compiler, metrics: Metrics) -> None:
        self._compiler = compiler
        self._metrics = metrics
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "jackstay-compile")
        self._compiling: dict[tuple[Guide, str], asyncio.Task[CompiledGuide]] = {}

    async def compile(self, request: Request) -> CompiledGuide:
        guide = Guide.from_wire(
            request.guided_decoding_guide_type or "",
            request.guided_decoding_guide or "",
            bool(request.extra_properties),
        )
        key = (guide, request.grammar_engine or "auto")
        if compiled := self._compiler.cached(*key):
            return compiled
        # Requests that bring the same new guide share one thread, and any of them may leave.
        if key not in self._compiling:
            self._compiling[key] = asyncio.create_task(self._compile(*key))
        return await asyncio.shield(self._compiling[key])

    async def check(self, compiled: CompiledGuide, text: str) -> None:
        """The final check. Raises `CheckFailedError`."""
        guide = compiled.guide
        is_small = len(guide.source) + len(text) <= _MAX_INLINE_CHARS
        if is_small and compiled.is_exact and guide.kind not in ("ebnf_grammar", "lark"):
            guide.check(text)
        else:
            await asyncio.to_thread(guide.check, text)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._compiler.close()

    async def _compile(self, guide: Guide, engine: str) -> CompiledGuide:
        loop = asyncio.get_running_loop()
        start = time.monotonic()
        try:
            return await loop.run_in_executor(self._threads, self._compiler.compile, guide, engine)
        finally:
            del self._compiling[guide, engine]
            self._metrics.guide_compile_seconds.append(time.monotonic() - start)
