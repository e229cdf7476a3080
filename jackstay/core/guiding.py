"""Compiling guides and checking texts without holding up the event loop."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from jackstay.core.metrics import Metrics
from jackstay.guides import Compiler, Guide
from jackstay.guides.compiled import CompiledGuide
from jackstay.types import Request

# More than the slow jobs that the compiler lets wait for its worker process.
_THREADS_PER_POOL = 32
_MAX_LIGHT_CHARS = 16384


@dataclass(slots=True)
class _Compilation:
    result: asyncio.Future[CompiledGuide]
    num_waiting: int = 0


class Guiding:
    def __init__(self, compiler: Compiler, metrics: Metrics) -> None:
        self._compiler = compiler
        self._metrics = metrics
        # Two pools, so that a small schema never queues behind a large one or a grammar.
        self._light_pool = ThreadPoolExecutor(_THREADS_PER_POOL, "light-guides")
        self._heavy_pool = ThreadPoolExecutor(_THREADS_PER_POOL, "heavy-guides")
        self._compilations: dict[tuple[Guide, str], _Compilation] = {}

    async def compile(self, request: Request) -> CompiledGuide:
        guide = Guide.from_wire(
            request.guided_decoding_guide_type or "",
            request.guided_decoding_guide or "",
            bool(request.extra_properties),
        )
        engine = request.grammar_engine or "auto"
        return self._compiler.cached(guide, engine) or await self._join_compilation(guide, engine)

    async def check(self, compiled: CompiledGuide, text: str) -> None:
        """The final check. Raises `CheckFailedError`."""
        guide = compiled.guide
        is_light = _is_light(guide) and len(text) <= _MAX_LIGHT_CHARS
        if is_light and compiled.is_exact:
            guide.check(text)
        else:
            pool = self._light_pool if is_light else self._heavy_pool
            await asyncio.wrap_future(pool.submit(guide.check, text))

    async def is_finished(self, compiled: CompiledGuide, token_ids: list[int]) -> bool:
        """Whether nothing but an end token can follow these tokens."""
        return await asyncio.wrap_future(self._heavy_pool.submit(_replay, compiled, token_ids))

    def close(self) -> None:
        for pool in (self._light_pool, self._heavy_pool):
            pool.shutdown(wait=False, cancel_futures=True)
        self._compiler.close()

    async def _join_compilation(self, guide: Guide, engine: str) -> CompiledGuide:
        """Requests with the same new guide share a thread, or a place in the queue for one."""
        if not (compilation := self._compilations.get((guide, engine))):
            pool = self._light_pool if _is_light(guide) else self._heavy_pool
            compilation = _Compilation(
                asyncio.wrap_future(pool.submit(self._compile, guide, engine))
            )
            self._compilations[guide, engine] = compilation
        compilation.num_waiting += 1
        try:
            return await asyncio.shield(compilation.result)
        finally:
            compilation.num_waiting -= 1
            if not compilation.num_waiting:
                compilation.result.cancel()
                del self._compilations[guide, engine]

    def _compile(self, guide: Guide, engine: str) -> CompiledGuide:
        start = time.monotonic()
        try:
            return self._compiler.compile(guide, engine)
        finally:
            self._metrics.guide_compile_seconds.append(time.monotonic() - start)


def _replay(compiled: CompiledGuide, token_ids: list[int]) -> bool:
    matcher = compiled.new_matcher()
    if matcher.count_allowed(token_ids) < len(token_ids):
        return False
    matcher.consume(token_ids)
    return matcher.is_finished()


def _is_light(guide: Guide) -> bool:
    return len(guide.source) <= _MAX_LIGHT_CHARS and guide.kind not in ("ebnf_grammar", "lark")
