"""Compiles guides for one tokenizer, and checks texts against them.

The methods that take a `Level` are tasks for `scheduler.Scheduler`. They decide what is safe to do
in this process, and leave the rest to a worker.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, get_args

from cachetools import LRUCache

from jackstay.errors import CheckFailedError, GuideError
from jackstay.guides.compiled import CompiledGuide, Matcher
from jackstay.guides.engines.native import STACK_BYTES, call_native
from jackstay.guides.engines.vocabulary import Vocabulary
from jackstay.guides.guide import Guide
from jackstay.guides.limits import (
    MAX_COMPILE_S,
    SliceOverError,
    reserve_time,
    time_limit,
)
from jackstay.guides.scheduler import Level, Task, run_unscheduled
from jackstay.guides.translation import Detour, GrammarEngine, Keyword, Opening, Seam, Translation
from jackstay.guides.worker import Worker
from jackstay.types import QuoteSpan

if TYPE_CHECKING:
    from jackstay.models.tokenizer import Tokenizer

_T = TypeVar("_T")

_MAX_IDLE_S = 30.0
_MAX_CACHED_GUIDES = 1024
_MAX_CACHED_BYTES = 128 * 2**20
_BYTES_PER_CHAR = 100
"""Roughly what a validator and a matcher keep for each character of a guide and its grammar."""
_TRANSLATION_S_PER_CHAR = 5e-7
"""The least that translating needs. A huge guide is not even begun in this process."""
_ENGINE_S_PER_CHAR = 1e-6
"""Roughly what llguidance needs to compile a grammar, for each of its characters."""
_RUNTIME_STACK_BYTES = 6 * 2**20
"""Somewhat less than the 8 MiB of the thread on which TensorRT-LLM compiles."""


@dataclass(frozen=True, eq=False)
class _Compiled:
    guide: Guide
    engine: GrammarEngine
    grammar: str
    unmasked: tuple[Keyword, ...]
    has_quotes: bool
    seam: Seam
    new_matcher: Callable[[], Matcher]
    vocabulary: Vocabulary
    check_setup_s: float
    """How long a final check may spend in native code before it reads the text."""

    @property
    def is_exact(self) -> bool:
        return not self.unmasked

    def allows(self, text: str) -> bool:
        try:
            return self.find_mismatch(text) is None
        except GuideError:
            # The engine met one of its limits on the way.
            return False

    def find_mismatch(self, text: str) -> int | None:
        matcher, token_ids = self.new_matcher(), self.vocabulary.tokenize(text)
        count = matcher.count_allowed(token_ids)
        matcher.consume(token_ids[:count])
        pieces = [self.vocabulary.token_bytes[id_] for id_ in token_ids]
        allowed = b"".join(pieces[:count])
        if count < len(token_ids):
            allowed += pieces[count][: matcher.count_allowed(self.vocabulary.spell(pieces[count]))]
        if allowed != text.encode():
            return len(allowed.decode(errors="ignore"))
        return None if matcher.can_end() else len(text)


class _Adapter(Protocol):
    def compile(
        self, grammar: str, is_split: bool, has_quotes: bool = False
    ) -> Callable[[], Matcher]: ...


class Compilation(NamedTuple):
    """What decides a compiled guide."""

    guide: Guide
    engine: GrammarEngine
    opening: Opening

    @property
    def is_private(self) -> bool:
        """Whether it holds a request's text, which a quick answer would reveal to other clients."""
        return self.guide.quote_source is not None or isinstance(self.opening, Detour)


class _Trial(NamedTuple):
    """A grammar that a worker has compiled within the limits, so that this process can too."""

    translation: Translation
    seconds: float


class Compiler:
    """Thread-safe. With `as_text`, the runtime compiles `CompiledGuide.grammar` again itself."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        engines: Sequence[GrammarEngine] = ("llguidance", "xgrammar"),
        num_logits: int | None = None,
        end_token_ids: Sequence[int] | None = None,
        as_text: bool = False,
    ) -> None:
        num_logits = num_logits or tokenizer.num_logits
        ends = tuple(end_token_ids or tokenizer.end_token_ids)
        pieces = [*tokenizer.token_bytes, *[b""] * num_logits][:num_logits]
        for token_id in ends:
            pieces[token_id] = b""
        self.engines = tuple(engines)
        self.vocabulary = Vocabulary(pieces, ends, tokenizer.encode_continuation)
        self._as_text = as_text
        # Where xgrammar comes first, every new guide needs its worker, which is slow to start.
        is_always_needed = self.engines[0] == "xgrammar"
        max_idle_s = None if is_always_needed else _MAX_IDLE_S
        self._workers = {
            engine: Worker(_Sandbox, engine, self.vocabulary, as_text, max_idle_s=max_idle_s)
            for engine in self.engines
        }
        self._adapters: dict[GrammarEngine, _Adapter] = {}
        self._adapter_locks = {engine: threading.Lock() for engine in self.engines}
        self._cache = LRUCache[Compilation, tuple[_Compiled | str, int]](
            _MAX_CACHED_BYTES, getsizeof=lambda entry: entry[1]
        )
        self._cache_lock = threading.Lock()
        _ = Guide.json().parsed  # No request's time slice should pay for the imports.
        if is_always_needed:
            self._workers["xgrammar"].start()
        else:
            self._load_adapter("llguidance")

    @classmethod
    def for_model(cls, model: str, **options: Any) -> "Compiler":
        """For an alias, a hub id or a folder. Only the tokenizer is fetched."""
        from jackstay.models.sources import fetch_checkpoint
        from jackstay.models.tokenizer import Tokenizer

        return cls(Tokenizer(fetch_checkpoint(str(model), weights=False).folder), **options)

    def __enter__(self) -> "Compiler":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def compile(
        self, guide: Guide, engine: str = "auto", opening: Opening = "none"
    ) -> CompiledGuide:
        """Blocks. A refusal is cached too."""
        wanted = Compilation(guide, self.choose_engine(guide, engine), opening)
        return self.cached(wanted) or run_unscheduled(self.make_compile_task(wanted))

    def cached(self, wanted: Compilation) -> CompiledGuide | None:
        """What `compile` would return or raise at once, if anything."""
        with self._cache_lock:
            outcome, _ = self._cache.get(wanted, (None, 0))
        if isinstance(outcome, str):
            raise GuideError(outcome)
        return outcome

    def make_compile_task(self, wanted: Compilation) -> Task[CompiledGuide]:
        translation: Translation | None = None

        def task(level: Level) -> CompiledGuide:
            nonlocal translation
            try:
                if level.uses_worker:
                    job = partial(_Sandbox.try_out, source=translation or wanted)
                    trial = self._workers[wanted.engine].run(job, level.slice_s)
                else:
                    reserve_time(len(wanted.guide.source) * _TRANSLATION_S_PER_CHAR)
                    translation = translation or _translate(wanted, self._as_text)
                    if self._needs_trial(wanted, translation):
                        raise SliceOverError
                    reserve_time(len(translation.grammar) * _ENGINE_S_PER_CHAR)
                    trial = _Trial(translation, 0)
                compiled = self._load(wanted, trial)
            except GuideError as error:
                self._remember(wanted, str(error))
                raise
            self._remember(wanted, compiled)
            return compiled

        return task

    def check(self, compiled: CompiledGuide, text: str, level: Level) -> None:
        """The final check. Raises `CheckFailedError`."""
        assert isinstance(compiled, _Compiled)
        if not level.uses_worker:
            reserve_time(compiled.check_setup_s)
            return compiled.guide.check(text)
        return self._inspect_in_worker(
            partial(_Sandbox.check, guide=compiled.guide, text=text), level
        )

    def find_quotes(self, compiled: CompiledGuide, text: str, level: Level) -> list[QuoteSpan]:
        """For a text that has passed the final check."""
        if not level.uses_worker:
            return compiled.guide.find_quotes(text)
        job = partial(_Sandbox.find_quotes, guide=compiled.guide, text=text)
        return self._inspect_in_worker(job, level)

    def _inspect_in_worker(self, job: Callable[["_Sandbox"], _T], level: Level) -> _T:
        try:
            return self._workers[self.engines[0]].run(job, level.slice_s)
        except GuideError as error:
            raise CheckFailedError(f"the text could not be checked: {error}") from None

    def is_finished(self, compiled: CompiledGuide, token_ids: list[int], level: Level) -> bool:
        """Whether nothing but an end token can follow. An engine cannot be interrupted here."""
        if not level.uses_worker:
            raise SliceOverError
        job = partial(_Sandbox.is_finished, grammar=compiled.grammar, token_ids=token_ids)
        return self._workers[compiled.engine].run(job, level.slice_s)

    def choose_engine(self, guide: Guide, asked: str) -> GrammarEngine:
        engines = [each for each in self.engines if asked in ("auto", each)]
        if not engines:
            is_known = asked in get_args(GrammarEngine)
            state = "not available on this backend" if is_known else "unknown"
            choices = " or ".join(("auto", *self.engines))
            raise GuideError(f"the grammar engine {asked[:50]!r} is {state}; use {choices}")
        if guide.kind == "lark" and "llguidance" not in engines:
            raise GuideError("a lark guide needs llguidance, but xgrammar is in use; send EBNF")
        chosen = "llguidance" if guide.kind == "lark" else engines[0]
        if not _is_installed(chosen):
            raise GuideError(f"the grammar engine {chosen} is not installed: pip install {chosen}")
        return chosen

    def _needs_trial(self, wanted: Compilation, translation: Translation) -> bool:
        """Whether the engine could hang or crash on a grammar, with no limit of ours in the way."""
        return (
            wanted.engine == "xgrammar"
            or wanted.guide.kind == "lark"
            or translation.is_split
            or (self._as_text and not _is_small(translation.grammar))
        )

    def _load(self, wanted: Compilation, trial: _Trial) -> _Compiled:
        guide, engine, _ = wanted
        grammar, unmasked, _, has_quotes, seam = trial.translation
        load = cache(partial(self._load_grammar, engine, trial.translation))
        # A runtime that takes the text makes its own matchers: spare it xgrammar's import.
        if engine == "llguidance" or not self._as_text:
            load()
        # llguidance is also Lark's final check, for which it compiles the grammar again.
        setup_s = trial.seconds if guide.kind == "lark" else 0
        return _Compiled(
            guide,
            engine,
            grammar,
            unmasked,
            has_quotes,
            seam,
            lambda: load()(),
            self.vocabulary,
            setup_s,
        )

    def _remember(self, wanted: Compilation, outcome: _Compiled | str) -> None:
        if wanted.is_private:
            return
        size = len(wanted.guide.source)
        if isinstance(outcome, _Compiled):
            size = (size + len(outcome.grammar)) * _BYTES_PER_CHAR
        size = min(max(size, _MAX_CACHED_BYTES // _MAX_CACHED_GUIDES), _MAX_CACHED_BYTES)
        with self._cache_lock:
            self._cache[wanted] = outcome, size

    def _load_grammar(
        self, engine: GrammarEngine, translation: Translation
    ) -> Callable[[], Matcher]:
        grammar, _, is_split, has_quotes, _ = translation
        compile_ = partial(self._load_adapter(engine).compile, grammar, is_split, has_quotes)
        if is_split or not _is_small(grammar):
            return call_native(compile_, STACK_BYTES, niceness=15)
        return compile_() if engine == "llguidance" else call_native(compile_, STACK_BYTES)

    def _load_adapter(self, engine: GrammarEngine) -> _Adapter:
        with self._adapter_locks[engine]:
            if engine not in self._adapters:
                self._adapters[engine] = _make_adapter(engine, self.vocabulary, self._as_text)
            return self._adapters[engine]


class _Sandbox:
    """The compiler's side of a worker process."""

    def __init__(self, engine: GrammarEngine, vocabulary: Vocabulary, as_text: bool) -> None:
        self._as_text = as_text
        self._adapter = _make_adapter(engine, vocabulary, as_text)
        # Less stack than the real compilation will have, so that what survives this is safe.
        self._stack_bytes = _RUNTIME_STACK_BYTES if as_text else STACK_BYTES // 2
        _ = Guide.json().parsed  # Import once, and not in every job.

    def try_out(self, source: Compilation | Translation) -> _Trial:
        start = time.process_time()
        translation = (
            _translate(source, self._as_text) if isinstance(source, Compilation) else source
        )
        self._compile(translation)
        return _Trial(translation, time.process_time() - start)

    def check(self, guide: Guide, text: str) -> None:
        guide.check(text)

    def find_quotes(self, guide: Guide, text: str) -> list[QuoteSpan]:
        return guide.find_quotes(text)

    def is_finished(self, grammar: str, token_ids: list[int]) -> bool:
        matcher = self._compile(Translation(grammar, is_split=True))()
        if matcher.count_allowed(token_ids) < len(token_ids):
            return False
        matcher.consume(token_ids)
        return matcher.is_finished()

    def _compile(self, translation: Translation) -> Callable[[], Matcher]:
        grammar, _, is_split, has_quotes, _ = translation
        compile_ = partial(self._adapter.compile, grammar, is_split, has_quotes)
        return call_native(compile_, self._stack_bytes, niceness=0)


def _translate(wanted: Compilation, as_text: bool) -> Translation:
    with time_limit(MAX_COMPILE_S):
        return wanted.guide.parsed.translate(wanted.engine, as_text, wanted.opening)


@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None


def _is_small(grammar: str) -> bool:
    """Whether it is too small to fill an ordinary stack, or to take long."""
    return len(grammar) < 2**16 and grammar.count("\n") < 200


def _make_adapter(engine: GrammarEngine, vocabulary: Vocabulary, as_text: bool) -> _Adapter:
    if engine == "llguidance":
        from jackstay.guides.engines.llguidance import LLGuidanceEngine

        return LLGuidanceEngine(vocabulary, default_limits=as_text)
    from jackstay.guides.engines.xgrammar import XGrammarEngine

    return XGrammarEngine(vocabulary)
