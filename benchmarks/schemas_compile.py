"""How long a new schema takes to be ready, beside xgrammar's own compiler in the same run.

    python benchmarks/schemas_compile.py CORPUS

Ours counts everything from the schema's text to the first mask, with the validator. xgrammar's
counts `compile_json_schema` with its default threads. Schemas that either refuses are left out.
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
    """Print percentiles of both times. `every` takes a part of the corpus."""
    tokenizer = Tokenizer(fetch_checkpoint(model, weights=False).folder)
    peer = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer.hf))
    times_s = []
    with Compiler(tokenizer) as compiler:
        for entry in read_corpus(corpus, every=every):
            source = json.dumps(entry["schema"])
            with contextlib.suppress(GuideError, RuntimeError):
                start = time.perf_counter()
                compiler.compile(Guide.from_wire("json_schema", source, extra_properties))
                middle = time.perf_counter()
                peer.compile_json_schema(source)
                times_s.append((middle - start, time.perf_counter() - middle))
    print(f"{len(times_s)} schemas\n{'':5}{'jackstay':>12}{'xgrammar':>12}{'ratio':>8}")
    for percentile in (50, 90, 99):
        ours, theirs = np.percentile(times_s, percentile, axis=0) * 1000
        print(f"p{percentile:<4}{ours:9.2f} ms{theirs:9.2f} ms{ours / theirs:8.3f}")


if __name__ == "__main__":
    cyclopts.run(main)
