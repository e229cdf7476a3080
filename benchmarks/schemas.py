"""How many real schemas the masks and the final check get right.

    python benchmarks/schemas.py CORPUS [--engine xgrammar]

CORPUS is gzipped JSON Lines of {"id", "schema", "tests": [{"valid", "data"}]}, as in MaskBench. A
schema passes if every valid instance gets through and no invalid one does.
"""

import gzip
import json
from collections import Counter
from pathlib import Path
from typing import Any

import cyclopts

from jackstay.errors import GuideError
from jackstay.guides import Compiler, Guide
from jackstay.guides.compiled import CompiledGuide


def read_corpus(path: Path, start: int = 0, every: int = 1) -> list[dict[str, Any]]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines][start::every]


def find_faults(compiled: CompiledGuide, entry: dict[str, Any]) -> dict[str, str]:
    """An example of each kind of fault that a schema shows."""
    faults = {}
    for test in entry["tests"]:
        text = json.dumps(test["data"], ensure_ascii=False)
        stop, is_passed = compiled.find_mismatch(text), compiled.guide.matches(text)
        if test["valid"] and stop is not None:
            faults["valid masked"] = f"{text[max(stop - 60, 0) : stop]} >>> {text[stop:][:40]}"
        if test["valid"] and not is_passed:
            faults["valid failed the check"] = text[:100]
        if not test["valid"] and stop is None:
            fault = "invalid let through" if is_passed else "invalid left to the check"
            faults[fault] = ", ".join(sorted({each.keyword for each in compiled.unmasked}))
    return faults


def main(
    corpus: Path,
    *,
    engine: str = "auto",
    model: str = "smollm2-135m",
    start: int = 0,
    every: int = 1,
) -> None:
    """Print each fault, then the totals. `start` and `every` take a part of the corpus."""
    entries = read_corpus(corpus, start, every)
    counts: Counter[str] = Counter()
    with Compiler.for_model(model) as compiler:
        for entry in entries:
            try:
                guide = Guide.json_schema(entry["schema"], extra_properties=True)
                faults = find_faults(compiler.compile(guide, engine), entry)
            except GuideError as error:
                faults = {"refused": str(error)}
            for fault, example in faults.items():
                print(f"{entry['id']}: {fault}: {example}", flush=True)
            counts.update(faults.keys())
            counts["pass"] += faults.keys() <= {"invalid left to the check"}
            counts["pass by the masks alone"] += faults.keys() <= {"valid failed the check"}
    print(f"\n{len(entries)} schemas, engine {engine}")
    for name, count in counts.most_common():
        print(f"{name:28}{count:5}{count / len(entries):8.2%}")
    if not counts["invalid let through"]:
        print("no invalid instance was let through")


if __name__ == "__main__":
    cyclopts.run(main)
