"""How close the 8-bit CPU engine stays to transformers at full precision.

python -m benchmarks.quality smollm2-135m benchmarks/workloads/*.jsonl
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import cyclopts
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from jackstay.backends.openvino.runner import OpenVinoRunner
from jackstay.backends.openvino.stored_engine import export_engine
from jackstay.config import CpuOptions
from jackstay.engine.blocks import BlockTable
from jackstay.engine.sequence import Chunk, Sequence
from jackstay.models.sources import fetch_checkpoint
from jackstay.models.tokenizer import Tokenizer


class Agreement(NamedTuple):
    num_positions: int
    mean_kl: float
    top_1: float


@torch.no_grad()
def compare_with_transformers(
    runner: OpenVinoRunner, checkpoint_dir: Path, prompts: list[list[int]], reply_tokens: int = 0
) -> Agreement:
    """Over each prompt and transformers' greedy reply. A shared prefix counts once."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint_dir, dtype=torch.float32)
    scores: dict[tuple[int, ...], tuple[float, bool]] = {}
    for tokens in prompts:
        if reply_tokens:
            prompt = torch.tensor([tokens])
            tokens = model.generate(prompt, max_new_tokens=reply_tokens, do_sample=False)[
                0
            ].tolist()
        exact = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        sequence = Sequence(tokens, table=BlockTable(list(range(runner.num_blocks))))
        hidden = runner.forward([Chunk(sequence, 0, tokens, list(range(len(tokens))))])
        logits = np.array(runner.compute_logits(hidden, [None] * len(tokens)))
        ours = torch.from_numpy(logits).log_softmax(-1)
        divergences = (exact.exp() * (exact - ours)).sum(-1).tolist()
        agreements = (exact.argmax(-1) == ours.argmax(-1)).tolist()
        for position, score in enumerate(zip(divergences, agreements, strict=True)):
            scores[tuple(tokens[: position + 1])] = score
    mean_kl, top_1 = np.mean(list(scores.values()), axis=0)
    return Agreement(len(scores), mean_kl, top_1)


def main(model: str, *workloads: Path, rows: int = 16, reply_tokens: int = 32) -> None:
    """Compare next-token distributions on the first rows of each workload."""
    checkpoint_dir = fetch_checkpoint(model).folder
    tokenizer = Tokenizer(checkpoint_dir)
    prompts = [
        tokenizer.hf.apply_chat_template(
            json.loads(line)["messages"], add_generation_prompt=True, return_dict=False
        )
        for workload in workloads
        for line in workload.read_text(encoding="utf-8").splitlines()[:rows]
    ]
    with TemporaryDirectory() as engine_dir:
        export_engine(checkpoint_dir, Path(engine_dir), "int8")
        runner = OpenVinoRunner(Path(engine_dir), CpuOptions())
        result = compare_with_transformers(runner, checkpoint_dir, prompts, reply_tokens)
    print(f"{result.num_positions} positions: KL {result.mean_kl:.4f}, top-1 {result.top_1:.1%}")


if __name__ == "__main__":
    cyclopts.run(main)
