"""`jackstay batch`."""

import asyncio
import io
import os.path
import signal
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from jackstay.cli.generate import OptionFlags, ServerFlags
from jackstay.cli.guide import GuideFlags
from jackstay.client.batch import Job, Progress, run_batch
from jackstay.client.batch.display import ProgressDisplay
from jackstay.client.batch.inputs.delimited import Quoting
from jackstay.client.batch.job import DEFAULT_NUM_EXAMPLES
from jackstay.client.batch.runner import DEFAULT_PATIENCE_S
from jackstay.client.batch.template import choose_template
from jackstay.client.concurrency import DEFAULT_CONCURRENCY
from jackstay.errors import RequestError


@Parameter(name="*", group="Labelling", negative="")
@dataclass(frozen=True)
class LabellingFlags:
    gold: Annotated[str | None, Parameter(metavar="COLUMN")] = None
    """The column of right answers, which the model never sees. Where the input has it, the run
    ends with a report of its accuracy."""
    examples: Path | None = None
    """A file of rows with answers in the gold column. The nearest are shown as earlier turns, and
    for a choice they all vote."""
    num_examples: int = DEFAULT_NUM_EXAMPLES
    """How many examples each row is shown."""
    embeddings: Annotated[str | None, Parameter(metavar="MODEL")] = None
    """Find examples with this sentence-embedding model, such as all-MiniLM-L6-v2. Default: BM25."""
    calibrate: bool = False
    """Correct the model's bias toward some choices. It assumes that they are about equally common
    among the rows."""
    chart: Path | None = None
    """Draw the confusion matrix and the accuracy by confidence in this .png, .svg or .pdf file."""


def batch(
    input: Path,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    prompt: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    messages: Annotated[str | None, Parameter(metavar="COLUMN")] = None,
    limit: int | None = None,
    quoting: Quoting = "auto",
    concurrency: Annotated[
        int, Parameter(validator=validators.Number(gte=1, lte=4096))
    ] = DEFAULT_CONCURRENCY,
    patience_s: Annotated[
        float, Parameter(validator=validators.Number(gte=0))
    ] = DEFAULT_PATIENCE_S,
    guide: GuideFlags | None = None,
    labelling: LabellingFlags | None = None,
    options: OptionFlags = None,
    server: ServerFlags | None = None,
) -> None:
    """Answer one prompt for each row of a file. Run it again to go on, and to retry failed rows.

    Example: `jackstay batch reviews.csv --prompt "Good or bad? {{ text }}" --choice good
    --choice bad --output labels.jsonl`

    Args:
        input: A CSV, TSV, JSONL, JSON, Excel or Parquet file.
        output: Where the results go, in input order: .csv, .tsv, .parquet, or else JSONL.
        prompt: A Jinja2 template in which `{{ name }}` is a column, or a file that holds one.
        messages: In place of --prompt, a column that holds each row's chat messages.
        limit: Answer only this many of the first rows. A later run goes on from there.
        quoting: Whether a TSV's quotes enclose cells, as Excel writes them, or are plain text.
        concurrency: Requests in flight.
        patience_s: How long to wait for a server that goes away.
    """
    job = Job(
        input,
        output,
        choose_template(prompt and _read_prompt(prompt), messages),
        (guide or GuideFlags()).to_guide(),
        options or {},
        quoting=quoting,
        limit=limit,
        **asdict(labelling or LabellingFlags()),
    )

    async def run() -> Progress:
        async with (server or ServerFlags()).open_async() as client:
            return await run_batch(
                client, job, concurrency=concurrency, patience_s=patience_s, show=display.show
            )

    try:
        with ProgressDisplay() as display:
            progress = asyncio.run(run())
    except KeyboardInterrupt:
        print("stopped: run the same command to go on", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    if accuracy := progress.report.describe_accuracy():
        if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may lack a label.
            sys.stdout.reconfigure(errors="backslashreplace")
        print(accuracy)
    if progress.num_failed:
        sys.exit(f"failed rows have an `error` in {output}: run again to retry them")


def _read_prompt(prompt: str) -> str:
    """A template names a column in braces, so it cannot be mistaken for the name of a file."""
    # `Path.is_file` raises on a text that is too long for a name.
    if "{" in prompt or not os.path.isfile(prompt):  # noqa: PTH113
        return prompt
    try:
        return Path(prompt).read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise RequestError(f"cannot read {prompt} as UTF-8 text: {error}") from None
