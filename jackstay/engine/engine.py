"""One step of the decode loop: admit, schedule, mask and draft, run the model, verify."""

import time
from collections import Counter, deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import chain, zip_longest
from typing import NamedTuple

from jackstay.core.runtime import Update
from jackstay.engine.admission import Admission
from jackstay.engine.blocks import BlockPool
from jackstay.engine.decoding import Decoding
from jackstay.engine.runner import Runner, Sample
from jackstay.engine.sampler import SamplePoint
from jackstay.engine.scheduler import Scheduler
from jackstay.engine.sequence import Chunk, Sequence
from jackstay.engine.speculation import Drafter, DraftToken
from jackstay.engine.throttle import Throttle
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
    """What is proposed at each of `points`. The proposal at the last one, if any, is not fed."""


class Engine:
    """Not thread-safe: one thread adds, removes and steps."""

    def __init__(
        self, runner: Runner, max_sequences: int, prefix_cache: bool, drafter: Drafter | None
    ) -> None:
        self.pool = BlockPool(runner.num_blocks, runner.block_size, prefix_cache)
        self.admission = Admission(self.pool, max_sequences, runner.copy_block)
        self.throttle = Throttle()
        self._scheduler = Scheduler(self.pool, runner.max_step_tokens)
        self._runner = runner
        self._drafter = drafter
        self._decodings: dict[Sequence, Decoding] = {}
        self._num_jobs: Counter[int] = Counter()
        self._newcomers: dict[int, deque[Decoding]] = {}
        """By request id, the jobs that have no matcher yet."""

    @property
    def is_idle(self) -> bool:
        return not self._decodings

    def add(self, decoding: Decoding) -> None:
        self._decodings[decoding.sequence] = decoding
        self._num_jobs[decoding.job.request_id] += 1
        self._newcomers.setdefault(decoding.job.request_id, deque()).append(decoding)

    def remove(self, decoding: Decoding) -> None:
        if not self._decodings.pop(decoding.sequence, None):
            return
        self.admission.remove(decoding.sequence)
        request_id = decoding.job.request_id
        self._num_jobs[request_id] -= 1
        if not self._num_jobs[request_id]:
            del self._num_jobs[request_id]
            self._newcomers.pop(request_id, None)
            self.throttle.forget(request_id)

    def step(self) -> list[Event]:
        events: list[Event] = []
        resting = self.throttle.choose_resting()
        self._start_newcomers(resting, events)
        self.admission.grow_running()
        self.admission.admit_waiting(resting)
        groups = [g for id_, g in self.admission.groups.items() if g.running and id_ not in resting]
        batch = self._mask_and_draft(self._scheduler.schedule(groups), events)
        for entry, samples in zip(batch, self._run_model(batch), strict=True):
            with _failing_alone(entry.decoding, events):
                if update := self._verify(entry, samples):
                    events.append((entry.decoding, update))
        self.throttle.end_step()
        for decoding, event in events:
            if isinstance(event, JackstayError) or event.finish_reason:
                self.remove(decoding)
        if resting and not (batch or events):
            time.sleep(0.001)
        return events

    def _start_newcomers(self, resting: Container[int], events: list[Event]) -> None:
        """Requests take turns, since making a matcher can be slow."""
        deadline = time.thread_time() + MAX_START_S
        turns = deque(request_id for request_id in self._newcomers if request_id not in resting)
        while turns and time.thread_time() < deadline:
            request_id = turns.popleft()
            queue = self._newcomers.pop(request_id)
            decoding = queue.popleft()
            if queue:
                self._newcomers[request_id] = queue
                turns.append(request_id)
            if decoding.sequence not in self._decodings:
                continue
            with _failing_alone(decoding, events), self.throttle.charge(request_id):
                decoding.start()
                self.throttle.credit(request_id, 1 + decoding.cursor.num_forced)
                if decoding.is_finished:
                    events.append((decoding, decoding.take_update()))
                else:
                    self.admission.add(decoding.sequence)

    def _mask_and_draft(self, chunks: list[Chunk], events: list[Event]) -> list[_Entry]:
        batch = []
        draft_budget = self._runner.max_step_tokens
        for chunk in chunks:
            decoding, request_id = self._decodings[chunk.sequence], chunk.sequence.request_id
            if self.throttle.must_sit_out(request_id):
                continue
            entry = _Entry(decoding, chunk, decoding.list_score_points(chunk.end), [], [])
            cursor, is_slow = decoding.cursor, self.throttle.is_slow(request_id)
            with _failing_alone(decoding, events), self.throttle.charge(request_id):
                if chunk.end == len(cursor.tokens) and not cursor.finish_reason:
                    deadline = time.thread_time() + MAX_DRAFT_S
                    entry.points.append(decoding.make_point(cursor))
                    if self._drafter and cursor.forks_cheaply and not is_slow:
                        chunk.max_draft_tokens = min(chunk.max_draft_tokens, draft_budget)
                        self._draft(self._drafter, entry, deadline)
                        draft_budget -= chunk.end - len(cursor.tokens)
                batch.append(entry)
        return batch

    def _draft(self, drafter: Drafter, entry: _Entry, deadline: float) -> None:
        """Lengthen the chunk by draft tokens, and by what the grammar forces after each."""
        decoding, chunk, _, points, draft = entry
        ahead = decoding.cursor.fork()
        num_running = self.admission.num_running
        min_rows = self._runner.count_min_rows(num_running)
        max_end = chunk.end + min(chunk.max_draft_tokens, MAX_DRAFT_TOKENS)
        chance = 1.0
        while proposed := drafter.propose(decoding.job.cache, decoding.lookup, points[-1]):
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
                    or len(ahead.tokens) > max_end
                    or not drafter.is_worth_feeding(chance, num_rows, num_running)
                    or not self.pool.grow(chunk.sequence.table, len(ahead.tokens))
                ):
                    return
                points.append(decoding.make_point(ahead))
            except JackstayError:
                return  # The draft ran into a dead end of the grammar; the job itself has not.
            chunk.token_ids += added

    def _run_model(self, batch: list[_Entry]) -> list[list[Sample]]:
        if not batch:
            return []
        points = [entry.score_points + entry.points for entry in batch]
        for entry, own in zip(batch, points, strict=True):
            entry.chunk.sample_offsets = [point.position - 1 - entry.chunk.start for point in own]
        samples = iter(self._runner.run([entry.chunk for entry in batch], list(chain(*points))))
        return [[next(samples) for _ in own] for own in points]

    def _verify(self, entry: _Entry, samples: list[Sample]) -> Update | None:
        """Take the model's tokens, up to the first that differs from the draft."""
        decoding, job, tokens = entry.decoding, entry.decoding.job, entry.decoding.cursor.tokens
        num_scores = len(entry.score_points)
        for score in samples[:num_scores]:
            decoding.accept_score(score())
        num_computed = entry.chunk.end
        for point, sample, proposed in zip_longest(entry.points, samples[num_scores:], entry.draft):
            num_computed = point.position
            chosen = sample()
            with self.throttle.charge(job.request_id):
                decoding.accept(chosen)
            self.throttle.credit(job.request_id, len(tokens) - point.position)
            if self._drafter:
                self._drafter.learn(job.cache, point, proposed, chosen.token_id)
            if proposed is None or proposed.token != chosen.token_id:
                break
        self._scheduler.record(decoding.sequence, num_computed)
        is_due = decoding.is_finished or (job.stream and entry.points)
        return decoding.take_update() if is_due else None


@contextmanager
def _failing_alone(decoding: Decoding, events: list[Event]) -> Iterator[None]:
    """Let an error, such as a dead end of its grammar, fail this job and no other."""
    try:
        yield
    except JackstayError as error:
        events.append((decoding, error))
    except BaseException as error:  # A panic in llguidance is no Exception.
        events.append((decoding, ServerError(f"Decoding failed: {type(error).__name__}")))
