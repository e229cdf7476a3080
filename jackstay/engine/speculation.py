"""Guesses at the next token. The model checks each one, so a wrong guess only costs time.

Two things are tried: to copy what followed the same tokens earlier in the sequence, and to repeat
what the model usually chooses after the last few tokens. How often each kind of evidence has been
right is counted as the server runs, and decides which guesses are worth feeding.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jackstay.engine.sampler import Mask

MAX_COPY_MATCH = 5
MAX_PLACES = 32
MAX_HABIT_CONTEXT = 3
MAX_HABITS = 30_000
MAX_FOLLOWERS = 8
SEQUENCE_COST_TOKENS = 1.5
DECISION_COST_TOKENS = 0.3

Evidence = tuple[int, ...]


class Candidate(NamedTuple):
    token: int
    evidence: Evidence


class Guess(NamedTuple):
    token: int
    chance: float
    candidates: list[Candidate]


class CopySource:
    """Finds earlier places in a growing sequence that end like the present."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._places_after: defaultdict[int, list[int]] = defaultdict(list)
        self._num_indexed = 1

    def find(self, present: list[int], mask: Mask | None) -> Candidate | None:
        tokens = self._tokens
        for place in range(self._num_indexed, len(tokens)):
            self._places_after[tokens[place - 1]].append(place)
        self._num_indexed = len(tokens)
        matches = [
            (self._count_matching(present, place), place)
            for place in self._places_after.get(present[-1], [])[-MAX_PLACES:]
            if mask is None or mask[tokens[place]]
        ]
        if not matches:
            return None
        length, place = max(matches)
        is_contested = any(n == length and tokens[other] != tokens[place] for n, other in matches)
        return Candidate(tokens[place], (length, is_contested))

    def _count_matching(self, present: list[int], place: int) -> int:
        length, limit = 1, min(MAX_COPY_MATCH, place)
        while length < limit and self._tokens[place - 1 - length] == present[-1 - length]:
            length += 1
        return length


class Habits:
    """What the model has chosen after each short run of tokens, in any request."""

    def __init__(self) -> None:
        self._followers: OrderedDict[tuple[int, ...], dict[int, int]] = OrderedDict()

    def find(self, present: list[int], mask: Mask | None) -> Candidate | None:
        for context in _contexts(present, len(present)):
            followers = self._followers.get(context, {})
            if allowed := [(n, t) for t, n in followers.items() if mask is None or mask[t]]:
                count, token = max(allowed)
                share = 4 * count // sum(n for n, _ in allowed)
                return Candidate(token, (len(context), min(count.bit_length(), 3), share))
        return None

    def add(self, tokens: list[int], position: int, token: int) -> None:
        for context in _contexts(tokens, position):
            followers = self._followers.setdefault(context, {})
            self._followers.move_to_end(context)
            if token not in followers and len(followers) == MAX_FOLLOWERS:
                del followers[min(followers, key=followers.__getitem__)]
            followers[token] = followers.get(token, 0) + 1
        while len(self._followers) > MAX_HABITS:
            self._followers.popitem(last=False)


def _contexts(tokens: list[int], position: int) -> Iterator[tuple[int, ...]]:
    for length in range(min(MAX_HABIT_CONTEXT, position), 0, -1):
        yield tuple(tokens[position - length : position])


class Drafter:
    def __init__(self, step_overhead_tokens: float, remembers: bool) -> None:
        self._step_overhead_tokens = step_overhead_tokens
        self._remembers = remembers
        self._habits = Habits()
        self._hits: Counter[Evidence] = Counter()
        self._tries: Counter[Evidence] = Counter()

    def guess(self, source: CopySource, present: list[int], mask: Mask | None) -> Guess | None:
        copy, habit = source.find(present, mask), self._habits.find(present, mask)
        found = [candidate for candidate in (habit, copy) if candidate]
        if not found:
            return None
        # Where the two agree, the habit's counts say more about the chance than the copy's length.
        distinct = found[:1] if found[0].token == found[-1].token else found
        candidates = [
            Candidate(c.token, (len(found), len(distinct), *c.evidence)) for c in distinct
        ]
        chance, token = max((self._estimate(evidence), token) for token, evidence in candidates)
        return Guess(token, chance, candidates)

    def pays(self, chance: float, num_rows: int, num_sequences: int) -> bool:
        """Whether the step that a right guess saves outweighs the rows that a wrong one wastes."""
        saved = self._step_overhead_tokens / num_sequences + SEQUENCE_COST_TOKENS
        return chance * saved > (1 - chance) * (num_rows + DECISION_COST_TOKENS)

    def learn(self, tokens: list[int], position: int, guess: Guess | None, token: int) -> None:
        for candidate, evidence in guess.candidates if guess else ():
            self._hits[evidence] += candidate == token
            self._tries[evidence] += 1
        if self._remembers:
            self._habits.add(tokens, position, token)

    def _estimate(self, evidence: Evidence) -> float:
        return (self._hits[evidence] + 1) / (self._tries[evidence] + 3)
