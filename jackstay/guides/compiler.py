"""Compiles guides for one tokenizer, so that a heavy guide delays no light one."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from jackstay.errors import GuideError
from jackstay.guides.cache import SharedCache
from jackstay.guides.compiled import CompiledGuide, Engine, Keyword, Matcher
from jackstay.guides.engines.vocabulary import Vocabulary
from jackstay.guides.guide import Guide
from jackstay.guides.kinds import Translation
from jackstay.guides.limits import MAX_COMPILE_S, OutOfTimeError, time_limit
from jackstay.guides.worker import Worker

if TYPE_CHECKING:
    from jackstay.tokenizer import Tokenizer

_MAX_CACHED_GUIDES = 1024
_MAX_CACHED_BYTES = 128 * 2**20
_BYTES_PER_CHAR = 100
"""Roughly what a validator and a matcher keep for each character of a guide and its grammar."""

# Reading and translating hold the GIL, which the decode loop needs. Past these, a worker does it.
_MAX_LIGHT_CHARS = 256 * 2**10
_MAX_LIGHT_S = 0.06


@dataclass(frozen=True, eq=False)
class _Compiled:
    guide: Guide
    engine: Engine
    grammar: str
    unmasked: tuple[Keyword, ...]
    new_matcher: Callable[[], Matcher]
    vocabulary: Vocabulary

    @property
    def is_exact(self) -> bool:
        return not self.unmasked

    def allows(self, text: str) -> bool:
        return self.find_mismatch(text) is None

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


class _Tried(NamedTuple):
    """A translation that is safe to compile in this process."""

    engine: Engine
    translation: Translation
    serialized: str = ""
    """xgrammar's masks, which take too long to compute twice."""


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
        for token_id in ends:
            pieces[token_id] = b""
        self.engines = tuple(engines)
        self.vocabulary = Vocabulary(pieces, ends, tokenizer.encode_continuation)
        self._as_text = as_text
        self._workers = {
            engine: Worker(_load_job_handler, engine, self.vocabulary, as_text)
            for engine in self.engines
        }
        self._adapters: dict[Engine, Any] = {}
        self._adapter_locks = {engine: threading.Lock() for engine in self.engines}
        self._cache = SharedCache[_Compiled | str](_MAX_CACHED_GUIDES, _MAX_CACHED_BYTES)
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
        outcome = self._cache.peek((guide, engine))
        return outcome if isinstance(outcome, _Compiled) else None

    def compile(self, guide: Guide, engine: str = "auto") -> CompiledGuide:
        """Blocks. A refusal is cached too."""
        engines = tuple(each for each in self.engines if engine in ("auto", each))
        if not engines:
            state = "not available on this backend" if engine in get_args(Engine) else "unknown"
            choices = " or ".join(("auto", *self.engines))
            raise GuideError(f"the grammar engine {engine[:50]!r} is {state}; use {choices}")
        outcome = self._cache.get((guide, engine), partial(self._compile, guide, engines))
        if isinstance(outcome, str):
            raise GuideError(outcome)
        return outcome

    def _compile(self, guide: Guide, engines: tuple[Engine, ...]) -> tuple[_Compiled | str, int]:
        try:
            engine, (grammar, unmasked), serialized = self._translate(guide, engines)
            new_matcher = self._prepare_matchers(engine, grammar, serialized)
            _ = guide.reading
        except GuideError as error:
            return str(error), len(guide.source)
        num_bytes = (len(guide.source) + len(grammar)) * _BYTES_PER_CHAR + len(serialized)
        return _Compiled(guide, engine, grammar, unmasked, new_matcher, self.vocabulary), num_bytes

    def _translate(self, guide: Guide, engines: tuple[Engine, ...]) -> _Tried:
        if guide.kind == "lark":
            if "llguidance" not in engines:
                raise GuideError("a lark guide needs llguidance, but xgrammar is in use; send EBNF")
            # It reaches llguidance as it was written, and may be deep enough to crash it.
            return self._workers["llguidance"].run(guide)
        if len(guide.source) <= _MAX_LIGHT_CHARS:
            try:
                with time_limit(_MAX_LIGHT_S):
                    engine = next(each for each in guide.reading.engines if each in engines)
                    translation = guide.reading.translate(engine)
            except OutOfTimeError:
                pass
            else:
                if engine == "llguidance":
                    return _Tried(engine, translation)
                return self._workers[engine].run(translation)
        return self._workers[engines[0]].run(guide)

    def _prepare_matchers(
        self, engine: Engine, grammar: str, serialized: str
    ) -> Callable[[], Matcher]:
        if engine == "llguidance":
            return self._load_adapter(engine).compile(grammar).fork
        if serialized:
            adapter = self._load_adapter(engine)
            return partial(adapter.start, adapter.load(serialized))
        # The runtime makes its own matchers, so xgrammar is loaded here only if someone asks.
        compile_once = cache(lambda: self._load_adapter(engine).compile(grammar))
        return lambda: self._load_adapter(engine).start(compile_once())

    def _load_adapter(self, engine: Engine) -> Any:
        with self._adapter_locks[engine]:
            if engine not in self._adapters:
                self._adapters[engine] = _load_adapter(engine, self.vocabulary, self._as_text)
            return self._adapters[engine]


def _load_adapter(
    engine: Engine, vocabulary: Vocabulary, as_text: bool, is_trial: bool = False
) -> Any:
    if engine == "llguidance":
        from jackstay.guides.engines.llguidance import LLGuidanceEngine

        return LLGuidanceEngine(vocabulary, default_limits=as_text, is_trial=is_trial)
    from jackstay.guides.engines.xgrammar import XGrammarEngine

    return XGrammarEngine(vocabulary)


def _load_job_handler(
    engine: Engine, vocabulary: Vocabulary, as_text: bool
) -> Callable[[Guide | Translation], _Tried]:
    adapter = _load_adapter(engine, vocabulary, as_text, is_trial=True)

    def handle(job: Guide | Translation) -> _Tried:
        with time_limit(MAX_COMPILE_S):
            translation = job.reading.translate(engine) if isinstance(job, Guide) else job
        compiled = adapter.compile(translation.grammar)
        is_wanted = engine == "xgrammar" and not as_text
        return _Tried(engine, translation, compiled.serialize_json() if is_wanted else "")

    return handle
