"""Accuracy of `jackstay.label` on a CSV with the columns `text` and `label`, by method.

    python benchmarks/labelling.py rows.csv --examples examples.csv --methods bm25 embeddings

With `--save-in`, a run that is stopped goes on where it was.
"""

import argparse
import csv
import time
from pathlib import Path
from typing import Any

import jackstay

METHODS = ("plain", "calibrate", "bm25", "embeddings")


def read_labels(path: Path) -> set[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["label"] for row in csv.DictReader(file)}


def choose_settings(method: str, labels: list[str], flags: argparse.Namespace) -> dict[str, Any]:
    if method in ("plain", "calibrate"):
        listing = f"Label the request with one of these intents: {', '.join(labels)}."
        return {"prompt": f"{listing}\n\nRequest: {{{{ text }}}}", "calibrate": method != "plain"}
    embeddings = flags.embeddings if method == "embeddings" else None
    return {"prompt": "{{ text }}", "examples": flags.examples, "embeddings": embeddings}


def describe(rows: list[dict[str, Any]]) -> str:
    ordered = sorted(rows, key=lambda row: row.get("confidence", 0))
    is_wrong = [row.get("output") != row["input"]["label"] for row in ordered]
    return (
        f"{1 - sum(is_wrong) / len(rows):.1%} of {len(rows)} rows right; the least confident "
        f"quarter holds {sum(is_wrong[: len(rows) // 4])} of {sum(is_wrong)} errors"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--examples", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--model", default="smollm2-360m")
    parser.add_argument("--embeddings", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--limit", type=int, help="use only this many rows")
    parser.add_argument("--save-in", type=Path, help="a folder for the outputs")
    flags = parser.parse_args()
    labels = sorted(read_labels(flags.rows) | read_labels(flags.examples))
    with jackstay.LLM(flags.model, "cpu", threads=flags.threads) as llm:
        for method in flags.methods:
            start = time.perf_counter()
            labelled = jackstay.label(
                flags.rows,
                output=labels,
                client=llm,
                gold="label",
                limit=flags.limit,
                save_to=flags.save_in and flags.save_in / f"{flags.rows.stem}-{method}.jsonl",
                **choose_settings(method, labels, flags),
            )
            elapsed_s = time.perf_counter() - start
            print(f"{method}: {describe(labelled.rows)}; {elapsed_s:.0f} s", flush=True)


if __name__ == "__main__":
    main()
