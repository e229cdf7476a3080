"""Runs the model: owns the compiled graphs and the KV cache's memory."""

import math
import mmap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jackstay.backends.openvino.batch import Batch, round_up_rows
from jackstay.backends.openvino.graph import build_body, build_head
from jackstay.backends.openvino.processor import has_vnni
from jackstay.backends.openvino.quiet_openvino import ov
from jackstay.backends.openvino.stored_engine import ZERO_POINT, read_engine, release_pages
from jackstay.backends.openvino.weights import Floats
from jackstay.config import CpuOptions
from jackstay.engine.blocks import BlockTable, count_fitting_blocks
from jackstay.engine.runner import Sample, sample_on_host
from jackstay.engine.sampler import Mask, SamplePoint
from jackstay.engine.sequence import Chunk, Sequence

NARROW_MASK_TOKENS = 256
"""Up to this many allowed tokens, their rows of the output layer are cheaper than all of it."""
ACTIVATION_GROUP_SIZE = 64
"""How many activations share an 8-bit scale."""
VNNI_STEADY_ROWS = 6
SMALL_KERNEL_ROWS = 4
"""Without VNNI, a product of fewer rows takes another kernel, which rounds differently."""


class OpenVinoRunner:
    max_step_tokens = 256
    exposes_inputs = False

    def __init__(self, engine_dir: Path, options: CpuOptions) -> None:
        description, self._weights = read_engine(engine_dir)
        self.num_logits = len(self._weights["head"])
        has_small_kernel = description.precision in ("int8", "w8a8") and not has_vnni()
        self._min_product_rows = SMALL_KERNEL_ROWS if has_small_kernel else 1
        self._steady_rows = VNNI_STEADY_ROWS if has_vnni() else self._min_product_rows
        group_size = ACTIVATION_GROUP_SIZE if has_vnni() else 0
        properties = {
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32" if description.precision == "float32" else "f16",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": group_size,
            "INFERENCE_NUM_THREADS": options.threads or 0,
            "ENABLE_CPU_PINNING": False,
        }
        core = ov.Core()
        graphs = (
            build_body(description.architecture, self._weights, self.exposes_inputs),
            build_head(description.architecture, self._weights),
        )
        body, head = (core.compile_model(graph, "CPU", properties) for graph in graphs)
        self._body, self._head = body.create_infer_request(), head.create_infer_request()

        ports = [port for port in body.inputs if "_cache." in port.any_name]
        block_shape = [size.get_length() for size in list(ports[0].partial_shape)[1:]]
        dtype = ports[0].element_type.to_dtype()
        block_bytes = len(ports) * math.prod(block_shape) * dtype.itemsize
        self.block_size: int = block_shape[1]
        self.num_blocks = count_fitting_blocks(options.kv_cache_mib, block_bytes)
        self._scratch_block = self.num_blocks
        self._cache = np.zeros([len(ports), self.num_blocks + 1, *block_shape], dtype)
        for port, blocks in zip(ports, self._cache, strict=True):
            self._body.set_tensor(port, ov.Tensor(blocks, shared_memory=True))

        self._time_step(2)
        release_pages(self._weights)  # The first step has copied them into OpenVINO's own layout.

    def run(self, chunks: list[Chunk], points: list[SamplePoint]) -> list[Sample]:
        masks = [point.mask for point in points]
        return sample_on_host(self.compute_logits(self.forward(chunks), masks), points)

    def copy_block(self, source: int, target: int) -> None:
        self._cache[:, target] = self._cache[:, source]

    def count_min_rows(self, num_chunks: int) -> int:
        """Never one: OpenVINO has a second attention kernel for lone tokens, which rounds
        differently, and a reply must not depend on how it was batched.

        A step takes a third longer when its row count differs from the last step's. So a sequence
        that runs alone is padded to a count that fits most of its drafts, where rows are cheap.
        """
        return max(self._steady_rows if num_chunks == 1 else 0, 2)

    def forward(self, chunks: list[Chunk]) -> Floats:
        """Feed the chunks. Returns the hidden state at each of their sample offsets, in order."""
        min_rows = self.count_min_rows(len(chunks))
        batch = Batch(
            chunks, min_rows, self._min_product_rows, self._scratch_block, self.block_size
        )
        indices = {
            "past_lens": batch.past_lens,
            "subsequence_begins": batch.subsequence_begins,
            "block_indices": batch.block_indices,
            "block_indices_begins": batch.block_indices_begins,
            "max_context_len": max(batch.positions) + 1,
            "sample_rows": batch.sample_rows,
        }
        inputs: dict[str, NDArray[Any]] = {
            "embeddings": self._weights["embeddings"][batch.token_ids].astype(np.float32),
            "positions": np.array(batch.positions, np.float32),
            **{name: np.array(values, np.int32) for name, values in indices.items()},
        }
        return _infer(self._body, inputs)[: batch.num_samples]

    def compute_logits(self, hidden: Floats, masks: list[Mask | None]) -> list[Floats]:
        """One row per hidden state. Only the entries that its mask allows are meaningful."""
        logits: dict[int, Floats] = {
            row: self._compute_some_logits(hidden[row], np.flatnonzero(mask))
            for row, mask in enumerate(masks)
            if mask is not None and np.count_nonzero(mask) <= NARROW_MASK_TOKENS
        }
        if wide := [row for row in range(len(masks)) if row not in logits]:
            padded = np.resize(wide, round_up_rows(max(len(wide), self._min_product_rows)))
            logits.update(zip(wide, _infer(self._head, {0: hidden[padded]}), strict=False))
        return [logits[row] for row in range(len(masks))]

    def _time_step(self, num_rows: int, num_samples: int = 1) -> float:
        """Run a step of this size on scratch memory, which also generates its code."""
        sequence = Sequence([], table=BlockTable([self._scratch_block] * num_rows))
        started = time.perf_counter()
        hidden = self.forward([Chunk(sequence, 0, [0] * num_rows, list(range(num_samples)))])
        self.compute_logits(hidden, [None] * num_samples)
        return time.perf_counter() - started

    def warm_up(self) -> Iterator[None]:
        max_rows = self.max_step_tokens + 32  # Drafts and padding come on top of the limit.
        for size in sorted({round_up_rows(rows) for rows in range(2, max_rows + 1)}):
            if self._time_step(size, size if size <= 64 else 1) > 0.3:
                break  # Steps this slow take far longer than generating their code.
            yield
        # In a virtual machine, a page's first write can cost as much as computing its content.
        for pages in np.array_split(self._cache.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE], 256):
            pages |= 0
            yield

    def _compute_some_logits(self, hidden: Floats, token_ids: NDArray[np.intp]) -> Floats:
        rows = self._weights["head"][token_ids].astype(np.float32)
        if "head.scale" in self._weights:
            rows = (rows - ZERO_POINT) * self._weights["head.scale"][token_ids]
        logits = np.full(self.num_logits, -np.inf, np.float32)
        logits[token_ids] = np.einsum("th,h->t", rows, hidden)
        return logits


def _infer(request: ov.InferRequest, inputs: dict[Any, NDArray[Any]]) -> Floats:
    """The result is a view, valid until the request runs again."""
    return request.infer(inputs, share_inputs=True, share_outputs=True)[0]
