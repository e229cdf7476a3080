"""`jackstay verify`."""

from pathlib import Path

from jackstay.cli.generate import ServerFlags
from jackstay.errors import ServerError, SetupError

_COLORS = {"pass": "green", "FAIL": "bold red", "skip": "yellow"}


def verify(
    *, server: ServerFlags | None = None, metrics_url: str | None = None, report: Path | None = None
) -> None:
    """Prove a live server: every guide type, streaming, sampling, bad guides and cancellation.

    Example: `jackstay verify --url grpc://localhost:8001 --metrics-url
    http://localhost:8002/metrics`

    Args:
        metrics_url: Triton's metrics, which show whether a request that was left is cancelled.
        report: Write versions, the GPU, each check and a short benchmark to this JSON file. It
            holds no prompt and no key.
    """
    import asyncio
    import json

    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from jackstay.verify.report import make_report
    from jackstay.verify.subject import Subject
    from jackstay.verify.suite import Result, run_suite

    if report and (report.is_dir() or not report.parent.is_dir()):
        raise SetupError(f"--report must name a file in a folder that exists, not {report}.")
    subject = Subject((server or ServerFlags()).open_async().transport, metrics_url)

    async def examine() -> tuple[list[Result], object]:
        async with subject.transport:
            results = await run_suite(subject)
            return results, report and await make_report(subject, results)

    with Console(stderr=True).status(f"Checking {subject.transport.name}"):
        results, content = asyncio.run(examine())

    table = Table("Check", "Result", "Seen", box=None, pad_edge=False)
    for result in results:
        # A model's text may hold line breaks and terminal controls.
        detail = "".join(c if c.isprintable() else repr(c)[1:-1] for c in result.detail)
        table.add_row(result.name, Text(result.status, _COLORS[result.status]), Text(detail))
    Console().print(table)
    if report:
        try:
            report.write_text(json.dumps(content, indent=2) + "\n")
        except OSError as error:
            raise SetupError(f"Cannot write the report: {error}") from error
    if failed := [result.name for result in results if result.status == "FAIL"]:
        raise ServerError(f"{len(failed)} of {len(results)} checks failed: {', '.join(failed)}")
