"""The layers of a `w8a8` engine, whose matrix products take 8-bit activations too.

On AVX2, OpenVINO's only quick integer kernel is that of a pointwise convolution. So the residual
stream is an image that is one pixel high, with a pixel for each row and a channel for each column.

The kernel multiplies unsigned activations by signed weights, and adds each two neighbouring
products in 16 bits. To keep that sum from saturating, the activations leave the top of their range
unused, and no two neighbouring weights add up to more than `MAX_WEIGHT_PAIR`.
"""

from typing import NamedTuple

import numpy as np

from jackstay.backends.openvino.nodes import Node, floats, ints
from jackstay.backends.openvino.quiet_openvino import ops
from jackstay.backends.openvino.stored_engine import MAX_WEIGHT_PAIR, Weights
from jackstay.backends.openvino.weights import hadamard_block

_SAFE_ZERO_POINT = np.iinfo(np.int16).max // MAX_WEIGHT_PAIR // 2
# Once normalized, the rotated stream is close to a standard Gaussian. So one fixed scale serves,
# and values that are high enough to saturate are too rare to give up levels for.
_NORMALIZED_ZERO_POINT = 104
_NORMALIZED_LIMIT = 3.5
_CHANNELS = 1
_POINTWISE = ([1, 1], [0, 0], [0, 0], [1, 1])
"""A convolution's strides, padding at both ends, and dilations."""


class _Levels(NamedTuple):
    """Activations as whole numbers: each stands for `(level - zero_point) * step`."""

    image: Node
    zero_point: int
    step: float


class IntegerLayers:
    def __init__(self, weights: Weights, norm_epsilon: float) -> None:
        self._weights = weights
        self._norm_epsilon = norm_epsilon

    def to_stream(self, rows: Node) -> Node:
        pixels = ops.reshape(rows, ints([1, 1, -1, _count_channels(rows)]), False)
        return ops.transpose(pixels, ints([0, 3, 1, 2]))

    def to_rows(self, image: Node) -> Node:
        pixels = ops.transpose(image, ints([0, 2, 3, 1]))
        return ops.reshape(pixels, ints([-1, _count_channels(image)]), False)

    def project_qkv(self, stream: Node, layer: int) -> Node:
        return self.to_rows(self._read_stream(self._normalize(stream), f"{layer}.qkv"))

    def project_out(self, attended: Node, layer: int) -> Node:
        return self._write_stream(self.to_stream(attended), f"{layer}.out")

    def feed_forward(self, stream: Node, layer: int) -> Node:
        levels = self._normalize(stream)
        gate, up = (self._read_stream(levels, f"{layer}.{name}") for name in ("gate", "up"))
        return self._write_stream(ops.multiply(ops.swish(gate), up), f"{layer}.down")

    def _normalize(self, stream: Node) -> _Levels:
        length = ops.reduce_l2(stream, ints([_CHANNELS]), True)
        mean_square = ops.multiply(
            ops.power(length, floats(2)), floats(1 / _count_channels(stream))
        )
        factor = ops.power(ops.add(mean_square, floats(self._norm_epsilon)), floats(-0.5))
        return _quantize(ops.multiply(stream, factor), _NORMALIZED_ZERO_POINT, _NORMALIZED_LIMIT)

    def _read_stream(self, levels: _Levels, name: str) -> Node:
        return self._add_bias(self._multiply(levels, name), name)

    def _write_stream(self, image: Node, name: str) -> Node:
        """These inputs have outliers. Each is spread over a block of channels, which the stored
        matrix undoes, and each pixel gets a scale of its own."""
        block = hadamard_block(width := _count_channels(image))
        kernels = np.tile(block[:, :, None, None], (width // len(block), 1, 1, 1, 1))
        spread = ops.group_convolution(image, floats(kernels), *_POINTWISE)
        peaks = ops.maximum(ops.reduce_max(ops.abs(spread), ints([_CHANNELS]), True), floats(1e-12))
        levels = _quantize(ops.divide(spread, peaks), _SAFE_ZERO_POINT, 1)
        return self._add_bias(ops.multiply(self._multiply(levels, name), peaks), name)

    def _multiply(self, levels: _Levels, name: str) -> Node:
        matrix, scale = self._weights[name], self._weights[f"{name}.scale"][:, 0] * levels.step
        kernel = ops.convert(ops.constant(matrix[:, :, None, None], shared_memory=True), "f32")
        kernel = ops.multiply(kernel, floats(scale[:, None, None, None]))
        offset = -levels.zero_point * scale * matrix.sum(axis=1, dtype=np.int32)
        return ops.add(ops.convolution(levels.image, kernel, *_POINTWISE), _by_channel(offset))

    def _add_bias(self, image: Node, name: str) -> Node:
        bias = self._weights.get(f"{name}.bias")
        return image if bias is None else ops.add(image, _by_channel(bias))


def _quantize(image: Node, zero_point: int, limit: float) -> _Levels:
    """`-limit` becomes the level 0."""
    step = limit / zero_point
    low, high = floats(-limit), floats(255 * step - limit)
    return _Levels(
        ops.fake_quantize(image, low, high, floats(0), floats(255), 256), zero_point, step
    )


def _by_channel(values: Node) -> Node:
    return floats(values[None, :, None, None])


def _count_channels(node: Node) -> int:
    """Or the columns of rows."""
    return node.get_output_partial_shape(0)[_CHANNELS].get_length()
