"""The rate of `jackstay batch` as a share of the rate of bare gRPC requests, on a running server.

    python benchmarks/batch_rate.py benchmarks/workloads/intents.jsonl --url grpc://localhost:8001

The workload's rows must share one schema and one system message. The two sides take turns, and
each turn tags its prompts, so that none is served from an earlier turn's cache.
"""

import argparse
import asyncio
import json
import tempfile
import time
import uuid
from pathlib import Path

from jackstay.bench.workload import Row, Workload
from jackstay.client import AsyncClient, Options
from jackstay.client.batch import Job, PromptTemplate, run_batch
from jackstay.client.concurrency import for_each
from jackstay.client.transports import open_transport


def new_tag() -> str:
    """Digits alone, which cost the same number of tokens each time."""
    return f"[{uuid.uuid4().int % 10**6:06}] "


async def time_grpc(rows: list[Row], url: str, concurrency: int) -> float:
    tag = new_tag()
    requests = [row.to_request(tag) for row in rows]
    start = time.perf_counter()
    async with open_transport(url) as transport:

        async def send(index: int) -> None:
            async for _ in transport.send(requests[index]):
                pass

        await for_each(range(len(requests)), send, concurrency)
    return time.perf_counter() - start


async def time_batch(rows: list[Row], url: str, concurrency: int) -> float:
    """From reading the input to closing the output; the interpreter's start is left out."""
    first = rows[0]
    options = Options(system=new_tag() + first.messages[0].content, max_tokens=first.max_tokens)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text("\n".join(json.dumps({"text": row.messages[1].content}) for row in rows))
        start = time.perf_counter()
        job = Job(source, output, PromptTemplate("{{ text }}"), first.guide, options)
        async with AsyncClient(url) as client:
            progress = await run_batch(client, job, concurrency=concurrency)
        elapsed_s = time.perf_counter() - start
    if progress.num_failed:
        raise SystemExit(f"rows failed: {progress.messages}")
    return elapsed_s


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--url", default="grpc://localhost:8001")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--limit", type=int, help="use only this many rows")
    flags = parser.parse_args()
    rows = Workload.read(flags.workload, flags.limit).rows
    if len({(row.guide, row.messages[:-1], len(row.messages) == 2) for row in rows}) != 1:
        parser.error("the rows must share one schema and one system message")

    await time_grpc(rows[: flags.concurrency], flags.url, flags.concurrency)
    seconds = {time_grpc: 0.0, time_batch: 0.0}
    for side in [time_grpc, time_batch, time_batch, time_grpc] * flags.rounds:
        seconds[side] += await side(rows, flags.url, flags.concurrency)
    num_rows = 2 * flags.rounds * len(rows)
    print(f"gRPC   {num_rows / seconds[time_grpc]:8.2f} replies/s")
    print(f"batch  {num_rows / seconds[time_batch]:8.2f} rows/s")
    print(f"ratio  {seconds[time_grpc] / seconds[time_batch]:8.1%}")


if __name__ == "__main__":
    asyncio.run(main())
