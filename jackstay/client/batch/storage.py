"""Opening a job's journal and output: starting afresh, or resuming if they are this job's."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from jackstay.client.batch.columns import Columns
from jackstay.client.batch.formats import choose_line_format
from jackstay.client.batch.job import Job
from jackstay.client.batch.journal import FORMAT_VERSION, Journal
from jackstay.client.batch.labelling.calibration import calibrate
from jackstay.client.batch.labelling.labels import list_properties
from jackstay.client.batch.output import AppendedOutput, Output, ReplacedOutput
from jackstay.client.batch.parquet import is_parquet, write_parquet
from jackstay.client.batch.private_files import is_private
from jackstay.client.batch.results import Result
from jackstay.client.batch.survey import Survey
from jackstay.errors import SetupError


@contextmanager
def open_journal(job: Job, identity: dict[str, Any], survey: Survey) -> Iterator[Journal]:
    """A journal that holds the input's rows. `identity` tells this job's results from others'."""
    output = job.output
    path = output.with_name(f"{output.name}.jackstay") if output else None
    foreign = SetupError(
        f"{output} exists and was not written by this batch: choose another output"
    )
    is_taken = False
    if output and path:
        is_taken = output.exists() and (not output.is_file() or output.stat().st_size > 0)
        if is_taken and not (output.is_file() and path.exists()):
            raise foreign
        output.parent.mkdir(parents=True, exist_ok=True)
    with closing(Journal(path)) as journal:
        if (stored := journal.read_facts()) and output and output.exists():
            for _ in survey.read():
                pass
            _check_is_same(output, {"input": survey.facts()["input"]} | identity, stored)
        elif is_taken:
            raise foreign
        else:
            journal.start(
                survey.read(), lambda: identity | survey.facts() | {"format": FORMAT_VERSION}
            )
        yield journal


@contextmanager
def open_output(job: Job, journal: Journal) -> Iterator[Output | None]:
    if (path := job.output) is None:
        yield None
        return
    facts, private = journal.read_facts(), is_private(job.input)
    properties = list(list_properties(job.guide))
    columns = Columns(facts["columns"], properties, job.guide is not None, facts.get("format", 1))
    line_format = choose_line_format(path, columns)
    results = partial(read_results, job, journal)

    def write_whole(file: IO[bytes]) -> None:
        if is_parquet(path):
            write_parquet(file, columns, results, job.input)
        else:
            file.write(line_format.header)
            file.writelines(map(line_format.encode, results()))

    output: Output
    if job.calibrate or is_parquet(path):
        output = ReplacedOutput(path, journal, write_whole, private=private)
    else:
        num_rows = journal.count_rows()
        pending = (index for index, _ in journal.pending_rows(num_rows, job.max_tokens))
        first_pending = next(pending, num_rows)
        output = AppendedOutput(path, journal, line_format, first_pending, private=private)
    with closing(output):
        yield output


def read_results(job: Job, journal: Journal) -> Iterator[Result]:
    """The results as the user gets them."""
    return calibrate(journal.results, job.choices) if job.calibrate else journal.results()


def _check_is_same(output: Path, identity: dict[str, Any], stored: dict[str, Any]) -> None:
    if changed := [name for name, value in identity.items() if value != stored.get(name)]:
        raise SetupError(
            f"{output} holds the results of another {' and '.join(changed)}: "
            "choose another output, or delete this one to start again"
        )
