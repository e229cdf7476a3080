"""The decoder as OpenVINO graphs over ragged batches: one row per token, no padding."""

from typing import Any

import numpy as np

from jackstay.backends.openvino.architecture import Architecture
from jackstay.backends.openvino.quiet_openvino import PagedAttention, ops, ov
from jackstay.backends.openvino.stored_engine import ZERO_POINT, Weights

Node = Any


def build_body(architecture: Architecture, weights: Weights, exposes_inputs: bool) -> ov.Model:
    """Embeddings in; out come the final hidden states of the rows named by `sample_rows`.

    With `exposes_inputs`, further outputs hold what each `qkv`, `out` and `gate` matrix took in.
    """
    body = _Body(architecture, weights)
    outputs = [body.build().output(0)]
    for name, rows in body.matrix_inputs.items() if exposes_inputs else ():
        outputs.append(rows)
        rows.set_names({name})
    return ov.Model(outputs, body.parameters)


def build_head(architecture: Architecture, weights: Weights) -> ov.Model:
    """Hidden states in, logits out."""
    hidden = ops.parameter([-1, architecture.hidden_size], np.float32)
    return ov.Model([_linear(hidden, weights, "head")], [hidden])


class _Body:
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.shape = architecture
        self.weights = weights
        self.parameters: list[Node] = []
        self.matrix_inputs: dict[str, Node] = {}
        self.embeddings = self.add_input("embeddings", [-1, architecture.hidden_size], np.float32)
        positions = self.add_input("positions", [-1], np.float32)
        self.block_tables = [
            self.add_input(name, [-1], np.int32)
            for name in ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")
        ]
        self.max_context_len = self.add_input("max_context_len", [], np.int32)
        self.sample_rows = self.add_input("sample_rows", [-1], np.int32)

        frequencies = _floats([[[architecture.rope_frequencies * 2]]])
        angles = ops.multiply(ops.reshape(positions, _ints([-1, 1, 1, 1]), False), frequencies)
        self.cos, self.sin = ops.cos(angles), ops.sin(angles)

    def build(self) -> Node:
        stream = self.embeddings
        for layer in range(self.shape.num_layers):
            attended = self.attend(self.normalize(stream), layer)
            if layer == self.shape.num_layers - 1:
                # The cache is written; from here on only the rows that sample matter.
                attended = ops.gather(attended, self.sample_rows, 0)
                stream = ops.gather(stream, self.sample_rows, 0)
            stream = ops.add(self.project(attended, f"{layer}.out"), stream)
            mixed = self.feed_forward(self.normalize(stream), layer)
            stream = ops.add(mixed, stream)
        return self.normalize(stream)

    def add_input(self, name: str, shape: Any, dtype: Any) -> Node:
        parameter = ops.parameter(shape, dtype, name=name)
        parameter.output(0).set_names({name})
        self.parameters.append(parameter)
        return parameter

    def project(self, rows: Node, name: str) -> Node:
        """`_linear`, for a matrix whose input can be exposed."""
        self.matrix_inputs[name] = rows if isinstance(rows, ov.Output) else rows.output(0)
        return _linear(rows, self.weights, name)

    def feed_forward(self, rows: Node, layer: int) -> Node:
        gate = ops.swish(self.project(rows, f"{layer}.gate"))
        gated = ops.multiply(gate, _linear(rows, self.weights, f"{layer}.up"))
        return _linear(gated, self.weights, f"{layer}.down")

    def attend(self, rows: Node, layer: int) -> Node:
        shape = self.shape
        query_size = shape.num_heads * shape.head_size
        key_size = shape.num_kv_heads * shape.head_size
        qkv = self.project(rows, f"{layer}.qkv")
        # Queries and keys turn together: each node costs time whenever the row count changes.
        query_and_key, value = _split(qkv, [query_size + key_size, key_size])
        heads = ops.reshape(query_and_key, _ints([0, -1, 1, shape.head_size]), True)
        if f"{layer}.q_norm" in self.weights:
            gains = [self.weights[f"{layer}.{name}_norm"][None] for name in "qk"]
            gain = np.repeat(gains, [shape.num_heads, shape.num_kv_heads], axis=0)
            heads = ops.multiply(self.normalize(heads), _floats(gain[None]))
        rotated = ops.reshape(self.rotate(heads), _ints([0, query_size + key_size]), True)
        query, key = _split(rotated, [query_size, key_size])
        return self.paged_attention(query, key, value, layer)

    def normalize(self, rows: Node) -> Node:
        """RMSNorm without its gain, spelled the way that OpenVINO fuses into one node."""
        rank = len(rows.get_output_partial_shape(0))

        def constant(value: float) -> Node:
            return _floats(np.full([1] * rank, value))

        mean_square = ops.reduce_mean(ops.power(rows, constant(2)), _ints([-1]), True)
        root = ops.sqrt(ops.add(mean_square, constant(self.shape.norm_epsilon)))
        return ops.multiply(rows, ops.power(root, constant(-1)))

    def rotate(self, heads: Node) -> Node:
        """RoPE, spelled the way that OpenVINO fuses into one node."""
        size = self.shape.head_size
        low, high = (
            ops.slice(heads, _ints([start]), _ints([stop]), _ints([1]), _ints([3]))
            for start, stop in ((0, size // 2), (size // 2, 2**31 - 1))
        )
        turned = ops.concat([ops.multiply(high, _floats(-1)), low], -1)
        return ops.add(ops.multiply(heads, self.cos), ops.multiply(turned, self.sin))

    def paged_attention(self, query: Node, key: Node, value: Node, layer: int) -> Node:
        """The one use of OpenVINO's private operation, whose inputs change between releases."""
        # The CPU plugin fills in the caches' type and shape from the runtime info set below.
        caches = [
            self.add_input(f"{kind}_cache.{layer}", ov.PartialShape.dynamic(4), ov.Type.dynamic)
            for kind in ("key", "value")
        ]
        zero, no_ints, no_floats = _ints(0), _ints([]), _floats([])
        others = [
            *caches,
            *self.block_tables,
            _floats(self.shape.attention_factor**2 * self.shape.head_size**-0.5),
            _ints(self.shape.sliding_windows[layer]),
            no_floats,  # ALiBi slopes
            self.max_context_len,
            no_ints,  # score aggregation
            *(no_ints, no_ints, no_floats),  # cache rotation
            *(no_floats, zero, zero),  # sparse attention
            _floats(np.zeros((0, 0, 0, 0))),  # attention sinks
            *(zero, no_ints, no_ints, no_ints),  # cache eviction
            no_ints,  # token types
            *(ops.constant(np.zeros(0, np.uint8)), no_ints),  # tree mask
        ]
        attention = PagedAttention([query, key, value, *(node.output(0) for node in others)])
        for kind in "kv":
            attention.get_rt_info()[f"num_{kind}_heads"] = self.shape.num_kv_heads
            attention.get_rt_info()[f"{kind}_head_size"] = self.shape.head_size
        return attention.output(0)


def _linear(rows: Node, weights: Weights, name: str) -> Node:
    product = ops.matmul(rows, _matrix(weights, name), False, True)
    if f"{name}.bias" in weights:
        return ops.add(product, _floats(weights[f"{name}.bias"][None]))
    return product


def _matrix(weights: Weights, name: str) -> Node:
    """Spelled the way that OpenVINO keeps compressed, and expands inside its matrix kernels."""
    stored, scale = weights[name], weights.get(f"{name}.scale")
    if scale is None:
        return ops.constant(stored, shared_memory=True)
    if stored.ndim == 2:
        zero_point = ops.convert(ops.constant(np.full(scale.shape, ZERO_POINT, np.uint8)), "f32")
        levels = ops.convert(ops.constant(stored, shared_memory=True), "f32")
        return ops.multiply(ops.subtract(levels, zero_point), _floats(scale))
    # 4 bits, in groups. Signed levels need no zero point, which makes them a fifth faster on AVX2.
    num_rows, num_groups, group_bytes = stored.shape
    packed = ov.Tensor(
        stored.ravel(), ov.Shape([num_rows, num_groups, 2 * group_bytes]), ov.Type.i4
    )
    levels = ops.convert(ops.constant(packed, shared_memory=True), "f32")
    return ops.reshape(ops.multiply(levels, _floats(scale)), _ints([num_rows, -1]), False)


def _split(rows: Node, sizes: list[int]) -> list[Node]:
    return ops.variadic_split(rows, 1, sizes).outputs()


def _floats(value: Any) -> Node:
    return ops.constant(np.array(value, np.float32))


def _ints(value: Any) -> Node:
    return ops.constant(np.array(value, np.int32))
