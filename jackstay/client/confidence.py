"""From the log-probabilities of a JSON reply's tokens to the probability of each of its values."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate

from jackstay.errors import ServerError
from jackstay.types import Logprob

_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*+"|[\[\]{}:,]|[^\s\[\]{}:,]+')


def find_field_confidence(text: str, tokens: list[Logprob]) -> dict[str, float]:
    """By JSON pointer. A token counts for each value that it has a part in."""
    spelled, data = b"".join(bytes(token["bytes"]) for token in tokens), text.encode()
    # The first token may begin with a space that the text leaves out.
    if (offset := spelled.find(data)) < 0:
        raise ServerError("the log-probabilities are not those of the reply's text")
    bounds = list(accumulate((len(token["bytes"]) for token in tokens), initial=-offset))
    totals = list(accumulate((token["logprob"] for token in tokens), initial=0.0))
    return {
        pointer: math.exp(
            totals[bisect_left(bounds, end)] - totals[bisect_right(bounds, start) - 1]
        )
        for pointer, start, end in _find_values(data)
    }


def _find_values(data: bytes) -> Iterator[tuple[str, int, int]]:
    """The pointer and the span of each value inside valid JSON.

    A span takes in the space before its value, since the model chooses the two together.
    """
    path: list[str | int] = []  # For each open array or object, the index or the latest key.
    starts: list[int] = []
    start, is_key = 0, False
    for match in _LEXEME.finditer(data):
        lexeme = match[0]
        if lexeme in (b"[", b"{"):
            is_key = lexeme == b"{"
            path.append("" if is_key else 0)
            starts.append(start)
        elif lexeme in (b"]", b"}"):
            path.pop()
            start = starts.pop()
            if path:
                yield _as_pointer(path), start, match.end()
        elif lexeme == b"," and isinstance(path[-1], int):
            path[-1] += 1
            is_key = False
        elif lexeme in (b",", b":"):
            is_key = lexeme == b","
        elif is_key:
            path[-1] = json.loads(lexeme)
        elif path:
            yield _as_pointer(path), start, match.end()
        start = match.end()


def _as_pointer(path: list[str | int]) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)
