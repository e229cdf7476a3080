"""The transformers backend beside `transformers.generate`, on whatever device torch has.

It checks greedy output at full precision, then times steps and guided replies. A name from
`random_models.SHAPES` needs no network; any other is a MODEL. Exits with 1 if an output differs.

    python -m benchmarks.accelerator
    python -m benchmarks.accelerator smollm2-135m --workload my_rows.jsonl
"""

import gc
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cyclopts
import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer
from xgrammar.contrib.hf import LogitsProcessor

from benchmarks.random_models import SHAPES, save_random_model
from jackstay import LLM
from jackstay.backends.transformers.devices import choose_device
from jackstay.bench.grading import is_right
from jackstay.bench.workload import Row, Workload
from jackstay.errors import TruncatedError
from jackstay.models.sources import fetch_checkpoint

IN_FLIGHT = (1, 16)
NUM_STEPS = 24
CHECKED_ROWS = 4


class Reference:
    """transformers by itself, with padded batches."""

    def __init__(self, folder: Path, device: torch.device, dtype: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.eos_token
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)

    def compile(self, rows: list[Row]) -> list[Any]:
        """Without free whitespace, which would make its replies longer than ours."""
        size = self._model.config.get_text_config().vocab_size
        vocabulary = xgrammar.TokenizerInfo.from_huggingface(self._tokenizer, vocab_size=size)
        compile_schema = xgrammar.GrammarCompiler(vocabulary).compile_json_schema
        return [compile_schema(json.dumps(row.schema_), any_whitespace=False) for row in rows]

    def generate(self, chats: list[Any], **settings: Any) -> list[str]:
        inputs = self._tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        ).to(self._model.device)
        output = self._model.generate(**inputs, do_sample=False, **settings)
        replies = output[:, inputs["input_ids"].shape[1] :]
        return self._tokenizer.batch_decode(replies, skip_special_tokens=True)

    def answer(self, rows: list[Row], grammars: list[Any], batch_size: int) -> list[str]:
        replies = []
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            replies += self.generate(
                [to_chat(row) for row in rows[batch]],
                max_new_tokens=max(row.max_tokens for row in rows[batch]),
                logits_processor=[LogitsProcessor(grammars[batch])],
            )
        return replies


def to_chat(row: Row) -> list[Any]:
    return [message.model_dump() for message in row.messages]


def answer(llm: LLM, rows: list[Row], in_flight: int) -> list[str]:
    def ask(row: Row) -> str:
        try:
            return llm.reply(to_chat(row), row.guide, max_tokens=row.max_tokens).text
        except TruncatedError:
            return ""

    with ThreadPoolExecutor(in_flight) as pool:
        return list(pool.map(ask, rows))


def measure(work: Callable[[], list[str]]) -> tuple[list[str], float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def open_llm(folder: Path, device: torch.device, dtype: str, **options: Any) -> LLM:
    gc.collect()  # Free the last model's memory on the device.
    torch.cuda.empty_cache()
    return LLM(folder, "transformers", device=str(device), dtype=dtype, max_seq_len=1024, **options)


def check_greedy_output(folder: Path, device: torch.device, rows: list[Row]) -> bool:
    chats = [to_chat(row) for row in rows[:CHECKED_ROWS]]
    reference = Reference(folder, device, "float32")
    expected = [reference.generate([chat], max_new_tokens=NUM_STEPS)[0] for chat in chats]
    del reference
    with open_llm(folder, device, "float32") as llm:
        replies = llm.generate_many(chats, max_tokens=NUM_STEPS)
    num_equal = sum(map(str.__eq__, replies, expected))
    print(f"  Greedy replies that equal transformers' in float32: {num_equal} of {len(chats)}")
    return num_equal == len(chats)


def time_steps(llm: LLM, reference: Reference) -> None:
    """The time that `NUM_STEPS` more tokens add to a reply."""

    def ours(chats: list[Any], length: int) -> list[str]:
        return llm.generate_many(chats, max_tokens=length, min_tokens=length)

    def theirs(chats: list[Any], length: int) -> list[str]:
        return reference.generate(chats, max_new_tokens=length, min_new_tokens=length)

    for size in IN_FLIGHT:
        chats, step_ms = [[{"role": "user", "content": "Go on."}]] * size, []
        for generate in (ours, theirs):
            _, short, long = (
                measure(partial(generate, chats, n))[1] for n in (2, 2, 2 + NUM_STEPS)
            )
            step_ms.append(1000 * (long - short) / NUM_STEPS)
        print(f"  A step of {size:2} sequences: {step_ms[0]:.1f} ms against {step_ms[1]:.1f}")


def time_replies(llm: LLM, reference: Reference, rows: list[Row], counts: tuple[int, int]) -> None:
    """Each side sees a row once. transformers' grammars are compiled before its clock starts."""
    answer(llm, rows[-1:], 1)
    reference.answer(rows[-1:], reference.compile(rows[-1:]), 1)
    for size, count in zip(IN_FLIGHT, counts, strict=True):
        batch, rows = rows[:count], rows[count:]
        ours, our_s = measure(partial(answer, llm, batch, size))
        theirs, their_s = measure(partial(reference.answer, batch, reference.compile(batch), size))
        print(
            f"  Guided replies a second at {size:2} in flight: {len(batch) / our_s:.2f} against "
            f"{len(batch) / their_s:.2f}, {their_s / our_s:.2f}×. "
            f"Right of {len(batch)}: {count_right(batch, ours)} and {count_right(batch, theirs)}"
        )


def count_right(rows: list[Row], replies: list[str]) -> int:
    pairs = zip(rows, replies, strict=True)
    return sum(bool(is_right(reply, row.gold, row.accepted_arguments)) for row, reply in pairs)


def main(
    *models: str,
    device: str | None = None,
    workload: Path = Path(__file__).parent / "workloads" / "slots.jsonl",
    rows: tuple[int, int] = (12, 48),
) -> None:
    """Random weights write strings that never end, so their replies are cut at 48 tokens.

    Args:
        rows: How many to answer at 1 in flight, and at 16.
    """
    chosen = choose_device(device)
    dtype = "float32" if chosen.type == "cpu" else "bfloat16"
    defaults = ["135m"] if chosen.type == "cpu" else ["qwen3-0.6b", "gemma3-1b", "llama-1b"]
    is_exact = True
    for model in models or defaults:
        print(f"{model} on {chosen} in {dtype}: jackstay against transformers.generate")
        requests = Workload.read(workload).rows
        with TemporaryDirectory() as scratch:
            if model in SHAPES:
                texts = [message.content for row in requests for message in row.messages]
                save_random_model(model, folder := Path(scratch), texts, chosen)
                requests = [row.model_copy(update={"max_tokens": 48}) for row in requests]
            else:
                folder = fetch_checkpoint(model).folder
            is_exact &= check_greedy_output(folder, chosen, requests)
            reference = Reference(folder, chosen, dtype)
            with open_llm(folder, chosen, dtype, drafts=False) as llm:
                time_steps(llm, reference)
            with open_llm(folder, chosen, dtype) as llm:
                time_replies(llm, reference, requests, rows)
            del llm, reference
    sys.exit(not is_exact)


if __name__ == "__main__":
    cyclopts.run(main)
