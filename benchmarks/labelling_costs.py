"""What labelling costs: the search of many examples, and asking for confidence.

python benchmarks/labelling_costs.py search --examples 10000
python benchmarks/labelling_costs.py confidence benchmarks/workloads/intents.jsonl
"""

import argparse
import asyncio
import random
import string
import time
from pathlib import Path

import jackstay
from jackstay.bench.workload import Workload
from jackstay.client.batch import Job, PromptTemplate
from jackstay.client.batch.examples import Examples

NUM_LABELS = 100
NUM_QUERIES = 300


def time_search(flags: argparse.Namespace) -> None:
    """On made-up texts of 15 words, whose frequencies follow Zipf's law as a language's do."""
    chance = random.Random(0)
    letters = string.ascii_lowercase
    words = ["".join(chance.choices(letters, k=chance.randint(2, 9))) for _ in range(5000)]
    frequencies = [1 / rank for rank in range(1, len(words) + 1)]
    texts = [
        " ".join(chance.choices(words, frequencies, k=15))
        for _ in range(flags.examples + NUM_QUERIES)
    ]
    labels = words[-NUM_LABELS:]
    rows = [{"text": text, "label": chance.choice(labels)} for text in texts[NUM_QUERIES:]]
    job = Job([], None, PromptTemplate("{{ text }}"), jackstay.Guide.choice(labels), gold="label")
    start = time.process_time()
    examples = Examples(job, rows)
    asyncio.run(examples.build_index())
    indexed = time.process_time()
    for text in texts[:NUM_QUERIES]:
        examples.pose(text, text)
    row_ms = 1000 * (time.process_time() - indexed) / NUM_QUERIES
    print(f"{indexed - start:.1f} s of CPU to index, {row_ms:.2f} ms a row to search and vote")


def time_confidence(flags: argparse.Namespace) -> None:
    """The two sides take turns. Each turn has a cache of its own, so that none helps another."""
    workload = Workload.read(flags.workload, flags.limit).rows
    rows = [{"chat": [turn.model_dump() for turn in row.messages]} for row in workload]
    seconds = {False: 0.0, True: 0.0}
    with jackstay.LLM(flags.model, "cpu") as llm:
        for turn, logprobs in enumerate([True, *[False, True, True, False] * flags.rounds]):
            start = time.perf_counter()
            labelled = jackstay.label(
                rows,
                output=workload[0].guide,
                messages="chat",
                client=llm,
                progress=False,
                max_tokens=workload[0].max_tokens,
                logprobs=logprobs,
                cache_salt=str(turn),
            )
            if any(("confidence" in row) != logprobs or "error" in row for row in labelled.rows):
                raise SystemExit(f"rows failed: {labelled.notes}")
            if turn:  # The first only warms up.
                seconds[logprobs] += time.perf_counter() - start
    without, with_it = (2 * flags.rounds * len(rows) / seconds[side] for side in (False, True))
    print(f"{without:.2f} rows/s without confidence, {with_it:.2f} with: {with_it / without:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    search = commands.add_parser("search")
    search.add_argument("--examples", type=int, default=10_000)
    search.set_defaults(run=time_search)
    confidence = commands.add_parser("confidence")
    confidence.add_argument("workload", type=Path, help="its rows must share one schema")
    confidence.add_argument("--model", default="smollm2-135m")
    confidence.add_argument("--limit", type=int, default=32, help="use only this many rows")
    confidence.add_argument("--rounds", type=int, default=2)
    confidence.set_defaults(run=time_confidence)
    flags = parser.parse_args()
    flags.run(flags)


if __name__ == "__main__":
    main()
