"""How close the quantized CPU engines, and llama.cpp's files, stay to full precision.

python -m benchmarks.quality smollm2-135m benchmarks/workloads/*.jsonl
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cyclopts
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from jackstay.backends.openvino.runner import OpenVinoRunner
from jackstay.backends.prepare import prepare
from jackstay.config import CpuOptions, ModelSettings, Quantization
from jackstay.engine.blocks import BlockTable
from jackstay.engine.sequence import Chunk, Sequence
from jackstay.models.sources import fetch_checkpoint
from jackstay.models.tokenizer import Tokenizer

Reference = list[tuple[list[int], torch.Tensor]]
"""Texts, each with its logits at full precision."""


class Agreement(NamedTuple):
    num_positions: int
    mean_kl: float
    top_1: float

    def __str__(self) -> str:
        return f"KL {self.mean_kl:.4f}, top-1 {self.top_1:.1%}, {self.num_positions} positions"


def make_reference(
    checkpoint_dir: Path, prompts: list[list[int]], reply_tokens: int = 0
) -> Reference:
    """Each prompt with transformers' greedy reply."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint_dir, dtype=torch.float32)
    if reply_tokens:
        generate = partial(model.generate, max_new_tokens=reply_tokens, do_sample=False)
        prompts = [generate(torch.tensor([tokens]))[0].tolist() for tokens in prompts]
    return [(tokens, run_transformers(model, tokens)) for tokens in prompts]


@torch.no_grad()
def run_transformers(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(torch.tensor([tokens])).logits[0]


def run_engine(runner: OpenVinoRunner, tokens: list[int]) -> torch.Tensor:
    sequence = Sequence(tokens, table=BlockTable(list(range(runner.num_blocks))))
    hidden = runner.forward([Chunk(sequence, 0, tokens, list(range(len(tokens))))])
    return torch.from_numpy(np.array(runner.compute_logits(hidden, [None] * len(tokens))))


def compare(reference: Reference, run: Callable[[list[int]], torch.Tensor]) -> Agreement:
    """A prefix that several texts share counts once."""
    scores: dict[tuple[int, ...], tuple[float, bool]] = {}
    for tokens, logits in reference:
        exact, other = logits.log_softmax(-1), run(tokens).log_softmax(-1)
        divergences = (exact.exp() * (exact - other)).sum(-1).tolist()
        agreements = (exact.argmax(-1) == other.argmax(-1)).tolist()
        for position, score in enumerate(zip(divergences, agreements, strict=True)):
            scores[tuple(tokens[: position + 1])] = score
    mean_kl, top_1 = np.mean(list(scores.values()), axis=0)
    return Agreement(len(scores), mean_kl, top_1)


def compare_engine(reference: Reference, model: str, quantization: Quantization) -> Agreement:
    engine_dir = prepare(model, ModelSettings(backend="cpu", quantization=quantization)).engine_dir
    assert engine_dir
    return compare(reference, partial(run_engine, OpenVinoRunner(engine_dir, CpuOptions())))


def compare_gguf(reference: Reference, file: Path) -> Agreement:
    """transformers expands the weights, so llama.cpp's rounding of activations is left out."""
    model = AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype=torch.float32
    )
    return compare(reference, partial(run_transformers, model))


def main(
    model: str,
    *workloads: Path,
    rows: int = 16,
    reply_tokens: int = 32,
    quantization: tuple[Quantization, ...] = ("int8",),
    gguf: tuple[Path, ...] = (),
) -> None:
    """Compare next-token distributions on the first rows of each workload.

    Parameters
    ----------
    quantization
        An engine to compare. Repeat the flag for each.
    gguf
        A file of the same model to compare, which needs the package gguf. Repeat it for each.
    """
    checkpoint_dir = fetch_checkpoint(model).folder
    tokenizer = Tokenizer(checkpoint_dir)
    prompts = [
        tokenizer.hf.apply_chat_template(
            json.loads(line)["messages"], add_generation_prompt=True, return_dict=False
        )
        for workload in workloads
        for line in workload.read_text(encoding="utf-8").splitlines()[:rows]
    ]
    reference = make_reference(checkpoint_dir, prompts, reply_tokens)
    for name in quantization:
        print(f"{name}: {compare_engine(reference, model, name)}", flush=True)
    for file in gguf:
        print(f"{file.name}: {compare_gguf(reference, file)}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
