"""The named sets of characters that a regex can use."""

import sys
from array import array
from functools import cache, lru_cache

import regex

from jackstay.guides.grammar.expr import MAX_CODE_POINT, Ranges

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


def add_other_cases(ranges: Ranges) -> Ranges:
    """These characters in both cases. ASCII and other letters do not stand in for each other."""
    last_cased = 0x1E943
    others = [
        ord(other)
        for low, high in ranges
        for char in map(chr, range(low, min(high, last_cased) + 1))
        for other in (char.lower(), char.upper())
        if other != char and len(other) == 1 and other.isascii() == char.isascii()
    ]
    return (*ranges, *zip(others, others, strict=True))
