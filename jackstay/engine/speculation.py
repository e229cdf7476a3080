"""Speculative decoding without a draft model. A wrong draft costs time, and changes no reply.

A draft token comes from prompt lookup, which copies what followed the same tokens earlier in the
sequence, or from a table of n-grams of the model's earlier choices. Acceptance rates are counted as
the server runs, and a token is drafted only if it is expected to save more time than it costs.

Accepted drafts show in a reply's timing, so each owner has n-grams and counts of its own.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jackstay.core.runtime import CacheScope
from jackstay.engine.sampler import SamplePoint

MAX_LOOKUP_MATCH = 5
MAX_LOOKUP_PLACES = 32
MAX_NGRAM_CONTEXT = 3
MAX_FOLLOWERS = 8
MAX_NGRAMS_PER_OWNER = 30_000
MAX_NGRAMS = 60_000
MAX_OWNERS = 1024
SEQUENCE_COST_TOKENS = 1.5
SAMPLE_COST_TOKENS = 0.3
PRIOR_TRIES = 3
"""How many tries the prior chance of a proposal counts for, beside an owner's own."""

Evidence = tuple[int, ...]
"""What a proposal rests on, such as the length of a match. Acceptance is counted for each value."""


class Proposal(NamedTuple):
    token: int
    evidence: Evidence
    prior: float
    """Its chance for a new owner: a rough fit to SmolLM2 on extraction, tool calls and chat."""


class DraftToken(NamedTuple):
    token: int
    chance: float
    """That the model will accept it."""
    proposals: list[Proposal]


class PromptLookup:
    """Finds earlier places in a growing sequence that end in the same tokens as a sample point."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._places_after: defaultdict[int, list[int]] = defaultdict(list)
        self._num_indexed = 1

    def find(self, point: SamplePoint) -> Proposal | None:
        tokens, mask = self._tokens, point.mask
        for place in range(self._num_indexed, len(tokens)):
            self._places_after[tokens[place - 1]].append(place)
        self._num_indexed = len(tokens)
        places = self._places_after.get(point.tokens[point.position - 1], [])[-MAX_LOOKUP_PLACES:]
        matches = [
            (self._count_matching(point, place), place)
            for place in places
            if mask is None or mask[tokens[place]]
        ]
        if not matches:
            return None
        length, place = max(matches)
        is_contested = any(n == length and tokens[other] != tokens[place] for n, other in matches)
        prior = (0.15 + 0.1 * length) / (2 if is_contested else 1)
        return Proposal(tokens[place], (length, is_contested), prior)

    def _count_matching(self, point: SamplePoint, place: int) -> int:
        length, limit = 1, min(MAX_LOOKUP_MATCH, place)
        while (
            length < limit
            and self._tokens[place - 1 - length] == point.tokens[point.position - 1 - length]
        ):
            length += 1
        return length


class NgramTable:
    """What the model has chosen after each short run of tokens."""

    def __init__(self) -> None:
        self._followers: OrderedDict[tuple[int, ...], dict[int, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._followers)

    def find(self, point: SamplePoint) -> Proposal | None:
        mask = point.mask
        for context in _list_contexts(point):
            followers = self._followers.get(context, {})
            if allowed := [(n, t) for t, n in followers.items() if mask is None or mask[t]]:
                count, token = max(allowed)
                quarters = 4 * count // sum(n for n, _ in allowed)
                prior = 0.2 * len(context) * (quarters + 1) / 5
                return Proposal(token, (len(context), min(count.bit_length(), 3), quarters), prior)
        return None

    def add(self, point: SamplePoint, token: int) -> None:
        for context in _list_contexts(point):
            followers = self._followers.setdefault(context, {})
            self._followers.move_to_end(context)
            if token not in followers and len(followers) == MAX_FOLLOWERS:
                del followers[min(followers, key=followers.__getitem__)]
            followers[token] = followers.get(token, 0) + 1
        while len(self._followers) > MAX_NGRAMS_PER_OWNER:
            self._followers.popitem(last=False)


def _list_contexts(point: SamplePoint) -> Iterator[tuple[int, ...]]:
    """The longest first."""
    for length in range(min(MAX_NGRAM_CONTEXT, point.position), 0, -1):
        yield tuple(point.tokens[point.position - length : point.position])


@dataclass(slots=True)
class _History:
    """What has been learned from one owner's jobs."""

    ngrams: NgramTable = field(default_factory=NgramTable)
    hits: Counter[Evidence] = field(default_factory=Counter)
    tries: Counter[Evidence] = field(default_factory=Counter)

    def estimate(self, proposal: Proposal) -> float:
        hits = self.hits[proposal.evidence] + PRIOR_TRIES * proposal.prior
        return hits / (self.tries[proposal.evidence] + PRIOR_TRIES)


class Drafter:
    def __init__(self, step_overhead_tokens: float, learns_ngrams: bool) -> None:
        self._step_overhead_tokens = step_overhead_tokens
        self._learns_ngrams = learns_ngrams
        self._histories: OrderedDict[tuple[bytes, bytes], _History] = OrderedDict()
        self._num_ngrams = 0

    def propose(
        self, scope: CacheScope, lookup: PromptLookup, point: SamplePoint
    ) -> DraftToken | None:
        history = self._recall(scope)
        found = [each for each in (history.ngrams.find(point), lookup.find(point)) if each]
        if not found:
            return None
        # Where the two agree, n-gram counts predict acceptance better than a match's length.
        distinct = found[:1] if found[0].token == found[-1].token else found
        proposals = [
            Proposal(token, (len(found), len(distinct), *evidence), prior)
            for token, evidence, prior in distinct
        ]
        chance, token = max((history.estimate(each), each.token) for each in proposals)
        return DraftToken(token, chance, proposals)

    def is_worth_feeding(self, chance: float, num_rows: int, num_sequences: int) -> bool:
        """Whether the step that acceptance saves outweighs the rows that rejection wastes."""
        saved = self._step_overhead_tokens / num_sequences + SEQUENCE_COST_TOKENS
        return chance * saved > (1 - chance) * (num_rows + SAMPLE_COST_TOKENS)

    def learn(
        self, scope: CacheScope, point: SamplePoint, draft: DraftToken | None, chosen: int
    ) -> None:
        history = self._recall(scope)
        for proposal in draft.proposals if draft else ():
            history.hits[proposal.evidence] += proposal.token == chosen
            history.tries[proposal.evidence] += 1
        if self._learns_ngrams:
            self._num_ngrams -= len(history.ngrams)
            history.ngrams.add(point, chosen)
            self._num_ngrams += len(history.ngrams)

    def _recall(self, scope: CacheScope) -> _History:
        """Past the limits, the owner that has been quiet longest is forgotten."""
        key = scope.partition, scope.owner
        history = self._histories[key] = self._histories.get(key) or _History()
        self._histories.move_to_end(key)
        while len(self._histories) > MAX_OWNERS or self._num_ngrams > MAX_NGRAMS:
            self._num_ngrams -= len(self._histories.popitem(last=False)[1].ngrams)
        return history
