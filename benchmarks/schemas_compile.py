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
from pathlib import Path

import cyclopts
import numpy as np
import xgrammar
from schemas import read_corpus

from jackstay.build.sources import fetch_checkpoint
from jackstay.errors import GuideError
from jackstay.guides import Compiler, Guide
from jackstay.tokenizer import Tokenizer


def main(
    corpus: Path, *, model: str = "smollm2-135m", every: int = 1, extra_properties: bool = False
) -> None:
    """Print percentiles of the times. `every` takes a part of the corpus."""
    tokenizer = Tokenizer(fetch_checkpoint(model, weights=False).folder)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer.hf)
    peers = [xgrammar.GrammarCompiler(info, cache_enabled=each) for each in (False, True)]
    times_s = []
    with Compiler(tokenizer) as compiler:
        for entry in read_corpus(corpus, every=every):
            source = json.dumps(entry["schema"])
            with contextlib.suppress(GuideError, RuntimeError):
                marks = [time.perf_counter()]
                compiler.compile(Guide.json_schema(entry["schema"], extra_properties))
                marks.append(time.perf_counter())
                for peer in peers:
                    peer.compile_json_schema(source)
                    marks.append(time.perf_counter())
                times_s.append(np.diff(marks))
    print(f"{len(times_s)} schemas")
    print(f"{'jackstay':>17}{'xgrammar':>12}{'ratio':>8}{'with cache':>12}{'ratio':>8}")
    for percentile in (50, 90, 99):
        ours, *theirs = np.percentile(times_s, percentile, axis=0) * 1000
        cells = "".join(f"{each:9.2f} ms{ours / each:8.3f}" for each in theirs)
        print(f"p{percentile:<4}{ours:9.2f} ms{cells}")


if __name__ == "__main__":
    cyclopts.run(main)
