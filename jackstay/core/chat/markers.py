"""Special tokens as characters, so that a call's markers can be searched for like any text."""

from functools import cached_property

from jackstay.models.tokenizer import Tokenizer

# The last plane of Unicode, which is for private use.
_FIRST_CHARACTER = 0x100000


class Markers:
    """One character for each special token that `sample` holds.

    A reply's text normally leaves special tokens out. With these characters it shows them, and a
    token stays distinct from text that spells its name.
    """

    def __init__(self, tokenizer: Tokenizer, sample: str = "") -> None:
        self._tokenizer = tokenizer
        names = dict.fromkeys(tokenizer.special_token_pattern.findall(sample))
        self._names = {_FIRST_CHARACTER + index: name for index, name in enumerate(names)}
        self._characters = {name: chr(code) for code, name in self._names.items()}
        self._deletions = dict.fromkeys(self._names)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The tokenizer's table, in which the markers spell their characters."""
        table = list(self._tokenizer.token_bytes)
        for name, character in self._characters.items():
            table[self._tokenizer.special_token_ids[name]] = character.encode()
        return table

    def mark(self, rendered: str) -> str:
        """Replace the markers' names, in a text that the template wrote."""
        pattern = self._tokenizer.special_token_pattern
        return pattern.sub(lambda name: self._characters.get(name[0], name[0]), rendered)

    def unmark(self, text: str) -> str:
        """The text as the template would write it, for `Tokenizer.encode_escaped`."""
        return self.spell(self._tokenizer.escape(text))

    def spell(self, text: str) -> str:
        return text.translate(self._names)

    def remove(self, text: str) -> str:
        return text.translate(self._deletions)
