"""Running a batch: keep the server full, record each result, and write the output in order."""

import asyncio
import math
import sqlite3
from collections.abc import Callable, Iterable
from functools import partial

from jackstay import errors
from jackstay.client.async_client import AsyncClient
from jackstay.client.batch.examples import Examples
from jackstay.client.batch.inputs.row import Row
from jackstay.client.batch.job import Job
from jackstay.client.batch.journal import Journal
from jackstay.client.batch.labeller import Labeller
from jackstay.client.batch.labelling.calibration import describe_assumption
from jackstay.client.batch.labelling.chart import draw_chart
from jackstay.client.batch.labelling.report import Report, make_report
from jackstay.client.batch.output import Output
from jackstay.client.batch.patient_client import PatientClient
from jackstay.client.batch.private_files import is_private
from jackstay.client.batch.progress import Progress
from jackstay.client.batch.results import Result
from jackstay.client.batch.storage import open_journal, open_output, read_results
from jackstay.client.batch.survey import Survey
from jackstay.client.concurrency import DEFAULT_CONCURRENCY, for_each

DEFAULT_PATIENCE_S = 300

_WRITE_PERIOD_S = 0.2
_NUM_FAILURES_SHOWN = 10
_SCORED_OPTIONS_PER_REQUEST_IN_FLIGHT = 4


async def run_batch(
    client: AsyncClient,
    job: Job,
    *,
    concurrency: int = DEFAULT_CONCURRENCY,
    patience_s: float = DEFAULT_PATIENCE_S,
    show: Callable[[Progress], None] = lambda progress: None,
    collect: list[Result] | None = None,
) -> Progress:
    """Answer the rows of `job` that have no output yet. `collect` gets every result at the end.

    A row's own failure is recorded and the rest go on. One that would meet every row is raised.
    """
    examples = None if job.examples is None else Examples(job, job.examples)
    shown = examples and [examples.digest, job.num_examples, job.embeddings]
    identity = job.describe() | {"set of examples": shown}
    # With examples, the gold column may be theirs alone.
    needs_gold = job.gold is not None and (examples is None or job.chart is not None)
    if job.calibrate:  # Each option of a row takes a place in the server's queue.
        num_options = concurrency * _SCORED_OPTIONS_PER_REQUEST_IN_FLIGHT
        concurrency = min(concurrency, math.ceil(num_options / len(job.choices)))
    try:
        with open_journal(job, identity, Survey(job, needs_gold=needs_gold)) as journal:
            runner = _Runner(client, job, examples, journal, patience_s)
            with open_output(job, journal) as output:
                await runner.run(output, concurrency, show)
            results = partial(read_results, job, journal)
            runner.progress.report = report_on(job, results)
            if collect is not None:
                collect += results()
    except (OSError, sqlite3.Error) as error:
        raise errors.SetupError(f"cannot write {job.output} or its journal: {error}") from error
    return runner.progress


def report_on(job: Job, results: Callable[[], Iterable[Result]]) -> Report:
    """Also draws the job's chart, if it has one."""
    report = make_report(job.guide, results, job.read_gold)
    if job.chart:
        draw_chart(report, job.chart, private=is_private(job.input))
    return report


class _Runner:
    def __init__(
        self,
        client: AsyncClient,
        job: Job,
        examples: Examples | None,
        journal: Journal,
        patience_s: float,
    ) -> None:
        self._job = job
        self._journal = journal
        self._in_flight: set[int] = set()
        self._next_index = 0
        num_rows = min(journal.count_rows(), job.limit or journal.count_rows())
        num_resumed, num_cut = journal.count_finished(num_rows, job.max_tokens)
        self.progress = Progress(num_rows, num_resumed, num_cut=num_cut)
        self.progress.note(*journal.read_facts()["notes"], *(examples.notes if examples else ()))
        if job.calibrate:
            self.progress.note(describe_assumption(num_rows, len(job.choices)))
        self._client = PatientClient(client, patience_s, self.progress)
        self._labeller = Labeller(self._client, job, examples, self.progress)

    async def run(
        self, output: Output | None, concurrency: int, show: Callable[[Progress], None]
    ) -> None:
        answering = asyncio.create_task(self._answer_all(concurrency))
        try:
            while not answering.done():
                show(self.progress)
                await asyncio.wait([answering], timeout=_WRITE_PERIOD_S)
                if output:
                    output.update(min(self._in_flight, default=self._next_index))
            answering.result()
        finally:
            answering.cancel()
            await asyncio.wait([answering])
        show(self.progress)

    async def _answer_all(self, concurrency: int) -> None:
        if self.progress.num_finished == self.progress.num_rows:
            return
        await self._client.look_for_server()
        await self._labeller.prepare(self._journal, concurrency)
        rows = self._journal.pending_rows(self.progress.num_rows, self._job.max_tokens)
        await for_each(rows, self._answer, concurrency)

    async def _answer(self, numbered: tuple[int, Row]) -> None:
        index, row = numbered
        self._in_flight.add(index)
        self._next_index = index + 1
        try:
            if row.problem:
                raise errors.RequestError(f"{row.place}: {row.problem}")
            answer = await self._labeller.answer(index, row.content)
        except errors.JackstayError as error:
            if await self._client.would_meet_every_row(error):
                raise
            self._journal.record_error(index, str(error))
            self.progress.num_failed += 1
            if self.progress.num_failed <= _NUM_FAILURES_SHOWN:
                self.progress.messages.append(f"row {index}: {error}")
        else:
            self._journal.record_answer(index, answer)
            self.progress.num_answered += 1
            self.progress.num_cut += answer.cut_at is not None
        self._in_flight.remove(index)
