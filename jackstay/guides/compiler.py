"""Compiles guides for one tokenizer, so that a heavy guide delays no light one."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, get_args

from jackstay.errors import GuideError, UnavailableError
from jackstay.guides.compiled import CompiledGuide, Engine, Matcher, Unmasked
from jackstay.guides.engines.vocabulary import Vocabulary
from jackstay.guides.guide import Guide
from jackstay.guides.kinds import Translation
from jackstay.guides.limits import MAX_COMPILE_S, OutOfTimeError, time_limit
from jackstay.guides.worker import Worker

if TYPE_CHECKING:
    from jackstay.tokenizer import Tokenizer

_MAX_CACHED_GUIDES = 1024
_MAX_CACHED_BYTES = 256 * 2**20
_BYTES_PER_CHAR = 50
"""Roughly what a validator and a matcher keep for each character of a guide and its grammar."""

_MAX_LIGHT_CHARS = 64 * 2**10
_LIGHT_S = 0.03
"""How long a guide may hold the GIL before it is moved to a worker."""
_QUICK_S = 1.0
"""How long a worker may keep its priority."""
_MAX_HEAVY_GUIDES = 8


@dataclass(frozen=True, eq=False)
class _Compiled:
    guide: Guide
    engine: Engine
    grammar: str
    unmasked: tuple[Unmasked, ...]
    new_matcher: Callable[[], Matcher]
    vocabulary: Vocabulary
    num_mask_bytes: int = 0

    @property
    def is_exact(self) -> bool:
        return not self.unmasked

    def allows(self, text: str) -> bool:
        return self.find_mismatch(text) is None

    def find_mismatch(self, text: str) -> int | None:
        matcher, token_ids = self.new_matcher(), self.vocabulary.tokenize(text)
        count = matcher.count_allowed(token_ids)
        allowed = b"".join(self.vocabulary.token_bytes[id_] for id_ in token_ids[:count])
        if allowed != text.encode():
            return len(allowed.decode(errors="ignore"))
        matcher.consume(token_ids)
        return None if matcher.can_end() else len(text)


class Compiler:
    """Thread-safe. With `as_text`, the runtime compiles `CompiledGuide.grammar` again itself."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        engines: Sequence[Engine] = ("llguidance", "xgrammar"),
        num_logits: int | None = None,
        end_token_ids: Sequence[int] | None = None,
        as_text: bool = False,
    ) -> None:
        num_logits = num_logits or tokenizer.num_logits
        ends = tuple(end_token_ids or tokenizer.end_token_ids)
        pieces = [*tokenizer.token_bytes, *[b""] * num_logits][:num_logits]
        for token_id in {*ends, *tokenizer.end_token_ids}:
            pieces[token_id] = b""
        self.engines = tuple(engines)
        self._as_text = as_text
        self._vocabulary = Vocabulary(
            pieces, ends, partial(tokenizer.encode, add_special_tokens=False)
        )
        self._workers = {
            engine: Worker(_load_job_handler, engine, self._vocabulary, as_text)
            for engine in self.engines
        }
        self._adapters: dict[Engine, Any] = {}
        self._adapter_locks = {engine: threading.Lock() for engine in self.engines}
        self._lock = threading.Lock()
        self._cache: OrderedDict[tuple[Guide, str], tuple[Future[_Compiled], int]] = OrderedDict()
        self._num_cached_bytes = 0
        self._quick_lane = threading.Semaphore(4)
        self._heavy_lane = threading.Semaphore(2)
        self._heavy_queue = threading.Semaphore(_MAX_HEAVY_GUIDES)
        if self.engines[0] == "xgrammar":
            self._workers["xgrammar"].start()
        else:
            self._load_adapter("llguidance")

    @classmethod
    def for_model(cls, model: str, **options: Any) -> "Compiler":
        """For an alias, a hub id or a folder. Only the tokenizer is fetched."""
        from jackstay.build.sources import fetch_checkpoint
        from jackstay.tokenizer import Tokenizer

        return cls(Tokenizer(fetch_checkpoint(str(model), weights=False).folder), **options)

    def __enter__(self) -> "Compiler":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def cached(self, guide: Guide, engine: str = "auto") -> CompiledGuide | None:
        """What `compile` would return at once, if anything."""
        with self._lock:
            if entry := self._cache.get((guide, engine)):
                self._cache.move_to_end((guide, engine))
        is_ready = entry and entry[0].done() and not entry[0].exception()
        return entry[0].result() if entry and is_ready else None

    def compile(self, guide: Guide, engine: str = "auto") -> CompiledGuide:
        """Blocks. Callers that ask for the same guide share one compilation, or one refusal."""
        if engine != "auto" and engine not in self.engines:
            state = "not available on this backend" if engine in get_args(Engine) else "unknown"
            raise GuideError(
                f"the grammar engine {engine[:50]!r} is {state}; use auto or {' or '.join(self.engines)}"
            )
        key = (guide, engine)
        with self._lock:
            is_new = key not in self._cache
            future, _ = self._cache.setdefault(key, (Future(), 0))
            self._cache.move_to_end(key)
        if is_new:
            self._fulfil(key, future)
        if isinstance(error := future.exception(), GuideError):
            # A cached exception would collect the frames of everyone who raises it.
            raise GuideError(str(error))
        return future.result()

    def _fulfil(self, key: tuple[Guide, str], future: Future[_Compiled]) -> None:
        num_bytes = len(key[0].source)
        try:
            compiled = self._compile(*key)
        except GuideError as error:
            future.set_exception(GuideError(str(error)))
        except BaseException as error:
            with self._lock:
                self._num_cached_bytes -= self._cache.pop(key, (None, 0))[1]
            future.set_exception(error)
            return
        else:
            future.set_result(compiled)
            num_bytes = (num_bytes + len(compiled.grammar)) * _BYTES_PER_CHAR
            num_bytes += compiled.num_mask_bytes
        with self._lock:
            self._num_cached_bytes += num_bytes - self._cache.pop(key, (None, 0))[1]
            self._cache[key] = (future, num_bytes)
            while len(self._cache) > _MAX_CACHED_GUIDES or (
                self._num_cached_bytes > _MAX_CACHED_BYTES and len(self._cache) > 1
            ):
                self._num_cached_bytes -= self._cache.popitem(last=False)[1][1]

    def _compile(self, guide: Guide, wanted: str) -> _Compiled:
        engines = [engine for engine in self.engines if wanted in ("auto", engine)]
        if guide.kind == "lark" and "llguidance" not in engines:
            raise GuideError("a lark guide needs llguidance, and xgrammar is in use; write EBNF")
        try:
            if len(guide.source) > _MAX_LIGHT_CHARS:
                raise OutOfTimeError
            with time_limit(_LIGHT_S):
                engine = next(each for each in guide.reading.engines if each in engines)
                translation = guide.reading.translate(engine)
        except OutOfTimeError:
            engine = "llguidance" if guide.kind == "lark" else engines[0]
            return self._finish(guide, engine, *self._run_heavy(engine, guide))
        if engine == "llguidance":
            return self._finish(guide, engine, translation, None)
        try:
            with self._quick_lane:
                outcome = self._workers[engine].run(translation, limit_s=_QUICK_S, niceness=0)
        except OutOfTimeError:
            outcome = self._run_heavy(engine, translation)
        return self._finish(guide, engine, *outcome)

    def _run_heavy(self, engine: Engine, job: Guide | Translation) -> tuple[Translation, Any]:
        with self._wait_for_heavy_lane():
            return self._workers[engine].run(job, limit_s=MAX_COMPILE_S, niceness=19)

    @contextmanager
    def _wait_for_heavy_lane(self) -> Iterator[None]:
        if not self._heavy_queue.acquire(blocking=False):
            raise UnavailableError("too many large guides are being compiled; try again shortly")
        try:
            with self._heavy_lane:
                yield
        finally:
            self._heavy_queue.release()

    def _finish(
        self, guide: Guide, engine: Engine, translation: Translation, serialized: str | None
    ) -> _Compiled:
        _ = guide.reading
        new_matcher: Callable[[], Matcher]
        if engine == "llguidance":
            new_matcher = self._load_adapter(engine).compile(translation.grammar).fork
        elif serialized is None:
            # The runtime has its own matchers, so ours are made only if someone asks.
            load = cache(lambda: self._load_adapter(engine).compile(translation.grammar))

            def new_matcher() -> Matcher:
                return self._load_adapter(engine).start(load())
        else:
            adapter = self._load_adapter(engine)
            new_matcher = partial(adapter.start, adapter.load(serialized))
        return _Compiled(
            guide, engine, *translation, new_matcher, self._vocabulary, len(serialized or "")
        )

    def _load_adapter(self, engine: Engine) -> Any:
        with self._adapter_locks[engine]:
            if engine not in self._adapters:
                self._adapters[engine] = _load_adapter(engine, self._vocabulary, self._as_text)
            return self._adapters[engine]


def _load_adapter(engine: Engine, vocabulary: Vocabulary, as_text: bool) -> Any:
    if engine == "llguidance":
        from jackstay.guides.engines.llguidance import LLGuidanceEngine

        return LLGuidanceEngine(vocabulary, default_limits=as_text)
    from jackstay.guides.engines.xgrammar import XGrammarEngine

    return XGrammarEngine(vocabulary)


def _load_job_handler(engine: Engine, vocabulary: Vocabulary, as_text: bool) -> Callable[..., Any]:
    adapter = _load_adapter(engine, vocabulary, as_text)

    def handle(job: Guide | Translation) -> tuple[Translation, str | None]:
        with time_limit(MAX_COMPILE_S):
            translation = job.reading.translate(engine) if isinstance(job, Guide) else job
        compiled = adapter.compile(translation.grammar)
        is_wanted = engine == "xgrammar" and not as_text
        return translation, compiled.serialize_json() if is_wanted else None

    return handle
