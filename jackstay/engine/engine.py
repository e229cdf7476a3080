"""One step of the decode loop: schedule, draft, run the model, sample."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from jackstay.backends.openvino.runner import Runner
from jackstay.backends.openvino.weights import Floats
from jackstay.core.runtime import Update
from jackstay.engine.blocks import BlockPool
from jackstay.engine.decoding import Decoding
from jackstay.engine.fairness import Fairness
from jackstay.engine.sampler import Mask
from jackstay.engine.scheduler import Chunk, Scheduler, Sequence, StepLimits
from jackstay.engine.speculation import Drafter, Guess
from jackstay.errors import JackstayError, ServerError

Event = tuple[Decoding, Update | JackstayError]
MAX_DRAFT_TOKENS = 96
MAX_DRAFT_S = 0.005
MAX_START_S = 0.02


@dataclass(slots=True)
class _Decision:
    """A place where the model chooses. Each but a step's last has a draft that follows it."""

    position: int
    mask: Mask | None
    guess: Guess | None = None


class _Turn(NamedTuple):
    """One job's part in a step."""

    decoding: Decoding
    chunk: Chunk
    decisions: list[_Decision]


class Engine:
    """Not thread-safe: one thread adds, removes and steps."""

    def __init__(
        self, runner: Runner, limits: StepLimits, prefix_cache: bool, drafter: Drafter | None
    ) -> None:
        pool = BlockPool(runner.num_blocks, runner.block_size, prefix_cache)
        self.scheduler = Scheduler(pool, limits, runner.copy_block)
        self._runner = runner
        self._drafter = drafter
        self._fairness = Fairness()
        self._decodings: dict[Sequence, Decoding] = {}
        self._newcomers: deque[Decoding] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._decodings

    def add(self, decoding: Decoding) -> None:
        self._decodings[decoding.sequence] = decoding
        self._newcomers.append(decoding)

    def remove(self, decoding: Decoding) -> None:
        if self._decodings.pop(decoding.sequence, None):
            self.scheduler.remove(decoding.sequence)
            self._fairness.forget(decoding.sequence)

    def step(self) -> list[Event]:
        events: list[Event] = []
        self._start_newcomers(events)
        turns = []
        for chunk in self.scheduler.schedule(self._fairness.choose_resting(self.scheduler.running)):
            decoding = self._decodings[chunk.sequence]
            with self._working_for(decoding, events):
                turns.append(_Turn(decoding, chunk, self._plan(decoding, chunk)))
        for turn, logits in zip(turns, self._run(turns), strict=True):
            with self._working_for(turn.decoding, events):
                if update := self._settle(turn, logits):
                    events.append((turn.decoding, update))
        for decoding, event in events:
            if isinstance(event, JackstayError) or event.finish_reason:
                self.remove(decoding)
        return events

    @contextmanager
    def _working_for(self, decoding: Decoding, events: list[Event]) -> Iterator[None]:
        """A job pays for its own time, and fails alone, say at a dead end of its grammar."""
        try:
            with self._fairness.charge(decoding.sequence):
                yield
        except JackstayError as error:
            events.append((decoding, error))
        except BaseException as error:  # A panic in llguidance is no Exception.
            events.append((decoding, ServerError(f"Decoding failed: {type(error).__name__}")))

    def _start_newcomers(self, events: list[Event]) -> None:
        deadline = time.thread_time() + MAX_START_S
        while self._newcomers and time.thread_time() < deadline:
            decoding = self._newcomers.popleft()
            if decoding.sequence not in self._decodings:
                continue
            with self._working_for(decoding, events):
                decoding.cursor.start()
                if decoding.cursor.finish_reason:
                    events.append((decoding, decoding.take_update()))
                else:
                    self.scheduler.add(decoding.sequence)

    def _plan(self, decoding: Decoding, chunk: Chunk) -> list[_Decision]:
        if not chunk.sample_offsets:
            return []
        deadline = time.thread_time() + MAX_DRAFT_S
        decisions = [_Decision(chunk.end, decoding.cursor.compute_mask())]
        if (
            self._drafter
            and decoding.cursor.forks_cheaply
            and not self._fairness.is_slow(chunk.sequence)
        ):
            self._draft(self._drafter, _Turn(decoding, chunk, decisions), deadline)
        return decisions

    def _draft(self, drafter: Drafter, turn: _Turn, deadline: float) -> None:
        """Lengthen the chunk by guesses, and what the grammar forces after each, while it pays."""
        decoding, chunk, decisions = turn
        ahead = decoding.cursor.fork()
        min_rows = self._runner.count_min_rows(len(self.scheduler.running))  # These cost nothing.
        chance = 1.0
        while guess := drafter.guess(decoding.source, ahead.tokens, decisions[-1].mask):
            decisions[-1].guess = guess
            chance *= guess.chance
            try:
                ahead.accept(guess.token)
                draft = ahead.tokens[chunk.end :]
                num_rows = max(len(draft) - max(min_rows - len(chunk.token_ids), 0), 0)
                if (
                    ahead.finish_reason
                    or time.thread_time() > deadline
                    or len(ahead.tokens) - decisions[0].position > MAX_DRAFT_TOKENS
                    or not drafter.pays(chance, num_rows, len(self.scheduler.running))
                    or not self.scheduler.pool.grow(chunk.sequence.table, len(ahead.tokens))
                ):
                    return
                decisions.append(_Decision(len(ahead.tokens), ahead.compute_mask()))
            except JackstayError:
                return  # A guess that leads to a dead end is only a bad guess.
            chunk.token_ids += draft
            chunk.sample_offsets.append(len(chunk.token_ids) - 1)

    def _run(self, turns: list[_Turn]) -> list[list[Floats]]:
        if not turns:
            if self.scheduler.running:
                time.sleep(0.001)  # All of them are resting.
            return []
        hidden = self._runner.forward([turn.chunk for turn in turns])
        masks = [decision.mask for turn in turns for decision in turn.decisions]
        logits = iter(self._runner.compute_logits(hidden, masks))
        return [[next(logits) for _ in turn.decisions] for turn in turns]

    def _settle(self, turn: _Turn, logits: list[Floats]) -> Update | None:
        """Let the model choose, for as long as it chooses what was drafted."""
        decoding, cursor = turn.decoding, turn.decoding.cursor
        num_computed = turn.chunk.end
        for decision, row in zip(turn.decisions, logits, strict=True):
            num_computed = decision.position
            token = decoding.choose(row, decision.mask)
            if self._drafter:
                self._drafter.learn(cursor.tokens, decision.position, decision.guess, token)
            if decision.guess is None or decision.guess.token != token:
                break
        self.scheduler.record(decoding.sequence, num_computed)
        is_due = cursor.finish_reason or (decoding.job.stream and turn.decisions)
        return decoding.take_update() if is_due else None
