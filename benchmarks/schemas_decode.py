"""How many replies to real schemas finish as successes, with loop handling on and off.

python -m benchmarks.schemas_decode CORPUS
"""

import asyncio
import json
import random
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import cyclopts

from benchmarks.schemas import read_corpus
from jackstay import AsyncLLM, Guide, JackstayError, TruncatedError

PROMPT = "Write an example of this as JSON."
MAX_SCHEMA_CHARS = 2500
MAX_TOKENS = 512


class Outcome(NamedTuple):
    kind: str
    text: str


def draw_schemas(corpus: Path, count: int, seed: int) -> list[Any]:
    schemas = [entry["schema"] for entry in read_corpus(corpus)]
    short = [schema for schema in schemas if len(json.dumps(schema)) < MAX_SCHEMA_CHARS]
    return random.Random(seed).sample(short, count)


async def decode_all(model: str, schemas: list[Any], describe: bool, **flags: Any) -> list[Outcome]:
    async def decode(schema: Any) -> Outcome:
        try:
            guide = Guide.json_schema(schema)
            async with in_flight:
                reply = await llm.reply(
                    PROMPT, guide, max_tokens=MAX_TOKENS, describe_guide=describe
                )
        except TruncatedError as error:
            return Outcome("cut in a loop" if "a loop" in str(error) else "cut", error.partial_text)
        except JackstayError as error:
            return Outcome(error.code, str(error))
        if not guide.matches(reply.text):
            return Outcome("INVALID SUCCESS", reply.text)
        return Outcome(
            "success" if reply.num_attempts == 1 else "success, attempts > 1", reply.text
        )

    in_flight = asyncio.Semaphore(32)
    async with AsyncLLM(model, "cpu", **flags) as llm:
        return await asyncio.gather(*map(decode, schemas))


def report(handled: list[Outcome], unhandled: list[Outcome]) -> None:
    for name, outcomes in ("Default", handled), ("With one attempt", unhandled):
        kinds = Counter(outcome.kind for outcome in outcomes)
        num_successes = sum(count for kind, count in kinds.items() if kind.startswith("success"))
        print(f"{name}: {num_successes / len(outcomes):.1%} successes", dict(kinds.most_common()))
    same = [on == off for on, off in zip(handled, unhandled, strict=True) if off.kind == "success"]
    print(f"Of the {len(same)} successes with one attempt, {sum(same)} are the same by default")


async def main(
    corpus: Path,
    *,
    model: str = "smollm2-360m",
    count: int = 200,
    seed: int = 0,
    describe_guide: bool = False,
) -> None:
    """Decode a random sample of the corpus's short schemas, greedily."""
    schemas = draw_schemas(corpus, count, seed)
    handled = await decode_all(model, schemas, describe_guide)
    report(handled, await decode_all(model, schemas, describe_guide, max_attempts=1))


if __name__ == "__main__":
    cyclopts.run(main)
