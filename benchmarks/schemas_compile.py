"""How long a new schema takes to be ready, beside xgrammar's own compiler in the same run.

    python benchmarks/schemas_compile.py CORPUS

Ours counts everything from the schema as a dict to the first mask, with the validator. xgrammar's
counts only `compile_json_schema`, with its default threads. It is timed twice: from scratch, and
with its cache, which carries the masks of rules over from earlier schemas. Schemas that either
refuses are left out.
"""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
import xgrammar
from schemas import read_corpus

from jackstay.errors import GuideError
from jackstay.guides import Compiler, Guide
from jackstay.models.sources import fetch_checkpoint
from jackstay.models.tokenizer import Tokenizer


def measure_s(call: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def main(corpus: Path, *, model: str = "smollm2-135m", every: int = 1) -> None:
    """Print percentiles of the times. `every` takes a part of the corpus."""
    tokenizer = Tokenizer(fetch_checkpoint(model, weights=False).folder)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer.hf)
    fresh, caching = (xgrammar.GrammarCompiler(info, cache_enabled=on) for on in (False, True))
    rows = []
    with Compiler(tokenizer) as compiler:

        def compile_(schema: Any, extra_properties: bool) -> None:
            compiler.compile(Guide.json_schema(schema, extra_properties))

        for entry in read_corpus(corpus, every=every):
            source = json.dumps(schema := entry["schema"])
            with contextlib.suppress(GuideError, RuntimeError):
                row = {
                    "jackstay": measure_s(compile_, schema, False),
                    "xgrammar, no cache": measure_s(fresh.compile_json_schema, source),
                    "jackstay, extra_properties": measure_s(compile_, schema, True),
                    "xgrammar, with cache": measure_s(caching.compile_json_schema, source),
                }
                rows.append(row)
    print(f"{f'{len(rows)} schemas, in ms':28}{'p50':>8}{'p90':>8}{'p99':>8}")
    for name in sorted(rows[0]):
        times_ms = np.percentile([row[name] for row in rows], (50, 90, 99)) * 1000
        print(f"{name:28}" + "".join(f"{each:8.1f}" for each in times_ms))


if __name__ == "__main__":
    cyclopts.run(main)
