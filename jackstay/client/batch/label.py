"""`jackstay batch` as a Python function, for a list of dicts, a DataFrame or a file."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from jackstay.client import background
from jackstay.client.batch.columns import Columns
from jackstay.client.batch.display import ProgressDisplay
from jackstay.client.batch.inputs import Source
from jackstay.client.batch.inputs.delimited import Quoting
from jackstay.client.batch.job import DEFAULT_NUM_EXAMPLES, Job
from jackstay.client.batch.journal import FORMAT_VERSION
from jackstay.client.batch.labelling.labels import list_properties
from jackstay.client.batch.labelling.report import Report
from jackstay.client.batch.results import Result
from jackstay.client.batch.runner import report_on, run_batch
from jackstay.client.batch.template import choose_template
from jackstay.client.batch.values import from_json
from jackstay.client.concurrency import DEFAULT_CONCURRENCY
from jackstay.client.outputs import OutputType, is_json, read_output
from jackstay.client.requests import Options
from jackstay.client.sync_client import Client
from jackstay.errors import CheckFailedError, RequestError
from jackstay.guides import Guide

Rows = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
"""Dicts, a DataFrame of pandas or Polars, or the name of a file."""


@dataclass(frozen=True)
class Labelled:
    rows: list[dict[str, Any]] = field(repr=False)
    """Like the lines of a JSONL output, with each `output` as the type that was asked for."""
    report: Report
    notes: list[str]
    """What `jackstay batch` would print about the input, the examples and the first failures."""
    _table: list[dict[str, Any]] = field(repr=False)
    _index: Any = field(repr=False)

    @property
    def outputs(self) -> list[Any]:
        """In the order of the input. A row that failed has None."""
        return [row.get("output") for row in self.rows]

    def to_pandas(self) -> Any:
        """The columns of a CSV output. A DataFrame's rows keep their index, so the two align."""
        import pandas as pd

        table = pd.DataFrame(self._table).drop(columns="index")
        return table if self._index is None else table.set_axis(self._index[: len(table)])


def label(
    rows: Rows,
    prompt: str | None = None,
    output: Any = None,
    *,
    client: Client | None = None,
    messages: str | None = None,
    gold: str | None = None,
    examples: Rows | None = None,
    num_examples: int = DEFAULT_NUM_EXAMPLES,
    embeddings: str | None = None,
    calibrate: bool = False,
    limit: int | None = None,
    chart: str | os.PathLike[str] | None = None,
    save_to: str | os.PathLike[str] | None = None,
    quoting: Quoting = "auto",
    concurrency: int = DEFAULT_CONCURRENCY,
    progress: bool = True,
    **options: Unpack[Options],
) -> Labelled:
    """Answer the template `prompt` for each row. The keywords are the flags of `jackstay batch`.

    Args:
        output: A type or a `Guide`, as for `Client.generate`, or a list of labels.
        client: A `Client` or an `LLM`. Default: `Client()`.
        save_to: Also write the results to this file, so that the same call resumes the batch.
        progress: Show the progress, the notes and the count of each label on standard error.
    """
    wanted = read_output(Guide.choice(output) if isinstance(output, list) else output)
    job = Job(
        _to_source(rows),
        None if save_to is None else Path(save_to),
        choose_template(prompt, messages),
        wanted.guide,
        options,
        quoting=quoting,
        limit=limit,
        gold=gold,
        examples=None if examples is None else _to_source(examples),
        num_examples=num_examples,
        embeddings=embeddings,
        calibrate=calibrate,
        chart=None if chart is None else Path(chart),
    )
    results: list[Result] = []
    with ExitStack() as stack:
        aio = (client or stack.enter_context(Client())).aio
        show = stack.enter_context(ProgressDisplay()).show if progress else lambda _: None
        work = run_batch(aio, job, concurrency=concurrency, show=show, collect=results)
        finished = background.run(work)
        parsed = [_to_row(result, wanted) for result in results]
        rejected = [at for at, row in enumerate(parsed) if results[at].answer and "error" in row]
        if rejected:
            for at in rejected:
                results[at] = results[at]._replace(answer=None, error=parsed[at]["error"])
            finished.report = report_on(job, lambda: results)

    inputs = [result.input for result in results if isinstance(result.input, dict)]
    names = list(dict.fromkeys(name for each in inputs for name in each))
    columns = Columns(names, list(list_properties(job.guide)), bool(job.guide), FORMAT_VERSION)
    header = columns.names
    return Labelled(
        parsed,
        finished.report,
        finished.messages,
        [dict(zip(header, columns.cells(result), strict=True)) for result in results],
        getattr(rows, "index", None) if hasattr(rows, "iloc") else None,
    )


def _to_source(rows: Any) -> Source:
    """Drawn on the caller's thread, since a generator may be tied to it."""
    if isinstance(rows, str | os.PathLike):
        return Path(rows)
    if hasattr(rows, "iloc"):
        if not rows.columns.is_unique:
            raise RequestError("the DataFrame has two columns of one name: rename one of them")
        return rows.to_dict("records")
    return rows.to_dicts() if hasattr(rows, "to_dicts") else list(rows)


def _to_row(result: Result, wanted: OutputType) -> dict[str, Any]:
    row = {"index": result.index, "input": result.input}
    if (answer := result.answer) is None:
        return row | {"error": result.error}
    text = answer.output_json if is_json(wanted.guide) else from_json(answer.output_json)
    try:
        return row | {"output": wanted.parse(text)} | answer.details
    except CheckFailedError as error:  # A Pydantic model's own validators
        return row | {"error": str(error)}
