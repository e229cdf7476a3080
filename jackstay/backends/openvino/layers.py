"""The matrix products of a layer, with weights of any width and activations in floating point."""

import numpy as np

from jackstay.backends.openvino.nodes import Node, floats, ints, rms_norm
from jackstay.backends.openvino.quiet_openvino import ops, ov
from jackstay.backends.openvino.stored_engine import ZERO_POINT, Weights


class FloatLayers:
    """The residual stream is a matrix with one row per token."""

    def __init__(self, weights: Weights, norm_epsilon: float) -> None:
        self.matrix_inputs: dict[str, Node] = {}
        """What each `qkv`, `out` and `gate` matrix takes in."""
        self._weights = weights
        self._norm_epsilon = norm_epsilon

    def to_stream(self, rows: Node) -> Node:
        return rows

    def to_rows(self, stream: Node) -> Node:
        return stream

    def project_qkv(self, stream: Node, layer: int) -> Node:
        return self._project(rms_norm(stream, self._norm_epsilon), f"{layer}.qkv")

    def project_out(self, attended: Node, layer: int) -> Node:
        return self._project(attended, f"{layer}.out")

    def feed_forward(self, stream: Node, layer: int) -> Node:
        rows = rms_norm(stream, self._norm_epsilon)
        gate = ops.swish(self._project(rows, f"{layer}.gate"))
        gated = ops.multiply(gate, linear(rows, self._weights, f"{layer}.up"))
        return linear(gated, self._weights, f"{layer}.down")

    def _project(self, rows: Node, name: str) -> Node:
        self.matrix_inputs[name] = rows.output(0)
        return linear(rows, self._weights, name)


def linear(rows: Node, weights: Weights, name: str) -> Node:
    product = ops.matmul(rows, _matrix(weights, name), False, True)
    if f"{name}.bias" in weights:
        return ops.add(product, floats(weights[f"{name}.bias"][None]))
    return product


def _matrix(weights: Weights, name: str) -> Node:
    """Spelled the way that OpenVINO keeps compressed, and expands inside its matrix kernels."""
    stored, scale = weights[name], weights.get(f"{name}.scale")
    if scale is None:
        return ops.constant(stored, shared_memory=True)
    if stored.ndim == 2:
        zero_point = ops.convert(ops.constant(np.full(scale.shape, ZERO_POINT, np.uint8)), "f32")
        levels = ops.convert(ops.constant(stored, shared_memory=True), "f32")
        return ops.multiply(ops.subtract(levels, zero_point), floats(scale))
    # 4 bits, in groups. Signed levels need no zero point, which makes them a fifth faster on AVX2.
    num_rows, num_groups, group_bytes = stored.shape
    packed = ov.Tensor(
        stored.ravel(), ov.Shape([num_rows, num_groups, 2 * group_bytes]), ov.Type.i4
    )
    levels = ops.convert(ops.constant(packed, shared_memory=True), "f32")
    return ops.reshape(ops.multiply(levels, floats(scale)), ints([num_rows, -1]), False)
