"""The CPU engine on disk: a checkpoint's weights, made ready for the OpenVINO graph.

The graph itself is put together at load time, in under a second. It rests on a private OpenVINO
operation, so a stored graph would not outlive an OpenVINO upgrade; these files do.
"""

import mmap
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from pydantic_core import from_json

from jackstay.backends.openvino.architecture import Architecture
from jackstay.backends.openvino.weights import (
    Floats,
    Linear,
    StoredWeights,
    hadamard_block,
    rewrite_weights,
)

ENGINE_FORMAT = 1
DESCRIPTION_FILE = "engine.json"
ZERO_POINT = 128
"""8-bit weights are stored unsigned: on AVX2, OpenVINO runs signed ones much slower."""
MAX_WEIGHT_PAIR = 186
"""In a `w8a8` engine, the most that two neighbours add up to. `w8a8.py` says why."""

Precision = Literal["int4", "int8", "w8a8", "float32"]
"""`w8a8` is `int8` with its layers laid out for `w8a8.py`."""
Weights = dict[str, NDArray[Any]]


class Description(BaseModel):
    format_version: Literal[1] = 1
    precision: Precision
    architecture: Architecture


def export_engine(
    checkpoint_dir: Path, output_dir: Path, precision: Literal["int8", "w8a8", "float32"]
) -> None:
    """`int4.reduce_to_int4` goes on from 8 bits."""
    config = from_json((checkpoint_dir / "config.json").read_bytes())
    architecture = Architecture.from_config(config)
    is_tied = config.get("tie_word_embeddings", False)
    # These run only for rows that sample, so precision costs little there, and it gains most.
    last = architecture.num_layers - 1
    final_matrices = {"head", *(f"{last}.{name}" for name in ("out", "gate", "up", "down"))}
    output_dir.mkdir(parents=True, exist_ok=True)
    for name, value in rewrite_weights(
        StoredWeights(checkpoint_dir), architecture.num_layers, is_tied
    ):
        own = "int8" if precision == "w8a8" and name in final_matrices else precision
        for suffix, array in _encode(name, value, own).items():
            np.save(output_dir / f"{name}{suffix}.npy", array)
    description = Description(precision=precision, architecture=architecture)
    (output_dir / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=2))


def read_engine(engine_dir: Path) -> tuple[Description, Weights]:
    """The arrays are mapped, not read."""
    description = Description.model_validate_json((engine_dir / DESCRIPTION_FILE).read_bytes())
    paths = engine_dir.glob("*.npy")
    return description, {path.stem: np.asarray(np.load(path, mmap_mode="c")) for path in paths}


def release_pages(weights: Weights) -> None:
    """Let go of the memory that reading has filled. The arrays stay readable."""
    for array in weights.values():
        mapping: Any = array.base
        mapping.base.madvise(mmap.MADV_DONTNEED)


def _encode(name: str, value: Floats | Linear, precision: Precision) -> Weights:
    if not isinstance(value, Linear):
        return {"": value if precision == "float32" else value.astype(np.float16)}
    bias = {} if value.bias is None else {".bias": value.bias}
    if precision == "float32":
        return {"": value.weight, **bias}
    if precision == "w8a8":
        return _encode_signed(value.weight, writes_stream=name.endswith(("out", "down"))) | bias
    scale = np.maximum(np.abs(value.weight).max(axis=1, keepdims=True), 1e-12) / 127
    levels = np.rint(value.weight / scale + ZERO_POINT).astype(np.uint8)
    return {"": levels, ".scale": scale, **bias}


def _encode_signed(matrix: Floats, writes_stream: bool) -> Weights:
    if writes_stream:
        block = hadamard_block(matrix.shape[1])
        matrix = (matrix.reshape(-1, len(block)) @ block).reshape(matrix.shape)
    pairs = np.add.reduceat(matrix, range(0, matrix.shape[1], 2), axis=1)
    scale = np.maximum(np.abs(matrix).max(1) / 127, np.abs(pairs).max(1) / (MAX_WEIGHT_PAIR - 1))
    scale = np.maximum(scale, 1e-12)[:, None]
    return {"": np.rint(matrix / scale).astype(np.int8), ".scale": scale}
