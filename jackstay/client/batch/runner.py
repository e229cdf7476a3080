"""Running a batch: keep the server full, record each result, and write the output in order."""

import asyncio
import json
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_random

from jackstay import errors
from jackstay.client.async_client import AsyncClient
from jackstay.client.batch.formats import check_name
from jackstay.client.batch.job import Job
from jackstay.client.batch.journal import Journal
from jackstay.client.batch.output import OutputFile
from jackstay.client.batch.rows import Row
from jackstay.client.concurrency import DEFAULT_CONCURRENCY, for_each
from jackstay.client.outputs import is_json
from jackstay.client.requests import build_request

DEFAULT_PATIENCE_S = 300

_WRITE_PERIOD_S = 0.2
_NUM_FAILURES_KEPT = 10


@dataclass
class Progress:
    num_rows: int
    num_resumed: int
    """Rows that an earlier run answered."""
    num_answered: int = 0
    num_failed: int = 0
    num_cut: int = 0
    """Answered rows whose free text ended at the token limit."""
    num_waiting: int = 0
    """Rows that wait for the server to come back, or to have room."""
    messages: list[str] = field(default_factory=list)
    """Notes on the input, then the first few failures."""

    @property
    def num_finished(self) -> int:
        return self.num_resumed + self.num_answered + self.num_failed


async def run_batch(
    client: AsyncClient,
    job: Job,
    *,
    concurrency: int = DEFAULT_CONCURRENCY,
    patience_s: float = DEFAULT_PATIENCE_S,
    show: Callable[[Progress], None] = lambda progress: None,
) -> Progress:
    """Answer the rows of `job` that have no output yet.

    A row's own failure is recorded and the rest go on. One that would meet every row is raised.
    """
    build_request("", job.guide, job.options)  # Refuses bad options before any file is touched.
    check_name(job.output)
    try:
        with _open_files(job) as (journal, output):
            runner = _Runner(client, job, journal, patience_s)
            await runner.run(output, concurrency, show)
            return runner.progress
    except (OSError, sqlite3.Error) as error:
        raise errors.SetupError(f"cannot write {job.output} or its journal: {error}") from error


@contextmanager
def _open_files(job: Job) -> Iterator[tuple[Journal, OutputFile]]:
    foreign = errors.SetupError(
        f"{job.output} exists and was not written by this batch: choose another output"
    )
    is_taken = job.output.exists() and (not job.output.is_file() or job.output.stat().st_size > 0)
    if is_taken and not (job.output.is_file() and job.journal_path.exists()):
        raise foreign
    job.output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        journal = stack.enter_context(closing(Journal(job.journal_path)))
        if (stored := journal.read_facts()) and job.output.exists():
            job.check_is_same(stored)
        elif is_taken:
            raise foreign
        else:
            job.start(journal)
        file_format = job.output_format(journal.read_facts())
        yield journal, stack.enter_context(closing(OutputFile(job.output, journal, file_format)))


class _Runner:
    def __init__(self, client: AsyncClient, job: Job, journal: Journal, patience_s: float) -> None:
        self._client = client
        self._job = job
        self._journal = journal
        self._patience_s = patience_s
        self._has_met_server = False
        self._in_flight: set[int] = set()
        self._next_index = 0
        self.progress = Progress(journal.count_rows(), journal.count_outputs())
        self.progress.messages += (f"note: {note}" for note in journal.read_facts()["notes"])

    async def run(
        self, output: OutputFile, concurrency: int, show: Callable[[Progress], None]
    ) -> None:
        if self.progress.num_finished < self.progress.num_rows:
            self._has_met_server = await self._client.is_ready()
        rows = self._journal.unanswered_rows()
        answering = asyncio.create_task(for_each(rows, self._answer, concurrency))
        try:
            while not answering.done():
                show(self.progress)
                await asyncio.wait([answering], timeout=_WRITE_PERIOD_S)
                output.write_up_to(min(self._in_flight, default=self._next_index))
            answering.result()
        finally:
            answering.cancel()
            await asyncio.wait([answering])
            output.write_up_to(self.progress.num_rows)
        show(self.progress)

    async def _answer(self, numbered: tuple[int, Row]) -> None:
        index, row = numbered
        self._in_flight.add(index)
        self._next_index = index + 1
        try:
            if row.problem:
                raise errors.RequestError(f"line {row.line}: {row.problem}")
            answer = await self._ask_patiently(self._job.template.fill(row.content))
        except errors.JackstayError as error:
            if await self._would_meet_every_row(error):
                raise
            self._journal.record(index, error=str(error))
            self.progress.num_failed += 1
            if self.progress.num_failed <= _NUM_FAILURES_KEPT:
                self.progress.messages.append(f"row {index}: {error}")
        else:
            self._journal.record(index, output_json=answer)
            self.progress.num_answered += 1
            self._has_met_server = True
        self._in_flight.remove(index)

    async def _ask_patiently(self, prompt: str) -> str:
        """Wait out a restart or a full queue. A server that was never there is not waited for."""
        try:
            return await self._ask(prompt)
        except errors.UnavailableError:
            if not self._has_met_server:
                raise
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(errors.UnavailableError),
            stop=stop_after_delay(self._patience_s),
            wait=wait_random(0, 0.5),
            reraise=True,
        )
        self.progress.num_waiting += 1
        try:
            return await retrying(self._ask, prompt)
        finally:
            self.progress.num_waiting -= 1

    async def _ask(self, prompt: str) -> str:
        """The answer as one line of JSON."""
        try:
            reply = await self._client.reply(prompt, self._job.guide, **self._job.options)
        except (errors.ServerError, errors.DeadlineError) as error:
            if await self._client.is_ready():
                raise
            raise errors.UnavailableError(str(error)) from error  # It is dying, or is not ours.
        self.progress.num_cut += reply.finish_reason == "length"
        if is_json(self._job.guide):  # In JSON, a line break can only be padding.
            return re.sub(r"[\r\n][ \t\r\n]*", " ", reply.text.strip())
        return json.dumps(reply.text, ensure_ascii=False)

    async def _would_meet_every_row(self, error: errors.JackstayError) -> bool:
        if isinstance(error, errors.UnavailableError):
            return not await self._client.is_ready()
        if isinstance(error, errors.GuideError):
            return not self.progress.num_resumed + self.progress.num_answered
        return isinstance(error, errors.AuthenticationError | errors.SetupError)
