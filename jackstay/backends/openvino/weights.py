"""A checkpoint's weights, rewritten so that the same function survives 8-bit arithmetic.

A few channels of a trained decoder are hundreds of times larger than the rest, and would take up
the whole of an 8-bit range. Two exact rewrites spread them out, with no calibration data:

- The residual stream is rotated, as in QuaRot (Ashkboos et al., 2024). RMSNorm commutes with a
  rotation once its gain is folded into the matrices that follow it.
- Each inner channel of the MLP is scaled down in `up` and up in `down` until the two are
  balanced, as in SmoothQuant (Xiao et al., 2023), with its size estimated from the weights.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jackstay.errors import SetupError

Floats = NDArray[np.float32]

_MAX_HADAMARD_SIZE = 64


class Linear(NamedTuple):
    weight: Floats
    """One row per output."""
    bias: Floats | None = None


class StoredWeights:
    def __init__(self, folder: Path) -> None:
        import ml_dtypes  # noqa: F401  Teaches numpy bfloat16.
        from safetensors import SafetensorError, safe_open

        self._folder = folder
        self._readers: dict[str, Callable[[str], NDArray[Any]]] = {}
        for path in sorted(folder.glob("*.safetensors")):
            try:
                file = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise SetupError(f"{path} is damaged ({error}). Fetch it again.") from error
            self._readers |= dict.fromkeys(file.keys(), file.get_tensor)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def read(self, name: str) -> Floats:
        if name not in self:
            raise SetupError(
                f"No *.safetensors file in {self._folder} holds {name}. The cpu backend needs the "
                "whole checkpoint of a causal language model, in safetensors format."
            )
        return self._readers[name](name).astype(np.float32)

    def read_linear(self, *names: str) -> Linear:
        """Several layers that share an input become one."""
        weight = np.concatenate([self.read(f"{name}.weight") for name in names])
        if f"{names[0]}.bias" not in self:
            return Linear(weight)
        return Linear(weight, np.concatenate([self.read(f"{name}.bias") for name in names]))


def rewrite_weights(
    checkpoint: StoredWeights, num_layers: int, is_tied: bool
) -> Iterator[tuple[str, Floats | Linear]]:
    """One layer at a time, so that memory stays near the size of the largest matrix."""
    yield "embeddings", _rotate(checkpoint.read("model.embed_tokens.weight"))
    for layer in range(num_layers):
        for name, value in _rewrite_layer(checkpoint, f"model.layers.{layer}"):
            yield f"{layer}.{name}", value
    is_tied = is_tied and "lm_head.weight" not in checkpoint
    head = checkpoint.read_linear("model.embed_tokens" if is_tied else "lm_head")
    yield "head", _reading_stream(head, checkpoint.read("model.norm.weight"))


def _rewrite_layer(checkpoint: StoredWeights, prefix: str) -> Iterator[tuple[str, Floats | Linear]]:
    gain = checkpoint.read(f"{prefix}.input_layernorm.weight")
    qkv = checkpoint.read_linear(*(f"{prefix}.self_attn.{part}_proj" for part in "qkv"))
    yield "qkv", _reading_stream(qkv, gain)
    for norm in ("q_norm", "k_norm"):
        if (name := f"{prefix}.self_attn.{norm}.weight") in checkpoint:
            yield norm, checkpoint.read(name)
    yield "out", _writing_stream(checkpoint.read_linear(f"{prefix}.self_attn.o_proj"))

    gain = checkpoint.read(f"{prefix}.post_attention_layernorm.weight")
    gate = _reading_stream(checkpoint.read_linear(f"{prefix}.mlp.gate_proj"), gain)
    up = _reading_stream(checkpoint.read_linear(f"{prefix}.mlp.up_proj"), gain)
    down = _writing_stream(checkpoint.read_linear(f"{prefix}.mlp.down_proj"))
    scale = np.sqrt(_lengths(gate.weight) * _lengths(up.weight) / _lengths(down.weight.T))
    yield "gate", gate
    yield "up", Linear(up.weight / scale[:, None], None if up.bias is None else up.bias / scale)
    yield "down", Linear(down.weight * scale, down.bias)


def _reading_stream(linear: Linear, norm_gain: Floats) -> Linear:
    return Linear(_rotate(linear.weight * norm_gain), linear.bias)


def _writing_stream(linear: Linear) -> Linear:
    bias = None if linear.bias is None else _rotate(linear.bias[None])[0]
    return Linear(np.ascontiguousarray(_rotate(linear.weight.T).T), bias)


def _rotate(rows: Floats) -> Floats:
    """Fixed random signs, then the Hartley transform: orthogonal and flat at any width."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], rows.shape[1])
    rotated = np.empty(rows.shape, np.float32)
    for start in range(0, len(rows), 256):
        spectrum = np.fft.fft(rows[start : start + 256] * signs, norm="ortho")
        rotated[start : start + 256] = spectrum.real - spectrum.imag
    return rotated


def hadamard_block(width: int) -> Floats:
    """A symmetric orthogonal matrix, of a size that divides `width`, with entries of one size."""
    block = np.ones((1, 1))
    while len(block) < math.gcd(width, _MAX_HADAMARD_SIZE):
        block = np.kron([[1, 1], [1, -1]], block) / math.sqrt(2)
    return block.astype(np.float32)


def _lengths(rows: Floats) -> Floats:
    return np.maximum(np.linalg.norm(rows, axis=1), 1e-6)
