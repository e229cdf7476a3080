"""The named sets of characters that a regex can use."""

import sys
from array import array
from bisect import bisect_left
from functools import cache, lru_cache

import regex

from jackstay.guides.grammar.expr import MAX_CODE_POINT, Ranges, complement

SHORTHANDS: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": ((9, 13), (32, 32)),
}


@cache
def _list_all_chars() -> str:
    code_points = array("I", range(MAX_CODE_POINT + 1))
    return code_points.tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")


@lru_cache(maxsize=256)
def find_property(name: str, ascii_only: bool = False) -> Ranges | None:
    """The characters of `\\p{name}`, or None if Unicode has no such property."""
    try:
        runs = regex.compile(rf"\p{{{name}}}+")
    except regex.error:
        return None
    universe = "".join(map(chr, range(128))) if ascii_only else _list_all_chars()
    return tuple((run.start(), run.end() - 1) for run in runs.finditer(universe))


@cache
def _list_case_pairs() -> list[tuple[int, int]]:
    """ASCII and other letters do not stand in for each other."""
    cased = regex.findall(r"\p{Changes_When_Casemapped}", _list_all_chars())
    return [
        (ord(char), ord(other))
        for char in cased
        for other in (char.lower(), char.upper())
        if other != char and len(other) == 1 and other.isascii() == char.isascii()
    ]


@lru_cache(maxsize=1024)
def add_other_cases(ranges: Ranges) -> Ranges:
    pairs = _list_case_pairs()
    spans = (
        pairs[bisect_left(pairs, (low,)) : bisect_left(pairs, (high + 1,))] for low, high in ranges
    )
    return complement(
        complement([*ranges, *((other, other) for span in spans for _, other in span)])
    )
