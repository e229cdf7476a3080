"""A guide written out in the grammar syntax of llguidance or xgrammar."""

from typing import Literal, NamedTuple

GrammarEngine = Literal["llguidance", "xgrammar"]


class Keyword(NamedTuple):
    """A keyword of a schema or a feature of a regex, and where it stands."""

    keyword: str
    place: str


class Translation(NamedTuple):
    grammar: str
    unmasked: tuple[Keyword, ...] = ()
    """What the grammar leaves to the final check."""
    is_split: bool = False
    """Whether each character is a lexeme, which gives llguidance's parser far more to do."""
