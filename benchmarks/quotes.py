"""What quotes do to extracted values, and what a long source costs.

python -m benchmarks.quotes values benchmarks/workloads/slots.jsonl --url URL
python -m benchmarks.quotes cost LONG_TEXT.txt [--engine xgrammar]
"""

import json
import re
import statistics
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from cyclopts import App

from benchmarks.kept_answers import ask, map_rows
from jackstay import AsyncClient, Guide, Quote
from jackstay.bench.workload import Row, Workload
from jackstay.cli.generate import ServerFlags
from jackstay.guides import Compiler
from jackstay.guides.translation import GrammarEngine

app = App()


@app.command
async def values(
    workload: Path,
    *,
    rows: int | None = None,
    concurrency: int = 16,
    server: ServerFlags | None = None,
) -> None:
    """Ask for each row's fields as plain strings and as quotes, and count the values.

    A value is invented if the last message does not hold it, and right if it equals the gold one.
    """
    chosen = Workload.read(workload, rows).rows
    async with (server or ServerFlags()).open_async() as client:
        both = await map_rows(partial(_count_both, client), chosen, concurrency)
    num_gold = sum(value is not None for row in chosen for value in row.gold.values())
    print(f"{len(chosen)} rows, {num_gold} gold values")
    for name, counts in zip(("strings", "quotes"), zip(*both, strict=True), strict=True):
        total: Counter[str] = sum(counts, Counter())
        columns = ("written", "right", "invented", "failed replies")
        print(f"{name:8}", ", ".join(f"{total[column]} {column}" for column in columns))


async def _count_both(client: AsyncClient, row: Row) -> list[Counter[str]]:
    assert row.schema_
    fields = {key: field | {"format": "quote"} for key, field in row.schema_["properties"].items()}
    quoted = Guide.json_schema(row.schema_ | {"properties": fields})
    return [_count(await ask(client, row, guide), row) for guide in (row.guide, quoted)]


def _count(reply: dict[str, str | None] | Exception, row: Row) -> Counter[str]:
    if isinstance(reply, Exception):
        return Counter({"failed replies": 1})
    written = {key: value for key, value in reply.items() if isinstance(value, str)}
    return Counter(
        written=len(written),
        right=sum(value == row.gold.get(key) for key, value in written.items()),
        invented=sum(value not in row.messages[-1].content for value in written.values()),
    )


@app.command
def cost(
    text: Path,
    *,
    words: tuple[int, ...] = (500, 5_000, 50_000),
    engine: GrammarEngine = "llguidance",
    model: str = "smollm2-135m",
) -> None:
    """Time the masks for a quote of 20 words, from sources of the first `words` of a text."""
    source = text.read_text(encoding="utf-8")
    spans = [word.span() for word in re.finditer(r"\S+", source)]
    plain = Guide.json_schema(Quote)
    with Compiler.for_model(model, engines=[engine]) as compiler:
        compiler.compile(plain.quoting(source[:100]))  # Starts the engine.
        for count in words:
            guide = plain.quoting(source[: spans[count - 1][1]])
            reply = json.dumps(
                source[spans[count - 30][0] : spans[count - 11][1]], ensure_ascii=False
            )
            if not _time_guide(f"{count} words", compiler, guide, reply):
                _time_guide("  its retry", compiler, replace(guide, failed_reply=reply), reply)


def _time_guide(name: str, compiler: Compiler, guide: Guide, reply: str) -> bool:
    """Returns whether the masks are exact."""
    start = time.perf_counter()
    compiled = compiler.compile(guide)
    compile_s = time.perf_counter() - start
    matcher, bitmask = compiled.new_matcher(), compiler.vocabulary.allocate_bitmask()
    masks_ms = []
    for token_id in compiler.vocabulary.tokenize(reply):
        start = time.perf_counter()
        matcher.fill_bitmask(bitmask)
        masks_ms.append((time.perf_counter() - start) * 1000)
        matcher.consume([token_id])
    start = time.perf_counter()
    guide.check(reply)
    guide.find_quotes(reply)
    check_ms = (time.perf_counter() - start) * 1000
    print(
        f"{name}: {'exact' if compiled.is_exact else 'loose'} masks, ready in {compile_s:.2f} s; "
        f"a mask takes {statistics.median(masks_ms):.2f} ms, at most {max(masks_ms):.1f}; "
        f"check and offsets {check_ms:.1f} ms"
    )
    return compiled.is_exact


if __name__ == "__main__":
    app()
