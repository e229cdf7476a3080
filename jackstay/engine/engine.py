"""One step of the decode loop: schedule, draft, run the model, verify."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, zip_longest
from typing import NamedTuple

from jackstay.core.runtime import Update
from jackstay.engine.blocks import BlockPool
from jackstay.engine.decoding import Decoding
from jackstay.engine.fairness import Fairness
from jackstay.engine.runner import Runner, Sample
from jackstay.engine.sampler import SamplePoint
from jackstay.engine.scheduler import Chunk, Scheduler, Sequence, StepLimits
from jackstay.engine.speculation import Drafter, DraftToken
from jackstay.errors import JackstayError, ServerError

Event = tuple[Decoding, Update | JackstayError]
MAX_DRAFT_TOKENS = 96
MAX_DRAFT_S = 0.005
MAX_START_S = 0.02


class _Entry(NamedTuple):
    """One job's part in a step."""

    decoding: Decoding
    chunk: Chunk
    score_points: list[SamplePoint]
    points: list[SamplePoint]
    draft: list[DraftToken]
    """What is proposed at each point. The proposal at the last point, if any, is not fed."""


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
        batch = []
        for chunk in self.scheduler.schedule(self._fairness.choose_resting(self.scheduler.running)):
            decoding = self._decodings[chunk.sequence]
            with self._working_for(decoding, events):
                batch.append(self._mask_and_draft(decoding, chunk))
        for entry, samples in zip(batch, self._run_model(batch), strict=True):
            with self._working_for(entry.decoding, events):
                if update := self._verify(entry, samples):
                    events.append((entry.decoding, update))
        for decoding, event in events:
            if isinstance(event, JackstayError) or event.finish_reason:
                self.remove(decoding)
        return events

    @contextmanager
    def _working_for(self, decoding: Decoding, events: list[Event]) -> Iterator[None]:
        """Charge the time to this job, and let an error fail this job alone."""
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
                decoding.start()
                if decoding.is_finished:
                    events.append((decoding, decoding.take_update()))
                else:
                    self.scheduler.add(decoding.sequence)

    def _mask_and_draft(self, decoding: Decoding, chunk: Chunk) -> _Entry:
        entry = _Entry(decoding, chunk, decoding.list_score_points(chunk.end), [], [])
        cursor = decoding.cursor
        if chunk.end == len(cursor.tokens) and not cursor.finish_reason:
            deadline = time.thread_time() + MAX_DRAFT_S
            mask = cursor.compute_mask()
            entry.points.append(SamplePoint(decoding.sampler, cursor.tokens, chunk.end, mask))
            if (
                self._drafter
                and cursor.forks_cheaply
                and not self._fairness.is_slow(chunk.sequence)
            ):
                self._draft(self._drafter, entry, deadline)
        return entry

    def _draft(self, drafter: Drafter, entry: _Entry, deadline: float) -> None:
        """Lengthen the chunk by draft tokens, and by what the grammar forces after each."""
        decoding, chunk, _, points, draft = entry
        ahead = decoding.cursor.fork()
        num_running = len(self.scheduler.running)
        min_rows = self._runner.count_min_rows(num_running)
        chance = 1.0
        while proposed := drafter.propose(decoding.lookup, ahead.tokens, points[-1].mask):
            draft.append(proposed)
            chance *= proposed.chance
            try:
                ahead.accept(proposed.token)
                added = ahead.tokens[chunk.end :]
                num_spare_rows = max(min_rows - len(chunk.token_ids), 0)
                num_rows = max(len(added) - num_spare_rows, 0)
                if (
                    ahead.finish_reason
                    or time.thread_time() > deadline
                    or len(ahead.tokens) - points[0].position > MAX_DRAFT_TOKENS
                    or not drafter.is_worth_feeding(chance, num_rows, num_running)
                    or not self.scheduler.pool.grow(chunk.sequence.table, len(ahead.tokens))
                ):
                    return
                mask = ahead.compute_mask()
            except JackstayError:
                return  # The draft ran into a dead end of the grammar; the job itself has not.
            points.append(SamplePoint(decoding.sampler, ahead.tokens, len(ahead.tokens), mask))
            chunk.token_ids += added

    def _run_model(self, batch: list[_Entry]) -> list[list[Sample]]:
        if not batch:
            if self.scheduler.running:
                time.sleep(0.001)  # All of them are resting.
            return []
        points = [entry.score_points + entry.points for entry in batch]
        for entry, own in zip(batch, points, strict=True):
            entry.chunk.sample_offsets = [point.position - 1 - entry.chunk.start for point in own]
        samples = iter(self._runner.run([entry.chunk for entry in batch], list(chain(*points))))
        return [[next(samples) for _ in own] for own in points]

    def _verify(self, entry: _Entry, samples: list[Sample]) -> Update | None:
        """Take the model's tokens, up to the first that differs from the draft."""
        decoding, cursor = entry.decoding, entry.decoding.cursor
        num_scores = len(entry.score_points)
        for score in samples[:num_scores]:
            decoding.accept_score(score())
        num_computed = entry.chunk.end
        for point, sample, proposed in zip_longest(entry.points, samples[num_scores:], entry.draft):
            num_computed = point.position
            chosen = sample()
            decoding.accept(chosen)
            if self._drafter:
                self._drafter.learn(cursor.tokens, point.position, proposed, chosen.token_id)
            if proposed is None or proposed.token != chosen.token_id:
                break
        self.scheduler.record(decoding.sequence, num_computed)
        is_due = decoding.is_finished or (decoding.job.stream and entry.points)
        return decoding.take_update() if is_due else None
