"""Of the replies that a live server finishes for real schemas, how many are successes.

python benchmarks/schemas_decode.py CORPUS --url grpc://localhost:8001
"""

import asyncio
import random
from collections import Counter
from pathlib import Path
from typing import Any

import cyclopts
from schemas import read_corpus

from jackstay.client import AsyncClient
from jackstay.errors import JackstayError, TruncatedError
from jackstay.guides import Guide

PROMPT = "Write a short, realistic example as JSON."


async def find_outcome(client: AsyncClient, entry: dict[str, Any], max_tokens: int) -> str:
    try:
        guide = Guide.json_schema(entry["schema"])
        reply = await client.reply(PROMPT, guide, max_tokens=max_tokens)
    except TruncatedError:
        return "cut by max_tokens"
    except JackstayError as error:
        print(f"{entry['id']}: {error}", flush=True)
        return error.code
    return "success" if guide.matches(reply.text) else "INVALID SUCCESS"


async def main(
    corpus: Path,
    *,
    url: str | None = None,
    count: int = 200,
    max_tokens: int = 512,
    concurrency: int = 16,
    seed: int = 0,
) -> None:
    """Decode a random sample of the corpus with default settings."""
    entries = random.Random(seed).sample(read_corpus(corpus), count)
    queue, outcomes = iter(entries), Counter[str]()

    async def work(client: AsyncClient) -> None:
        for entry in queue:
            outcome = await find_outcome(client, entry, max_tokens)
            outcomes[outcome] += 1

    async with AsyncClient(url) as client:
        await asyncio.gather(*(work(client) for _ in range(concurrency)))
    for outcome, number in outcomes.most_common():
        print(f"{outcome:20}{number:5}")
    num_finished = count - outcomes["cut by max_tokens"]
    print(f"successes among the {num_finished} not cut: {outcomes['success'] / num_finished:.1%}")


if __name__ == "__main__":
    cyclopts.run(main)
