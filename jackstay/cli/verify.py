"""`jackstay verify`."""

from dataclasses import asdict

from jackstay.cli.generate import ServerFlags
from jackstay.errors import ServerError

_COLORS = {"pass": "green", "FAIL": "bold red", "skip": "yellow"}


def verify(*, server: ServerFlags | None = None, metrics_url: str | None = None) -> None:
    """Prove a live server: every guide type, streaming, sampling, bad guides and cancellation.

    Example: `jackstay verify --url grpc://localhost:8001 --metrics-url
    http://localhost:8002/metrics`

    Args:
        metrics_url: Triton's metrics, which show whether a request that was left is cancelled.
    """
    import asyncio

    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from jackstay.client.transports import open_transport
    from jackstay.verify.suite import run_suite

    transport = open_transport(**asdict(server or ServerFlags()))
    with Console(stderr=True).status(f"Checking {transport.endpoint.url}"):
        results = asyncio.run(run_suite(transport, metrics_url))

    table = Table("Check", "Result", "Seen", box=None, pad_edge=False)
    for result in results:
        # A model's text may hold line breaks and terminal controls.
        detail = "".join(c if c.isprintable() else repr(c)[1:-1] for c in result.detail)
        table.add_row(result.name, Text(result.status, _COLORS[result.status]), Text(detail))
    Console().print(table)
    if failed := [result.name for result in results if result.status == "FAIL"]:
        raise ServerError(f"{len(failed)} of {len(results)} checks failed: {', '.join(failed)}")
