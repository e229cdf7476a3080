"""Compiles guides for one tokenizer, so that a heavy guide delays no light one."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol, cast, get_args

from jackstay.errors import GuideError
from jackstay.guides.cache import SharedCache
from jackstay.guides.compiled import CompiledGuide, Matcher
from jackstay.guides.engines.native import STACK_BYTES, call_native
from jackstay.guides.engines.vocabulary import Vocabulary
from jackstay.guides.guide import Guide
from jackstay.guides.limits import MAX_COMPILE_S, OutOfTimeError, time_limit
from jackstay.guides.translation import GrammarEngine, Keyword, Translation
from jackstay.guides.worker import Worker

if TYPE_CHECKING:
    from jackstay.models.tokenizer import Tokenizer

_MAX_IDLE_S = 30.0
_MAX_CACHED_GUIDES = 1024
_MAX_CACHED_BYTES = 128 * 2**20
_BYTES_PER_CHAR = 100
"""Roughly what a validator and a matcher keep for each character of a guide and its grammar."""

# Reading and translating hold the GIL, which the decode loop needs. Past these, a worker does it.
_MAX_LIGHT_CHARS = 256 * 2**10
_MAX_LIGHT_S = 0.06
_RUNTIME_STACK_BYTES = 6 * 2**20
"""Somewhat less than the 8 MiB of the thread on which TensorRT-LLM compiles."""


@dataclass(frozen=True, eq=False)
class _Compiled:
    guide: Guide
    engine: GrammarEngine
    grammar: str
    unmasked: tuple[Keyword, ...]
    new_matcher: Callable[[], Matcher]
    vocabulary: Vocabulary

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
    def compile(self, grammar: str, is_split: bool) -> Callable[[], Matcher]: ...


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
            engine: Worker(_load_trial, engine, self.vocabulary, as_text, max_idle_s=max_idle_s)
            for engine in self.engines
        }
        self._adapters: dict[GrammarEngine, _Adapter] = {}
        self._adapter_locks = {engine: threading.Lock() for engine in self.engines}
        self._cache = SharedCache[_Compiled | str](_MAX_CACHED_GUIDES, _MAX_CACHED_BYTES)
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

    def cached(self, guide: Guide, engine: str = "auto") -> CompiledGuide | None:
        """What `compile` would return at once, if anything."""
        outcome = self._cache.peek((guide, engine))
        return outcome if isinstance(outcome, _Compiled) else None

    def compile(self, guide: Guide, engine: str = "auto") -> CompiledGuide:
        """Blocks. A refusal is cached too."""
        engines = tuple(each for each in self.engines if engine in ("auto", each))
        if not engines:
            state = (
                "not available on this backend" if engine in get_args(GrammarEngine) else "unknown"
            )
            choices = " or ".join(("auto", *self.engines))
            raise GuideError(f"the grammar engine {engine[:50]!r} is {state}; use {choices}")
        outcome = self._cache.get((guide, engine), partial(self._compile, guide, engines))
        if isinstance(outcome, str):
            raise GuideError(outcome)
        return outcome

    def _compile(
        self, guide: Guide, engines: tuple[GrammarEngine, ...]
    ) -> tuple[_Compiled | str, int]:
        try:
            engine, (grammar, unmasked, is_split) = self._translate(guide, engines)
            load = cache(partial(self._load_grammar, engine, grammar, is_split))
            # A runtime that takes the text makes its own matchers: spare it xgrammar's import.
            if engine == "llguidance" or not self._as_text:
                load()
            _ = guide.parsed
        except GuideError as error:
            return str(error), len(guide.source)
        compiled = _Compiled(guide, engine, grammar, unmasked, lambda: load()(), self.vocabulary)
        return compiled, (len(guide.source) + len(grammar)) * _BYTES_PER_CHAR

    def _translate(
        self, guide: Guide, engines: tuple[GrammarEngine, ...]
    ) -> tuple[GrammarEngine, Translation]:
        """A grammar that is safe to compile in this process."""
        if guide.kind == "lark":
            if "llguidance" not in engines:
                raise GuideError("a lark guide needs llguidance, but xgrammar is in use; send EBNF")
            # It reaches llguidance as it was written, so nothing of ours bounds its cost.
            return "llguidance", self._workers["llguidance"].run(guide)
        engine, job = engines[0], cast(Guide | Translation, guide)
        if len(guide.source) <= _MAX_LIGHT_CHARS:
            with suppress(OutOfTimeError), time_limit(_MAX_LIGHT_S):
                job = guide.parsed.translate(engine)
        if (
            engine == "llguidance"
            and isinstance(job, Translation)
            and (_is_small(job.grammar) or not self._as_text)
        ):
            return engine, job
        return engine, self._workers[engine].run(job)

    def _load_grammar(
        self, engine: GrammarEngine, grammar: str, is_split: bool
    ) -> Callable[[], Matcher]:
        compile_ = partial(self._load_adapter(engine).compile, grammar, is_split)
        if is_split or not _is_small(grammar):
            return call_native(compile_, STACK_BYTES, niceness=15)
        return compile_() if engine == "llguidance" else call_native(compile_, STACK_BYTES)

    def _load_adapter(self, engine: GrammarEngine) -> _Adapter:
        with self._adapter_locks[engine]:
            if engine not in self._adapters:
                self._adapters[engine] = _make_adapter(engine, self.vocabulary, self._as_text)
            return self._adapters[engine]


def _is_small(grammar: str) -> bool:
    """Whether it is too small to fill an ordinary stack, or to take long."""
    return len(grammar) < 2**16 and grammar.count("\n") < 200


def _make_adapter(engine: GrammarEngine, vocabulary: Vocabulary, as_text: bool) -> _Adapter:
    if engine == "llguidance":
        from jackstay.guides.engines.llguidance import LLGuidanceEngine

        return LLGuidanceEngine(vocabulary, default_limits=as_text)
    from jackstay.guides.engines.xgrammar import XGrammarEngine

    return XGrammarEngine(vocabulary)


def _load_trial(
    engine: GrammarEngine, vocabulary: Vocabulary, as_text: bool
) -> Callable[[Guide | Translation], Translation]:
    adapter = _make_adapter(engine, vocabulary, as_text)
    # Less stack than the real compilation will have, so that what survives this is safe.
    stack_bytes = _RUNTIME_STACK_BYTES if as_text else STACK_BYTES // 2

    def try_out(job: Guide | Translation) -> Translation:
        with time_limit(MAX_COMPILE_S):
            translation = job.parsed.translate(engine) if isinstance(job, Guide) else job
        compile_ = partial(adapter.compile, translation.grammar, translation.is_split)
        call_native(compile_, stack_bytes, niceness=0)
        return translation

    return try_out
