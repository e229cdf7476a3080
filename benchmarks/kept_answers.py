"""The share of a model's own valid answers that stay the same under their guide.

    python -m benchmarks.kept_answers benchmarks/workloads/{slots,intents,judge}.jsonl --url URL

Each row is asked greedily without its schema and, if that answer is valid, with it. The two are
compared as JSON values, so neither whitespace nor the order of keys counts. Any server that the
client speaks to will do, such as llama.cpp's at a URL that ends in /v1.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import cyclopts

from jackstay import AsyncClient, CheckFailedError, Guide, TruncatedError
from jackstay.bench.workload import Row, Workload
from jackstay.cli.generate import ServerFlags

_T = TypeVar("_T")


async def ask(client: AsyncClient, row: Row, guide: Guide | None) -> Any:
    """Text or, under a guide, a value. A guided reply that fails is returned as its error."""
    messages = [message.model_dump() for message in row.messages]
    try:
        return await client.generate(messages, guide, max_tokens=row.max_tokens)
    except (CheckFailedError, TruncatedError) as error:
        return error


async def map_rows(
    work: Callable[[Row], Awaitable[_T]], rows: Iterable[Row], concurrency: int
) -> list[_T]:
    places = asyncio.Semaphore(concurrency)

    async def run(row: Row) -> _T:
        async with places:
            return await work(row)

    return await asyncio.gather(*map(run, rows))


async def main(
    *workloads: Path,
    rows: int | None = None,
    concurrency: int = 16,
    server: ServerFlags | None = None,
) -> None:
    """Print each answer that changed, and the share for the first `rows` of each workload."""

    async def is_kept(row: Row) -> bool | None:
        """None if the model's own answer is not valid."""
        if not row.guide or not row.guide.matches(own := await ask(client, row, None)):
            return None
        guided = await ask(client, row, row.guide)
        if guided != json.loads(own):
            print(f"  own:    {own}\n  guided: {guided!r}", flush=True)
        return guided == json.loads(own)

    async with (server or ServerFlags()).open_async() as client:
        for path in workloads:
            workload = Workload.read(path, rows)
            outcomes = await map_rows(is_kept, workload.rows, concurrency)
            num_kept, num_valid = outcomes.count(True), len(outcomes) - outcomes.count(None)
            print(
                f"{workload.name}: kept {num_kept} of {num_valid} valid answers "
                f"({num_kept / max(num_valid, 1):.1%}), in {len(outcomes)} rows",
                flush=True,
            )


if __name__ == "__main__":
    cyclopts.run(main)
