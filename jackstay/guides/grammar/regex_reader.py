"""Reads the regex syntax that Python and JavaScript share, and most of what only one has."""

import re
from dataclasses import dataclass
from functools import reduce

from jackstay.guides.grammar.anchors import FREE, Ways, join, pad, repeat_ways, unite
from jackstay.guides.grammar.charsets import SHORTHANDS, add_other_cases, find_property
from jackstay.guides.grammar.expr import (
    ANY_CHAR,
    EMPTY,
    Chars,
    Expr,
    Ranges,
    alt,
    chars,
    complement,
    seq,
    text,
)
from jackstay.guides.grammar.scanner import CONTROL_ESCAPES, Scanner
from jackstay.guides.lazy import lazy

_QUANTIFIER = re.compile(r"[*+?]|\{(?=,?\d)(?P<low>\d*)(?P<comma>,?)(?P<high>\d*)\}", re.A)
_LITERALS = re.compile(r"[^\\^$.|?*+()\[{]+(?![?*+{])")
_ANCHOR = re.compile(r"(\^|\\A)|\$|\\[Zz]")
_BOUNDARY = re.compile(r"\\[bB]")
_BACKREFERENCE = re.compile(r"\\([1-9]\d?)|\\k<(\w+)>|\(\?P=(\w+)\)", re.A)
_FLAGS = re.compile(r"\(\?([a-zA-Z]*)(?:-([a-zA-Z]+))?([:)])")
_OPENING = re.compile(r"\((?:\?(?P<assertion><?[=!]|>)|\?P?<(?P<name>\w+)>|(?!\?))")
_PROPERTY = re.compile(r"[pP](?:\{([\w =.&-]{1,60})\}|([A-Z]))", re.A)
_POSIX_CLASS = re.compile(r"\[:([a-z]{1,8}):\]")
_OCTAL = re.compile(r"0[0-7]{0,2}")
_CONTROL_LETTER = re.compile(r"c([a-zA-Z])")
_RANGE_DASH = re.compile(r"-(?=[^\]])")


@dataclass(frozen=True, eq=False)
class Regex:
    ways: Ways
    plain: str
    """The regex with every set spelt out, so that it means the same to RE2 and to `regex`."""
    unmasked: tuple[str, ...]
    """The features that the expressions leave out, which makes them looser."""
    num_unrolled_atoms: int
    """Its size with every part written as often as it must come."""
    lookaheads: tuple[tuple[Expr, bool], ...]
    """Of those, the lookaheads that open the regex: the texts of each, and if they must match."""

    @property
    def whole(self) -> Expr:
        """The texts that match from end to end."""
        return alt(*self.ways.values())

    @lazy
    def anywhere(self) -> Expr:
        """The texts that hold a match."""
        return pad(self.ways)


def read_regex(source: str) -> Regex:
    reader = _Reader(source)
    ways = reader.read_options()
    if reader.peek():
        raise reader.fail("this ) closes nothing")
    return Regex(
        ways,
        "".join(reader.plain),
        tuple(reader.unmasked),
        reader.num_atoms,
        tuple(reader.lookaheads),
    )


class _Reader(Scanner):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.plain: list[str] = []
        self.unmasked: list[str] = []
        self.lookaheads: list[tuple[Expr, bool]] = []
        self.num_atoms = 0
        self._opening_ends = int(source.startswith("^"))
        self._flags: frozenset[str] = frozenset()
        self._num_groups = 0
        self._groups: dict[str, tuple[int, Expr]] = {}

    def describe(self, position: int) -> str:
        return f"bad regex at position {position}"

    def read_options(self) -> Ways:
        options = [self._read_sequence()]
        while self.skip("|"):
            self.plain.append("|")
            if not self.depth:
                self.lookaheads.clear()
            options.append(self._read_sequence())
        return unite(way for option in options for way in option.items())

    def _read_sequence(self) -> Ways:
        parts: list[Ways] = []
        unanchored: list[Expr] = []
        while self.peek() not in ("", "|", ")"):
            ways = self._read_repeated_atom()
            if ways.keys() == {FREE}:
                unanchored.append(ways[FREE])
            else:
                parts += [{FREE: seq(*unanchored)}, ways]
                unanchored = []
        return reduce(join, [*parts, {FREE: seq(*unanchored)}])

    def _read_repeated_atom(self) -> Ways:
        num_before = self.num_atoms
        ways = self._read_atom()
        self.num_atoms += 1
        if not (quantifier := self.scan(_QUANTIFIER)):
            return ways
        low, high = self.to_counts(quantifier)
        self.num_atoms += (self.num_atoms - num_before) * max(low - 1, 0)
        self.plain.append(f"{{{low},{'' if high is None else high}}}")
        if self.skip("?"):
            self.plain.append("?")
        elif self.skip("+"):
            self.plain.append("+")
            self.unmasked.append("possessive quantifier")
        return repeat_ways(ways, low, high)

    def _read_atom(self) -> Ways:
        start = self.position
        if "i" not in self._flags and (literals := self.scan(_LITERALS)):
            self.plain += map(_spell, map(ord, literals[0]))
            return {FREE: text(literals[0])}
        if anchor := self.scan(_ANCHOR):
            self.plain.append(r"(?:\A)" if anchor[1] else r"(?:\z)")
            return {(bool(anchor[1]), not anchor[1]): EMPTY}
        if boundary := self.scan(_BOUNDARY):
            self.plain.append(f"(?:{boundary[0]})")
            self.unmasked.append("word boundary")
            return {FREE: EMPTY}
        if reference := self.scan(_BACKREFERENCE):
            if (name := next(filter(None, reference.groups()))) not in self._groups:
                raise self.fail(f"{reference[0]} refers to no earlier group", start)
            number, expr = self._groups[name]
            self.plain.append(rf"(?{'i' * ('i' in self._flags)}:\g<{number}>)")
            self.unmasked.append("backreference")
            return {FREE: expr}
        if self.peek() == "(":
            return self._read_group()
        if self.scan(_QUANTIFIER):
            raise self.fail("there is nothing to repeat", start)
        if self.skip("."):
            expr = ANY_CHAR if "s" in self._flags else chars(complement([(10, 10)]))
        elif self.skip("["):
            expr = self._read_class(start)
        else:
            expr = chars(self._fold_case(self._read_char()))
        ranges = expr.ranges if isinstance(expr, Chars) else ()
        spelt = "".join(f"{_spell(low)}-{_spell(high)}" for low, high in ranges)
        self.plain.append(f"[{spelt}]" if ranges else r"(?:\b\B)")
        return {FREE: expr}

    def _read_group(self) -> Ways:
        start, outer_flags = self.position, self._flags
        assertion, names = None, []
        if flags := self.scan(_FLAGS):
            if unknown := set(flags[1] + (flags[2] or "")) - set("aisu"):
                raise self.fail(f"the flag {min(unknown)} is not supported", start)
            self._flags = self._flags.union(flags[1]).difference(flags[2] or "")
            if flags[3] == ")":
                self.plain.append("(?:)")
                return {FREE: EMPTY}
            self.plain.append("(?:")
        elif not (opening := self.scan(_OPENING)):
            raise self.fail("this kind of group is not supported", start)
        elif assertion := opening["assertion"]:
            self.plain.append(opening[0])
            self.unmasked.append("atomic group" if assertion == ">" else "lookaround")
        else:
            self._num_groups += 1
            names = [str(self._num_groups), opening["name"]]
            self.plain.append("(")
        num_unmasked = len(self.unmasked)
        with self.group(start):
            ways = self.read_options()
        opens = start == self._opening_ends and not _QUANTIFIER.match(self.source, self.position)
        if opens and assertion in ("=", "!") and len(self.unmasked) == num_unmasked:
            self._opening_ends = self.position
            from_start = unite(((True, at_end), expr) for (_, at_end), expr in ways.items())
            self.lookaheads.append((pad(from_start), assertion == "="))
        self.plain.append(")")
        self._flags = outer_flags
        for name in names:
            self._groups[name] = (int(names[0]), alt(*ways.values()))
        return ways if assertion in (None, ">") else {FREE: EMPTY}

    def _read_class(self, start: int) -> Expr:
        is_negated = self.skip("^")
        ranges: list[tuple[int, int]] = []
        # A ] that comes first is a member, as in Python, unless nothing else could close the
        # class: then this is JavaScript's [] or [^].
        if self.peek() == "]" and self.source.find("]", self.position + 1) > 0:
            ranges += self._read_char()
        while not self.skip("]"):
            if not self.peek():
                raise self.fail("this [ is never closed", start)
            posix = self.scan(_POSIX_CLASS)
            first = self._look_up(posix[1], ascii_only=True) if posix else self._read_char()
            if not _is_single(first) or not self.scan(_RANGE_DASH):
                ranges += first
            elif not _is_single(last := self._read_char()):
                ranges += [*first, (ord("-"), ord("-")), *last]
            elif last < first:
                raise self.fail("the ends of this range are out of order", self.position - 1)
            else:
                ranges.append((first[0][0], last[0][0]))
        members = self._fold_case(tuple(ranges))
        return chars(complement(members) if is_negated else members)

    def _read_char(self) -> Ranges:
        """One character, or an escape that stands for several."""
        if (char := self.take()) != "\\":
            return ((ord(char), ord(char)),)
        if (letter := self.peek()).lower() in SHORTHANDS:
            ranges = SHORTHANDS[self.take().lower()]
            return complement(ranges) if letter.isupper() else ranges
        if name := self.scan(_PROPERTY):
            ranges = self._look_up(name[1] or name[2])
            return complement(ranges) if letter == "P" else ranges
        code_point = self._read_escape()
        return ((code_point, code_point),)

    def _read_escape(self) -> int:
        if (code_point := self.scan_hex_escape()) is not None:
            return code_point
        if octal := self.scan(_OCTAL):
            return int(octal[0], 8)
        if control := self.scan(_CONTROL_LETTER):
            return ord(control[1]) % 32
        if (char := self.take()) in CONTROL_ESCAPES:
            return CONTROL_ESCAPES[char]
        if not char or (char.isascii() and char.isalnum()):
            raise self.fail(f"\\{char} is no escape", self.position - len(char) - 1)
        return ord(char)

    def _look_up(self, name: str, ascii_only: bool = False) -> Ranges:
        if (
            ranges := find_property(f"posix_{name}" if name == "punct" else name, ascii_only)
        ) is None:
            raise self.fail(f"{name} is no class of characters")
        return ranges

    def _fold_case(self, ranges: Ranges) -> Ranges:
        return add_other_cases(ranges) if "i" in self._flags else ranges


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _spell(code_point: int) -> str:
    char = chr(code_point)
    return char if char.isalnum() or code_point > 127 else rf"\x{code_point:02x}"
