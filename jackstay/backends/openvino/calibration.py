"""What a model's matrices typically get as input, recorded while the model writes text freely.

The model is its own source of text, so a build needs no data set.
"""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jackstay.backends.openvino.runner import OpenVinoRunner
from jackstay.backends.openvino.stored_engine import read_engine
from jackstay.config import CpuOptions
from jackstay.engine.blocks import BlockTable
from jackstay.engine.sequence import Chunk, Sequence

_NUM_TEXTS = 16
_TEXT_TOKENS = 128

Inputs = dict[str, NDArray[np.float32]]
"""One row per token, by the name of the matrix that takes it."""


class _Recorder(OpenVinoRunner):
    exposes_inputs = True

    def count_min_rows(self, num_chunks: int) -> int:
        return 1

    def read_inputs(self) -> Inputs:
        ports = self._body.model_outputs[1:]
        return {port.any_name: self._body.get_tensor(port).data.copy() for port in ports}


def record_inputs(engine_dir: Path, start_token_id: int | None) -> Inputs:
    """Half of the texts begin with the model's start token, and the others with a random one."""
    runner = _Recorder(engine_dir, CpuOptions(kv_cache_mib=_measure_kv_cache_mib(engine_dir)))
    random = np.random.default_rng(0)
    first_tokens = random.integers(runner.num_logits, size=_NUM_TEXTS)
    if start_token_id is not None:
        first_tokens[::2] = start_token_id
    blocks = np.arange(_NUM_TEXTS * _TEXT_TOKENS // runner.block_size).reshape(_NUM_TEXTS, -1)
    texts = [
        Sequence([token], table=BlockTable(own))
        for token, own in zip(first_tokens.tolist(), blocks.tolist(), strict=True)
    ]
    steps = defaultdict(list)
    for position in range(_TEXT_TOKENS):
        hidden = runner.forward([Chunk(text, position, text.tokens[-1:], [0]) for text in texts])
        for name, rows in runner.read_inputs().items():
            steps[name].append(rows)
        for text, logits in zip(
            texts, runner.compute_logits(hidden, [None] * len(texts)), strict=True
        ):
            text.tokens.append(int(np.argmax(logits + random.gumbel(size=len(logits)))))
    return {name: np.concatenate(steps.pop(name)) for name in list(steps)}


def _measure_kv_cache_mib(engine_dir: Path) -> int:
    shape = read_engine(engine_dir)[0].architecture
    token_bytes = shape.num_layers * 2 * shape.num_kv_heads * shape.head_size * 2
    return math.ceil(_NUM_TEXTS * _TEXT_TOKENS * token_bytes / 2**20)
