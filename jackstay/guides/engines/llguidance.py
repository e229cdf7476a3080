"""llguidance, which runs in this process under its own limits."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from jackstay.errors import GuideError
from jackstay.guides.engines.native import STACK_BYTES, call_native
from jackstay.guides.engines.vocabulary import Vocabulary, is_set
from jackstay.guides.limits import check_time

_BYTES_BETWEEN_CLOCK_CHECKS = 32
# The limits per step bound how long one sequence can hold up the batch, and stay the library's.
_make_limits = partial(
    LLParserLimits,
    max_items_in_row=20_000,
    initial_lexer_fuel=10_000_000,
    max_lexer_states=100_000,
    max_grammar_size=2_000_000,
)
_LIMITS = _make_limits()
_SPLIT_LIMITS = _make_limits(step_max_items=5_000_000)
"""Where each character is a lexeme, a mask may parse the whole vocabulary."""
_QUOTE_LIMITS = _make_limits(step_lexer_fuel=3_000_000)
"""The first mask of a quote walks every word of its source."""


class _Tokens:
    """A vocabulary as `TokenizerWrapper` reads it."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = vocabulary.end_token_ids[0]
        self.tokens = list(vocabulary.token_bytes)
        self.tokens[self.eos_token_id] = b"\xff<end>"
        self._vocabulary = vocabulary

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.tokenize(text)


class LLGuidanceEngine:
    def __init__(self, vocabulary: Vocabulary, default_limits: bool = False) -> None:
        """`default_limits` are for grammars that another program will compile again."""
        self._vocabulary = vocabulary
        self._default_limits = default_limits
        self._tokenizer = LLTokenizer(
            TokenizerWrapper(_Tokens(vocabulary)), slices=LLTokenizer.json_slices()
        )

    def compile(
        self, grammar: str, is_split: bool = False, has_quotes: bool = False
    ) -> Callable[[], "LLGuidanceMatcher"]:
        """The function that makes a new matcher. Releases the GIL."""
        ours = _SPLIT_LIMITS if is_split else _QUOTE_LIMITS if has_quotes else _LIMITS
        limits = None if self._default_limits else ours
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            if (reason := _explain(matcher)).startswith("panic"):
                reason = f"it is too large or too complex ({reason.splitlines()[0]})"
            raise GuideError(f"llguidance cannot compile the guide: {reason}")
        start = LLGuidanceMatcher(matcher, self._vocabulary)
        # Some limits are only met with the first mask, and each fork inherits the work.
        start.fill_bitmask(self._vocabulary.allocate_bitmask())
        return start.fork


class LLGuidanceMatcher:
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._end_token_ids = vocabulary.end_token_ids

    def fill_bitmask(self, bitmask: NDArray[np.int32]) -> None:
        self._matcher.unsafe_compute_mask_ptr(bitmask.ctypes.data, bitmask.nbytes)
        self._raise_on_error()
        if len(self._end_token_ids) > 1 and is_set(bitmask, self._end_token_ids[0]):
            for token_id in self._end_token_ids[1:]:
                bitmask.view(np.uint32)[token_id >> 5] |= np.uint32(1 << (token_id & 31))

    def consume(self, token_ids: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(token_ids))
        self._raise_on_error()

    def compute_forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def count_allowed(self, token_ids: Sequence[int]) -> int:
        proposed = list(token_ids)
        if self._end_token_ids[0] in proposed:
            del proposed[proposed.index(self._end_token_ids[0]) :]
        return 0 if self._matcher.is_stopped() else self._matcher.validate_tokens(proposed)

    def can_end(self) -> bool:
        return self._matcher.is_accepting()

    def is_finished(self) -> bool:
        self._raise_on_error()
        return self._matcher.is_stopped()

    def fork(self) -> "LLGuidanceMatcher":
        return LLGuidanceMatcher(self._matcher.deep_copy(), self._vocabulary)

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            raise GuideError(f"llguidance cannot go on with the guide: {_explain(self._matcher)}")


def _explain(matcher: LLMatcher) -> str:
    """The error without the dump of the parser's state."""
    return matcher.get_error().partition("<state>")[0].strip()[:500]


@cache
def _load_byte_engine() -> LLGuidanceEngine:
    return LLGuidanceEngine(Vocabulary.of_bytes())


@lru_cache(maxsize=16)
def _compile_for_bytes(grammar: str) -> Callable[[], LLGuidanceMatcher]:
    return call_native(partial(_load_byte_engine().compile, grammar), STACK_BYTES)


def find_lark_mismatch(grammar: str, text: str) -> int | None:
    """The byte at which the text leaves the grammar, or None if it is a whole sentence."""
    matcher, data = _compile_for_bytes(grammar)(), text.encode()
    for start in range(0, len(data), _BYTES_BETWEEN_CLOCK_CHECKS):
        check_time()
        part = data[start : start + _BYTES_BETWEEN_CLOCK_CHECKS]
        if (count := matcher.count_allowed(part)) < len(part):
            return start + count
        matcher.consume(part)
    return None if matcher.can_end() else len(data)
