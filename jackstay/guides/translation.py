"""A guide written out in the grammar syntax of llguidance or xgrammar."""

from typing import Literal, NamedTuple

GrammarEngine = Literal["llguidance", "xgrammar"]

REPEATED_KEYS = "repeated keys"
"""Stands for a keyword where the masks let a listed key come twice."""
QUOTE = "quote"
"""The format of a span of the source text. It also stands for a keyword where masks lack it."""


class Keyword(NamedTuple):
    """A keyword of a schema or a feature of a regex, and where it stands."""

    keyword: str
    place: str


Seam = Literal["none", "optional", "required"]
"""Whether the masks take a space in front of the reply, which is no part of it."""


class Detour(NamedTuple):
    """Asks for masks that take up a reply after `written`, and leave the loop that followed."""

    written: str
    repeated: str
    """What the model wrote next, as it looped."""
    predicted: str
    """How the loop would go on, as far as `max_tokens` lets it."""


Opening = Seam | Detour


class Translation(NamedTuple):
    grammar: str
    unmasked: tuple[Keyword, ...] = ()
    """What the grammar leaves to the final check."""
    is_split: bool = False
    """Whether each character is a lexeme, which gives llguidance's parser far more to do."""
    has_quotes: bool = False
    seam: Seam = "none"
    """The one that the grammar has got, which may be none although one was asked for."""
