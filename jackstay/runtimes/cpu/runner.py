"""Runs the model: owns the compiled graphs and the KV cache's memory."""

import math
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jackstay.build.openvino_engine import Floats, read_engine
from jackstay.errors import SetupError
from jackstay.runtimes.cpu.graph import build_body, build_head
from jackstay.runtimes.cpu.options import CpuOptions
from jackstay.runtimes.cpu.quiet_openvino import ov
from jackstay.runtimes.cpu.scheduler import Chunk

# Up to this many allowed tokens, their rows of the output layer are cheaper than all of it.
NARROW_MASK_TOKENS = 256


class Runner:
    def __init__(self, engine_dir: Path, options: CpuOptions) -> None:
        description, self._weights = read_engine(engine_dir)
        self.num_logits = len(self._weights["head"])
        properties = {
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32" if description.precision == "float32" else "f16",
            "INFERENCE_NUM_THREADS": options.threads or 0,
            "ENABLE_CPU_PINNING": False,
        }
        core = ov.Core()
        body, head = (
            core.compile_model(build(description.architecture, self._weights), "CPU", properties)
            for build in (build_body, build_head)
        )
        self._body, self._head = body.create_infer_request(), head.create_infer_request()

        ports = [port for port in body.inputs if "_cache." in port.any_name]
        block_shape = [size.get_length() for size in list(ports[0].partial_shape)[1:]]
        dtype = ports[0].element_type.to_dtype()
        block_bytes = len(ports) * math.prod(block_shape) * dtype.itemsize
        self.block_size: int = block_shape[1]
        self.num_blocks: int = options.kv_cache_mib * 2**20 // block_bytes
        if self.num_blocks < 2:
            needed_mib = math.ceil(2 * block_bytes / 2**20)
            raise SetupError(f"This model needs --kv-cache-mib {needed_mib} at the very least.")
        self._cache = np.zeros([len(ports), self.num_blocks, *block_shape], dtype)
        for port, blocks in zip(ports, self._cache, strict=True):
            self._body.set_tensor(port, ov.Tensor(blocks, shared_memory=True))

    def copy_block(self, source: int, target: int) -> None:
        self._cache[:, target] = self._cache[:, source]

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """Feed the chunks. Returns the hidden state at each of their sample offsets, in order."""
        begins = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)]
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        sample_rows = [
            begin + offset
            for begin, chunk in zip(begins, chunks, strict=False)
            for offset in chunk.sample_offsets
        ]
        indices = {
            "past_lens": [chunk.start for chunk in chunks],
            "subsequence_begins": begins,
            "block_indices": [block for chunk in chunks for block in chunk.blocks],
            "block_indices_begins": [0, *accumulate(len(chunk.blocks) for chunk in chunks)],
            "max_context_len": max(chunk.end for chunk in chunks),
            "sample_rows": sample_rows or [0],
        }
        inputs: dict[str, NDArray[Any]] = {
            "embeddings": self._weights["embeddings"][token_ids].astype(np.float32),
            "positions": np.array(positions, np.float32),
            **{name: np.array(values, np.int32) for name, values in indices.items()},
        }
        return _infer(self._body, inputs)[: len(sample_rows)]

    def compute_logits(
        self, hidden: Floats, masks: Sequence[NDArray[np.bool_] | None]
    ) -> list[Floats]:
        """One row per hidden state. Only the entries that its mask allows are meaningful."""
        logits: dict[int, Floats] = {
            row: self._compute_some_logits(hidden[row], np.flatnonzero(mask))
            for row, mask in enumerate(masks)
            if mask is not None and np.count_nonzero(mask) <= NARROW_MASK_TOKENS
        }
        if wide := [row for row in range(len(masks)) if row not in logits]:
            logits.update(zip(wide, _infer(self._head, {0: hidden[wide]}), strict=True))
        return [logits[row] for row in range(len(masks))]

    def _compute_some_logits(self, hidden: Floats, token_ids: NDArray[np.intp]) -> Floats:
        logits = np.full(self.num_logits, -np.inf, np.float32)
        logits[token_ids] = np.einsum("th,h->t", self._weights["head"][token_ids], hidden)
        if "head.scale" in self._weights:
            logits[token_ids] *= self._weights["head.scale"][token_ids, 0]
        return logits


def _infer(request: ov.InferRequest, inputs: dict[Any, NDArray[Any]]) -> Floats:
    """The result is a view, valid until the request runs again."""
    return request.infer(inputs, share_inputs=True, share_outputs=True)[0]
