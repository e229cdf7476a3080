"""Small parts of OpenVINO graphs."""

from typing import Any

import numpy as np

from jackstay.backends.openvino.quiet_openvino import ops

Node = Any


def floats(value: Any) -> Node:
    return ops.constant(np.array(value, np.float32))


def ints(value: Any) -> Node:
    return ops.constant(np.array(value, np.int32))


def rms_norm(rows: Node, epsilon: float) -> Node:
    """RMSNorm without its gain, spelled the way that OpenVINO fuses into one node."""
    rank = len(rows.get_output_partial_shape(0))

    def constant(value: float) -> Node:
        return floats(np.full([1] * rank, value))

    mean_square = ops.reduce_mean(ops.power(rows, constant(2)), ints([-1]), True)
    root = ops.sqrt(ops.add(mean_square, constant(epsilon)))
    return ops.multiply(rows, ops.power(root, constant(-1)))
