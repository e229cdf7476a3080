"""How the masks begin: at the seam between prompt and reply, or halfway, to get out of a loop."""

from collections.abc import Iterator
from itertools import islice
from string import ascii_letters, digits

from jackstay.errors import GuideError
from jackstay.guides.grammar.expr import (
    EMPTY,
    NOTHING,
    Expr,
    Ranges,
    alt,
    complement,
    optional,
    seq,
    text,
)
from jackstay.guides.grammar.residual import build_residual, follow
from jackstay.guides.translation import Detour, Seam

_CLOSERS = {"{": "}", "[": "]", '"': '"'}

_Exit = tuple[int, Ranges]
"""An index into `Detour.repeated`, and the characters that would leave the loop there."""


def add_seam(root: Expr, seam: Seam) -> tuple[Expr, Seam]:
    """The grammar with the seam's space in front, and the seam that it has got."""
    if seam == "required":
        return seq(text(" "), root), seam
    # Where the reply itself may begin with a space, the model's space is a part of it.
    if seam == "optional" and len(list(follow(root, " "))) == 1:
        return seq(optional(text(" ")), root), seam
    return root, "none"


def take_detour(root: Expr, detour: Detour, is_json: bool) -> Expr:
    """What may follow `detour.written`: the loop up to its first way out, and then that way."""
    whole = detour.written + detour.repeated + detour.predicted
    positions = islice(follow(root, whole), len(detour.written), None)
    in_loop = list(islice(positions, len(detour.repeated)))
    if sum(1 for _ in positions) <= len(detour.predicted):
        raise GuideError("the guide itself ends this repetition in time")
    for index, next_chars in _list_json_exits(detour) if is_json else _list_exits(detour.repeated):
        position = in_loop[index]
        rest = alt(build_residual(position, next_chars), EMPTY if position.can_end else NOTHING)
        if rest is not NOTHING:
            return seq(text(detour.repeated[:index]), rest)
    raise GuideError("the guide has no way out of this repetition")


def _list_exits(repeated: str) -> Iterator[_Exit]:
    """A character that the loop lacks, best in place of a separator.

    One digit or letter for another would mostly begin a new loop, so other kinds are tried first.
    """
    used = set(repeated)
    alike = used.union(*(kind for kind in (digits, ascii_letters) if not used.isdisjoint(kind)))
    indices = sorted(range(len(repeated)), key=lambda index: repeated[index].isalnum())
    for banned in alike, used:
        others = complement((ord(char), ord(char)) for char in banned)
        yield from ((index, others) for index in indices)


def _list_json_exits(detour: Detour) -> Iterator[_Exit]:
    """Closing the string, array or object that holds the loop."""
    places = list(_read_nesting(detour.written + detour.repeated))[len(detour.written) :]
    outermost = min(depth for depth, _ in places)
    for index, (depth, closer) in enumerate(places):
        if depth == outermost and closer and closer != detour.repeated[index]:
            yield index, ((ord(closer), ord(closer)),)
    container = next(closer for depth, closer in reversed(places) if depth == outermost)
    is_deepening = min(depth for depth, _ in places[len(places) // 2 :]) > outermost
    if is_deepening or container in ('"', ""):
        # Nesting needs another kind of value, and a string may have a pattern to finish.
        yield from _list_exits(detour.repeated)
    elif container == "}":
        # A required key is missing, so the next key must be another.
        for index, place in enumerate(places[1:], 1):
            if place == (outermost + 1, '"') and detour.repeated.endswith(', "', 0, index):
                yield index, complement([(ord(detour.repeated[index]),) * 2])


def _read_nesting(json_text: str) -> Iterator[tuple[int, str]]:
    """Before each character: how many values are open, and what would close the innermost."""
    closers: list[str] = []
    is_escaped = False
    for char in json_text:
        closer = closers[-1] if closers and not is_escaped else ""
        yield len(closers), closer
        if is_escaped:
            is_escaped = False
        elif char == closer:
            closers.pop()
        elif closer == '"':
            is_escaped = char == "\\"
        elif char in _CLOSERS:
            closers.append(_CLOSERS[char])
