"""From an 8-bit engine to a 4-bit one. The embeddings and the output layer stay as they are.

Rounding each weight to its nearest level would lose too much. As in GPTQ (Frantar et al., 2023),
a matrix is rounded one input at a time, and the inputs that are still to come make up for each
error, as far as they usually move together with the rounded one.
"""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jackstay.backends.openvino.calibration import record_inputs
from jackstay.backends.openvino.stored_engine import DESCRIPTION_FILE, ZERO_POINT, read_engine
from jackstay.backends.openvino.weights import Floats

GROUP_SIZE = 32
"""How many weights of a row share a scale."""
_DAMPING = 0.2
"""Added to every input's variance, as a share of the mean, because the sample of text is small."""
_PEAK_LEVELS = (-7.2, -7.6, -8.0, -8.4, -8.8)
"""Where a group's largest weight may land. The levels are -8 to 7, and a scale has either sign."""


def reduce_to_int4(engine_dir: Path, start_token_id: int | None) -> None:
    inputs = record_inputs(engine_dir, start_token_id)
    description, weights = read_engine(engine_dir)
    for layer in range(description.architecture.num_layers):
        # `down` is rounded plainly: its input is too wide to learn from so little text.
        for kinds in (["qkv"], ["out"], ["gate", "up"], ["down"]):
            names = [f"{layer}.{kind}" for kind in kinds]
            feedback = derive_feedback(inputs.pop(names[0])) if names[0] in inputs else None
            for name in names:
                levels = weights.pop(name).astype(np.float32) - ZERO_POINT
                packed, scales = quantize(levels * weights.pop(f"{name}.scale"), feedback)
                np.save(engine_dir / f"{name}.npy", packed)
                np.save(engine_dir / f"{name}.scale.npy", scales)
    description.precision = "int4"
    (engine_dir / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=2))


def quantize(matrix: Floats, feedback: Floats | None) -> tuple[NDArray[np.uint8], Floats]:
    """Levels, two to a byte with the first in the low half, and scales, as (row, group, …)."""
    columns = np.ascontiguousarray(matrix.T)
    size = math.gcd(len(columns), GROUP_SIZE)
    levels, errors = np.empty(columns.shape, np.int8), np.empty_like(columns)
    scales = []
    for start in range(0, len(columns), size):
        group = slice(start, start + size)
        if feedback is None:
            scales.append(scale := _choose_scales(columns[group]))
            levels[group] = _round(columns[group], scale)
            continue
        targets = columns[group] + feedback[group, :start] @ errors[:start]
        scales.append(scale := _choose_scales(targets))
        for column, target in enumerate(targets, start):
            earlier = slice(start, column)
            levels[column] = _round(target + feedback[column, earlier] @ errors[earlier], scale)
            errors[column] = columns[column] - levels[column] * scale
    halves = levels.view(np.uint8) & 0xF
    packed = np.ascontiguousarray((halves[::2] | halves[1::2] << 4).T)
    return packed.reshape(len(matrix), len(scales), -1), np.stack(scales, axis=1)[..., None]


def derive_feedback(inputs: Floats) -> Floats:
    """Entry (i, j) is how much of the error of input j, an earlier one, input i should take on."""
    # The few tokens with huge activations would otherwise drown the rest.
    inputs = inputs / np.maximum(np.linalg.norm(inputs, axis=1, keepdims=True), 1e-12)
    moments = (inputs.T @ inputs).astype(np.float64)
    moments += np.eye(len(moments)) * max(_DAMPING * moments.diagonal().mean(), 1e-12)
    upper = np.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)


def _choose_scales(group: Floats) -> Floats:
    """For each output, the scale with the least squared error."""
    outputs = np.arange(group.shape[1])
    peaks = group[np.abs(group).argmax(axis=0), outputs]
    candidates, gains = [], []
    for peak_level in _PEAK_LEVELS:
        levels = _round(group, peaks / peak_level)
        overlap = np.einsum("io,io->o", group, levels)
        scale = overlap / np.maximum(np.einsum("io,io->o", levels, levels), 1)
        candidates.append(scale)
        gains.append(overlap * scale)
    return np.array(candidates)[np.argmax(gains, axis=0), outputs]


def _round(values: Floats, scales: Floats) -> Floats:
    return np.clip(np.rint(values / np.where(scales == 0, np.float32(1), scales)), -8, 7)
