"""Strings that must be spans of a source text: `"format": "quote"`."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, zip_longest
from json.encoder import encode_basestring

import regex

from jackstay.guides.grammar.expr import (
    ANY_CHAR,
    NOTHING,
    Expr,
    Rule,
    alt,
    repeat,
    seq,
    substring,
    text,
)
from jackstay.guides.grammar.regex_reader import read_regex
from jackstay.guides.limits import tick
from jackstay.guides.schema.strings import QUOTATION_MARK, escape
from jackstay.guides.translation import GrammarEngine

_SPACES = " \t\n\v\f\r"
_LETTER = r"[\w--[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Yi}\p{Line_Break=SA}]]"
"""Of a script that has spaces between its words. Line_Break=SA is Thai, Lao, Khmer and Burmese."""
_PIECE = regex.compile(rf"(?V1){_LETTER}[{_LETTER}\p{{M}}]{{0,99}}|(?![{_SPACES}])\X")
"""A word, or any other character but a space. A run of over 100 letters is several words."""
_TRIMMED = read_regex(r"(?s)\S(.*\S)?").whole

_PIECES_PER_BLOCK = 50
_MAX_BLOCKS = 20
"""A retry quotes from this many blocks of a long source."""


class QuoteSource:
    """A quote is a run of whole pieces: words, and single characters of any other kind."""

    def __init__(self, source: str) -> None:
        self.text = source
        self._starts: list[int] = []
        self._ends: list[int] = []
        for piece in _PIECE.finditer(source):
            tick()
            self._starts.append(piece.start())
            self._ends.append(piece.end())
        self._end_set = frozenset(self._ends)

    @property
    def num_pieces(self) -> int:
        return len(self._starts)

    def fits(self, engine: GrammarEngine, has_default_limits: bool) -> bool:
        """Whether the engine can mask the whole source, within its limits and in seconds."""
        if self.num_pieces > (8_000 if engine == "xgrammar" else 150_000):
            return False
        counts = Counter(map(self._get_piece, range(self.num_pieces)))
        if engine == "xgrammar":
            # It compiles a mask for each character, and follows every place where a word stands.
            return len(self.text) <= 50_000 and max(counts.values(), default=0) <= 1_000
        # A quote's first mask takes fuel for each byte of each different word.
        num_bytes = sum(len(piece.encode()) for piece in counts)
        if has_default_limits:
            return self.num_pieces <= 15_000 and num_bytes <= 4_000
        return num_bytes <= 100_000

    def find(self, quote: str) -> int | None:
        """Where the quote first starts, in code points. None if it is no quote."""
        start = self.text.find(quote) if quote else -1
        while start >= 0 and (index := bisect_left(self._starts, start)) < self.num_pieces:
            tick()
            if self._starts[index] == start and start + len(quote) in self._end_set:
                return start
            start = self.text.find(quote, max(self._starts[index], start + 1))
        return None

    def has(self, quote: str) -> bool:
        return self.find(quote) is not None

    def choose_passages(self, near_misses: Iterable[str]) -> list[range]:
        """The runs of pieces that share the most rare words with each of these texts."""
        blocks_with: defaultdict[str, set[int]] = defaultdict(set)
        for index in range(self.num_pieces):
            tick()
            blocks_with[self._get_piece(index).casefold()].add(index // _PIECES_PER_BLOCK)
        num_blocks = math.ceil(self.num_pieces / _PIECES_PER_BLOCK)

        def rank_blocks(near_miss: str) -> list[int]:
            scores: defaultdict[int, float] = defaultdict(float)
            for piece in dict.fromkeys(_PIECE.findall(near_miss.casefold())):
                for block in blocks_with.get(piece, ()):
                    tick()
                    scores[block] += math.log1p(num_blocks / len(blocks_with[piece]))
            best = sorted(scores, key=lambda block: (-scores[block], block))[:_MAX_BLOCKS]
            # A quote may cross into the next block, or begin in the one before.
            return [b + step for b in best for step in (0, 1, -1) if 0 <= b + step < num_blocks]

        in_turns = chain.from_iterable(zip_longest(*map(rank_blocks, near_misses)))
        ranked = dict.fromkeys(b for b in chain(in_turns, range(num_blocks)) if b is not None)
        chosen = sorted(islice(ranked, _MAX_BLOCKS))
        runs = ([b for _, b in run] for _, run in groupby(enumerate(chosen), lambda e: e[1] - e[0]))
        pieces = range(self.num_pieces)
        return [
            pieces[run[0] * _PIECES_PER_BLOCK : (run[-1] + 1) * _PIECES_PER_BLOCK] for run in runs
        ]

    def spell(self, passage: range) -> Iterator[tuple[str, str]]:
        """The space before each piece and the piece, as JSON writes them."""
        for index in passage:
            tick()
            start = self._starts[index]
            space = self.text[self._ends[index - 1] if index else start : start]
            yield encode_basestring(space)[1:-1], encode_basestring(self._get_piece(index))[1:-1]

    def _get_piece(self, index: int) -> str:
        return self.text[self._starts[index] : self._ends[index]]


def build_lexeme(source: QuoteSource, passages: list[range], max_length: int | None) -> Expr:
    """A quote as one lexeme, for llguidance."""
    if max_length == 0:
        return NOTHING
    chunks = [tuple(filter(None, chain.from_iterable(source.spell(each)))) for each in passages]
    filters = [_TRIMMED, repeat(ANY_CHAR, 1, max_length)] if max_length else [_TRIMMED]
    return substring(chunks, map(escape, filters), QUOTATION_MARK)


def build_chain(source: QuoteSource, passages: list[range]) -> list[Rule]:
    """A quote as rules, the start first, for xgrammar. After each piece it ends or goes on."""
    rules, after = [], defaultdict(list)
    for passage in passages:
        rest = NOTHING
        for space, piece in reversed(list(source.spell(passage))):
            rules.append(rule := Rule(alt(QUOTATION_MARK, rest)))
            after[piece].append(rule)
            rest = seq(text(space + piece), rule)
    first = Rule(alt(*(seq(text(piece), alt(*places)) for piece, places in after.items())))
    return [Rule(seq(QUOTATION_MARK, first)), first, *rules]
