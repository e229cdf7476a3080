"""Matching a user's regex in bounded time."""

from typing import Any

import re2
import regex

from jackstay.errors import GuideError
from jackstay.guides.grammar.regex_reader import Regex
from jackstay.guides.limits import (
    MAX_CHECK_S,
    OutOfTimeError,
    compute_slice_left_s,
    compute_time_left_s,
    reserve_time,
    run_out_of_time,
)

# Neither library can be interrupted while it compiles, nor RE2 while it searches.
_RE2_MIN_BYTES, _RE2_MAX_BYTES = 2**20, 32 * 2**20
_RE2_COMPILED_BYTES_PER_S = 50 * 2**20
_RE2_STEP_S = 1e-9
_BACKTRACKING_COMPILE_S_PER_CHAR = 5e-6
_BACKTRACKING_COMPILE_S_PER_ATOM = 2e-7
_MAX_UNROLLED_ATOMS = 100_000
"""`regex` unrolls repetitions as it compiles."""


class Pattern:
    """RE2, which takes linear time; for what that lacks, `regex` with a timeout."""

    def __init__(self, parsed: Regex, whole: bool) -> None:
        source = rf"\A(?:{parsed.plain})\z" if whole else parsed.plain
        if not whole and "word boundary" in parsed.unmasked:
            # RE2 searches byte by byte, and would find \B inside a character.
            source = rf"\A(?s:.)*?(?:{source})"
        self._linear, self._backtracking = _compile_linear(source), None
        if self._linear is None:
            if parsed.num_unrolled_atoms > _MAX_UNROLLED_ATOMS:
                raise GuideError("the regex is too large, or repeats too much")
            reserve_time(
                len(source) * _BACKTRACKING_COMPILE_S_PER_CHAR
                + parsed.num_unrolled_atoms * _BACKTRACKING_COMPILE_S_PER_ATOM
            )
            try:
                self._backtracking = regex.compile(source, regex.ASCII, cache_pattern=False)
            except regex.error as error:
                raise GuideError(f"bad regex: {error.msg}") from None

    def is_in(self, text: str) -> bool:
        if self._backtracking is None:
            assert self._linear is not None
            reserve_time(self._linear.programsize * len(text) * _RE2_STEP_S)
            return self._linear.search(text) is not None
        timeout_s = max(min(compute_time_left_s(), MAX_CHECK_S), 0.001)
        try:
            return self._backtracking.search(text, timeout=timeout_s, concurrent=True) is not None
        except TimeoutError:
            run_out_of_time()
            raise OutOfTimeError("the regex takes too long on this text") from None


def _compile_linear(source: str) -> Any:
    """None if RE2 cannot match it. Its limit on memory is what bounds its time."""
    reserve_time(0)
    affordable_bytes = compute_slice_left_s() * _RE2_COMPILED_BYTES_PER_S
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = int(min(max(affordable_bytes, _RE2_MIN_BYTES), _RE2_MAX_BYTES))
    try:
        return re2.compile(source, options)
    except re2.error as error:
        if "too large" in str(error):
            reserve_time(_RE2_MAX_BYTES / _RE2_COMPILED_BYTES_PER_S)
        return None
