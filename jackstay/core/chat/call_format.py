"""How a model writes a call: the fixed texts around its name and its arguments.

In these texts each special token is one character (see `Markers`).
"""

import ast
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import regex

from jackstay.core.chat.markers import Markers
from jackstay.models.tokenizer import Tokenizer

# Every repeat is bounded, so that a stream holds little text back.
GAP = r"\s{0,16}"
_KEY = r"(?<key>[\w$@.-][\w$@.\[\] -]{0,127}?)"
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
_QUOTED = r"""(?P<quote>"{3}|'{3}|"|')(?:\\.?+|[^\\])*?(?:(?P=quote)|\Z)"""
_DEPTH_CHANGES = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


def loosely(text: str) -> str:
    """A pattern for `text` with any spacing, and with any call id or number in place of its own."""
    pieces = re.findall(r"call\d{5}|\w+|\S", text)
    return GAP.join(
        r"[\w-]{1,64}" if re.fullmatch(r"call\d{5}|\d+", piece) else regex.escape(piece)
        for piece in pieces
    )


class ValueSyntax(NamedTuple):
    """What surrounds one kind of value, in a format that writes each argument on its own."""

    opening: str
    """Between the key and the value."""
    before_next_key: str
    closing: str
    """After the last value, up to the end of the call."""


class Argument(NamedTuple):
    text: str | None
    """The value as a string, if it may be one."""
    literals: tuple[Any, ...]
    """The value as a number, list or the like: one if it may be that, else none."""


@dataclass(frozen=True)
class ArgumentSyntax:
    """Arguments that are no JSON object, such as `<parameter=city>Oslo</parameter>`."""

    before_first_key: str
    no_arguments: str
    """What follows the name in a call without arguments."""
    string: ValueSyntax
    literal: ValueSyntax
    """For all other values. Where it is the same as `string`, only the schema tells them apart."""
    strings_are_bare: bool
    """False where a string is a literal too, with quotes and escapes, as in Python."""

    def may_begin(self, text: str) -> bool:
        """Whether `text`, which follows a function's name, begins in this syntax."""
        return self._start.match(text, partial=True) is not None

    def may_end_in(self, text: str) -> bool:
        """Whether `text` holds the last character of a call, so that `read` is worth a try."""
        endings = (self.no_arguments, self.string.closing, self.literal.closing)
        return any(ending[-1:] in text for ending in endings)

    def read(self, text: str) -> tuple[dict[str, Argument], int] | None:
        """The arguments that `text` begins with and where the call ends, or None if it has not."""
        arguments = {}
        match = self._start.match(text)
        while match and (key := match["key"]):
            start, is_string = match.end(), match["string"] is not None
            is_bare = self.strings_are_bare and (is_string or self.string == self.literal)
            ends = self._value_ends[is_string]
            match = ends.search(text, start) if is_bare else self._skip_literal(text, start, ends)
            if not match:
                return None
            argument = self._read_value(text[start : match.start()], is_bare)
            if argument.text is None and not argument.literals:
                return None
            arguments[key] = argument
        return (arguments, match.end()) if match else None

    def _skip_literal(
        self, text: str, start: int, ends: regex.Pattern[str]
    ) -> regex.Match[str] | None:
        """The first of `ends` outside strings and brackets. Trying to parse the value at each one
        would take time that grows with the square of its length.
        """
        depth = 0
        for piece in self._literal_pieces.finditer(text, start):
            if not depth and (end := ends.match(text, piece.start())):
                return end
            depth += _DEPTH_CHANGES.get(piece[0], 0)
        return None

    def _read_value(self, text: str, is_bare: bool) -> Argument:
        if is_bare:
            return Argument(text, _read_literal(text) if self.string == self.literal else ())
        return Argument(None, _read_literal(text) or _read_bare_keys(text, self._quote))

    @property
    def _quote(self) -> str:
        """What sets a string apart from other values, if anything does."""
        return self.string.opening.removeprefix(self.literal.opening)

    @cached_property
    def _literal_pieces(self) -> re.Pattern[str]:
        """A string, which may be unfinished, or else one character."""
        strings = [_QUOTED]
        if quote := re.escape(self._quote):
            strings.append(rf"{quote}.*?(?:{quote}|\Z)")
        return re.compile("|".join([*strings, "."]), re.DOTALL)

    @cached_property
    def _key_and_opening(self) -> str:
        string, literal = (_opening_pattern(kind.opening) for kind in (self.string, self.literal))
        return rf"{GAP}{_KEY}{GAP}(?:(?<string>{string})|{literal})"

    @cached_property
    def _start(self) -> regex.Pattern[str]:
        """The first argument up to its value, or the end of a call that has none."""
        first = loosely(self.before_first_key) + self._key_and_opening
        return regex.compile(rf"{GAP}(?:{first}|{loosely(self.no_arguments)})")

    @cached_property
    def _value_ends(self) -> dict[bool, regex.Pattern[str]]:
        def compile_ends(kind: ValueSyntax) -> regex.Pattern[str]:
            more = _closing_pattern(kind.before_next_key) + self._key_and_opening
            return regex.compile(f"{more}|{_closing_pattern(kind.closing)}")

        return {True: compile_ends(self.string), False: compile_ends(self.literal)}


@dataclass(frozen=True)
class CallFormat:
    markers: Markers
    before_name: str
    after_name: str
    """Up to the arguments' JSON. Empty where there is a `syntax`."""
    between_calls: str | None
    """From the end of one call's arguments to the next one's name. None if a turn has one call."""
    example: str
    """A whole call with placeholders, to teach the format."""
    follows_words_directly: bool = False
    """Whether a call stands on the same line as the words before it."""
    syntax: ArgumentSyntax | None = None
    """None where the arguments are a JSON object."""


def make_own_format(tokenizer: Tokenizer) -> CallFormat:
    """What our prompt teaches to a model whose template has no format that can be learned."""
    # Not the usual "name": a small model confuses that key with a parameter of the same name.
    return CallFormat(
        Markers(tokenizer),
        before_name='{"function": "',
        after_name='", "arguments": ',
        between_calls='}\n{"function": "',
        example='{"function": <function name>, "arguments": <JSON object>}',
    )


def any_of(texts: Iterable[str]) -> str:
    return "|".join(map(regex.escape, sorted(texts, key=len, reverse=True)))


def _opening_pattern(text: str) -> str:
    """Of the spacing before a value, only the format's own is no part of the value."""
    return f"{loosely(text)}(?:{regex.escape(text[len(text.rstrip()) :])})?"


def _closing_pattern(text: str) -> str:
    spacing = text[: len(text) - len(text.lstrip())]
    return f"(?:{regex.escape(spacing)})?{loosely(text)}"


def _read_literal(text: str) -> tuple[Any, ...]:
    """Templates write a value as JSON or as Python does."""
    for read in (json.loads, ast.literal_eval):
        try:
            return (json.loads(json.dumps(read(text.strip()), allow_nan=False)),)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return ()


def _read_bare_keys(text: str, quote: str) -> tuple[Any, ...]:
    """Read JSON whose keys have no quotes and whose strings stand between two of `quote`."""
    if not quote:
        return ()
    pieces = text.split(quote)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (re.sub(r"([^\s{}\[\],:]+)(\s*:)?", _as_json_word, p) for p in pieces[::2])
    return _read_literal("".join(pieces)) if len(pieces) % 2 else ()


def _as_json_word(word: re.Match[str]) -> str:
    return f"{json.dumps(word[1])}:" if word[2] else _JSON_WORDS.get(word[1], word[1])
