"""`jackstay batch`."""

import asyncio
import os.path
import signal
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from jackstay.cli.generate import OptionFlags, ServerFlags
from jackstay.cli.guide import GuideFlags
from jackstay.client.batch import Job, Progress, PromptTemplate, run_batch
from jackstay.client.batch.display import ProgressDisplay
from jackstay.client.batch.runner import DEFAULT_PATIENCE_S
from jackstay.client.concurrency import DEFAULT_CONCURRENCY
from jackstay.errors import RequestError


def batch(
    input: Path,
    /,
    *,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)],
    output: Annotated[Path, Parameter(alias="-o")],
    concurrency: Annotated[
        int, Parameter(validator=validators.Number(gte=1, lte=4096))
    ] = DEFAULT_CONCURRENCY,
    patience_s: Annotated[
        float, Parameter(validator=validators.Number(gte=0))
    ] = DEFAULT_PATIENCE_S,
    guide: GuideFlags | None = None,
    options: OptionFlags = None,
    server: ServerFlags | None = None,
) -> None:
    """Answer one prompt for each row of a file. Run it again to go on, and to retry failed rows.

    Example: `jackstay batch reviews.csv --prompt "Good or bad? {{ text }}" --choice good
    --choice bad --output labels.jsonl`

    Args:
        input: A JSONL or CSV file.
        prompt: A Jinja2 template in which `{{ name }}` is a column, or a file that holds one.
        output: Where the results go, in input order: CSV if it ends in .csv, else JSONL.
        concurrency: Requests in flight.
        patience_s: How long to wait for a server that goes away.
    """
    wanted = (guide or GuideFlags()).to_guide()
    job = Job(input, output, _read_template(prompt), wanted, options or {})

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
    if progress.num_failed:
        sys.exit(f"failed rows have an `error` in {output}: run again to retry them")


def _read_template(prompt: str) -> PromptTemplate:
    """A template names a column in braces, so it cannot be mistaken for the name of a file."""
    # `Path.is_file` raises on a text that is too long for a name.
    if "{" in prompt or not os.path.isfile(prompt):  # noqa: PTH113
        return PromptTemplate(prompt)
    try:
        return PromptTemplate(Path(prompt).read_text(encoding="utf-8-sig").removesuffix("\n"))
    except (OSError, UnicodeDecodeError) as error:
        raise RequestError(f"cannot read {prompt} as UTF-8 text: {error}") from None
