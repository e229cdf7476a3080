"""Matching a user's regex in bounded time."""

import re2
import regex

from jackstay.errors import GuideError
from jackstay.guides.grammar.regex_reader import Regex
from jackstay.guides.limits import MAX_CHECK_S, OutOfTimeError, compute_time_left_s, run_out_of_time

_RE2_OPTIONS = re2.Options()
_RE2_OPTIONS.log_errors = False
_RE2_OPTIONS.never_capture = True
_RE2_OPTIONS.max_mem = 32 * 2**20
_MAX_UNROLLED_ATOMS = 100_000
"""`regex` unrolls repetitions as it compiles."""


class Pattern:
    """RE2, which takes linear time; for what that lacks, `regex` with a timeout."""

    def __init__(self, parsed: Regex, whole: bool) -> None:
        source = rf"\A(?:{parsed.plain})\z" if whole else parsed.plain
        if not whole and "word boundary" in parsed.unmasked:
            # RE2 searches byte by byte, and would find \B inside a character.
            source = rf"\A(?s:.)*?(?:{source})"
        self._linear = self._backtracking = None
        try:
            self._linear = re2.compile(source, _RE2_OPTIONS)
        except re2.error:
            if parsed.num_unrolled_atoms > _MAX_UNROLLED_ATOMS:
                raise GuideError("the regex is too large, or repeats too much") from None
            try:
                self._backtracking = regex.compile(source, regex.ASCII, cache_pattern=False)
            except regex.error as error:
                raise GuideError(f"bad regex: {error.msg}") from None

    def is_in(self, text: str) -> bool:
        if self._backtracking is None:
            assert self._linear is not None
            return self._linear.search(text) is not None
        timeout_s = max(min(compute_time_left_s(), MAX_CHECK_S), 0.001)
        try:
            return self._backtracking.search(text, timeout=timeout_s, concurrent=True) is not None
        except TimeoutError:
            run_out_of_time()
            raise OutOfTimeError("the regex takes too long on this text") from None
