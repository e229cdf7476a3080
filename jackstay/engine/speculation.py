"""Speculative decoding without a draft model. A wrong draft costs time, and changes no reply.

A draft token comes from prompt lookup, which copies what followed the same tokens earlier in the
sequence, or from a table of n-grams of the model's earlier choices. Acceptance rates are counted as
the server runs, and a token is drafted only if it is expected to save more time than it costs.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jackstay.engine.sampler import Mask

MAX_LOOKUP_MATCH = 5
MAX_PLACES = 32
MAX_NGRAM_CONTEXT = 3
MAX_NGRAMS = 30_000
MAX_FOLLOWERS = 8
SEQUENCE_COST_TOKENS = 1.5
SAMPLE_COST_TOKENS = 0.3

Evidence = tuple[int, ...]
"""What a proposal rests on, such as the length of a match. Acceptance is counted for each value."""


class Proposal(NamedTuple):
    token: int
    evidence: Evidence


class DraftToken(NamedTuple):
    token: int
    chance: float
    """That the model will accept it."""
    proposals: list[Proposal]


class PromptLookup:
    """Finds earlier places in a growing sequence that end in the same tokens as `context`."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._places_after: defaultdict[int, list[int]] = defaultdict(list)
        self._num_indexed = 1

    def find(self, context: list[int], mask: Mask | None) -> Proposal | None:
        tokens = self._tokens
        for place in range(self._num_indexed, len(tokens)):
            self._places_after[tokens[place - 1]].append(place)
        self._num_indexed = len(tokens)
        matches = [
            (self._count_matching(context, place), place)
            for place in self._places_after.get(context[-1], [])[-MAX_PLACES:]
            if mask is None or mask[tokens[place]]
        ]
        if not matches:
            return None
        length, place = max(matches)
        is_contested = any(n == length and tokens[other] != tokens[place] for n, other in matches)
        return Proposal(tokens[place], (length, is_contested))

    def _count_matching(self, context: list[int], place: int) -> int:
        length, limit = 1, min(MAX_LOOKUP_MATCH, place)
        while length < limit and self._tokens[place - 1 - length] == context[-1 - length]:
            length += 1
        return length


class NgramTable:
    """What the model has chosen after each short run of tokens, in any request."""

    def __init__(self) -> None:
        self._followers: OrderedDict[tuple[int, ...], dict[int, int]] = OrderedDict()

    def find(self, context: list[int], mask: Mask | None) -> Proposal | None:
        for ngram in _ngrams_before(context, len(context)):
            followers = self._followers.get(ngram, {})
            if allowed := [(n, t) for t, n in followers.items() if mask is None or mask[t]]:
                count, token = max(allowed)
                share = 4 * count // sum(n for n, _ in allowed)
                return Proposal(token, (len(ngram), min(count.bit_length(), 3), share))
        return None

    def add(self, tokens: list[int], position: int, token: int) -> None:
        for ngram in _ngrams_before(tokens, position):
            followers = self._followers.setdefault(ngram, {})
            self._followers.move_to_end(ngram)
            if token not in followers and len(followers) == MAX_FOLLOWERS:
                del followers[min(followers, key=followers.__getitem__)]
            followers[token] = followers.get(token, 0) + 1
        while len(self._followers) > MAX_NGRAMS:
            self._followers.popitem(last=False)


def _ngrams_before(tokens: list[int], position: int) -> Iterator[tuple[int, ...]]:
    for length in range(min(MAX_NGRAM_CONTEXT, position), 0, -1):
        yield tuple(tokens[position - length : position])


class Drafter:
    def __init__(self, step_overhead_tokens: float, learns: bool) -> None:
        self._step_overhead_tokens = step_overhead_tokens
        self._learns = learns
        self._ngrams = NgramTable()
        self._hits: Counter[Evidence] = Counter()
        self._tries: Counter[Evidence] = Counter()

    def propose(
        self, lookup: PromptLookup, context: list[int], mask: Mask | None
    ) -> DraftToken | None:
        copied, counted = lookup.find(context, mask), self._ngrams.find(context, mask)
        found = [proposal for proposal in (counted, copied) if proposal]
        if not found:
            return None
        # Where the two agree, n-gram counts predict acceptance better than a match's length.
        distinct = found[:1] if found[0].token == found[-1].token else found
        proposals = [Proposal(c.token, (len(found), len(distinct), *c.evidence)) for c in distinct]
        chance, token = max((self._estimate(evidence), token) for token, evidence in proposals)
        return DraftToken(token, chance, proposals)

    def is_worth_feeding(self, chance: float, num_rows: int, num_sequences: int) -> bool:
        """Whether the step that acceptance saves outweighs the rows that rejection wastes."""
        saved = self._step_overhead_tokens / num_sequences + SEQUENCE_COST_TOKENS
        return chance * saved > (1 - chance) * (num_rows + SAMPLE_COST_TOKENS)

    def learn(self, tokens: list[int], position: int, draft: DraftToken | None, token: int) -> None:
        for proposal, evidence in draft.proposals if draft else ():
            self._hits[evidence] += proposal == token
            self._tries[evidence] += 1
        if self._learns:
            self._ngrams.add(tokens, position, token)

    def _estimate(self, evidence: Evidence) -> float:
        return (self._hits[evidence] + 1) / (self._tries[evidence] + 3)
