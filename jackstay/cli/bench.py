"""`jackstay bench`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.types import PositiveInt

from jackstay.errors import SetupError

_CHART_SUFFIXES = [".svg", ".png", ".pdf"]

Repeated = Parameter(negative="", consume_multiple=False)


def bench(
    workloads: Annotated[list[Path], Parameter(negative="")],
    /,
    *,
    url: Annotated[list[str] | None, Repeated] = None,
    peer: Annotated[list[str] | None, Repeated] = None,
    concurrency: Annotated[tuple[PositiveInt, ...], Repeated] = (1, 16),
    limit: PositiveInt | None = None,
    model: str | None = None,
    stream: bool = True,
    tag: bool = True,
    cache_salt: str | None = None,
    json: Path | None = None,
    chart: Path | None = None,
) -> None:
    """Time servers on the same requests, in turns, and compare their valid replies per second.

    Example: `jackstay bench benchmarks/workloads/*.jsonl --url jackstay=http://localhost:9000/v1
    --peer llama.cpp=http://localhost:8080/v1 --chart speed.svg`

    Args:
        workloads: JSONL files with `messages`, `schema`, `max_tokens` and `gold` on each line.
        url: A server to time, as URL or NAME=URL. May be repeated.
        peer: A server to compare with, as URL or NAME=URL. May be repeated.
        concurrency: Requests in flight. May be repeated.
        limit: Use only this many rows of each workload, the warm-up's among them.
        model: The model to ask for, on OpenAI-compatible servers that list several.
        stream: Stream the replies, which gives the time to the first token.
        tag: Begin the prompts with a random number, so that no cache holds them from before.
        cache_salt: Send this to each --url, whose requests then share the cache to the token.
        json: Write every figure to this file.
        chart: Draw a chart in this .svg, .png or .pdf file.
    """
    import asyncio

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    from jackstay.bench.run import Bench, Server
    from jackstay.bench.schedule import Schedule
    from jackstay.bench.table import print_results
    from jackstay.bench.workload import Workload

    _check_outputs(json, chart)
    schedules = [
        Schedule.of(Workload.read(path, limit), sorted(set(concurrency))) for path in workloads
    ]
    servers = [Server.open(spec, is_peer=False, model=model) for spec in url or [""]]
    servers += [Server.open(spec, is_peer=True, model=model) for spec in peer or []]
    # Redrawn between turns only, so that it takes no time from a server.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task(
            "", total=len(servers) * sum(len(s.workload.rows) for s in schedules)
        )

        def advance(step: str, num_requests: int) -> None:
            progress.update(task, description=escape(step), advance=num_requests, refresh=True)

        results = asyncio.run(Bench(servers, stream, tag, cache_salt, advance).run(schedules))
    print_results(results)
    if json:
        json.write_text(results.model_dump_json(indent=2) + "\n", encoding="utf-8")
    if chart:
        from jackstay.bench.chart import draw_chart

        draw_chart(results, chart)


def _check_outputs(json: Path | None, chart: Path | None) -> None:
    """Before the run, which may be long."""
    if chart and not find_spec("matplotlib"):
        raise SetupError("--chart needs matplotlib: install jackstay's `bench` extra")
    for flag, path, suffixes in [("--json", json, [".json"]), ("--chart", chart, _CHART_SUFFIXES)]:
        if path and path.suffix.lower() not in suffixes:
            raise SetupError(f"{flag} takes a file name that ends in {' or '.join(suffixes)}")
        if path and not path.parent.is_dir():
            raise SetupError(f"{flag}: the folder {path.parent} does not exist")
