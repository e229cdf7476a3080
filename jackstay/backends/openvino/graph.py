"""The decoder as OpenVINO graphs over ragged batches: one row per token, no padding."""

from typing import Any

import numpy as np

from jackstay.backends.openvino.architecture import Architecture
from jackstay.backends.openvino.layers import FloatLayers, linear
from jackstay.backends.openvino.nodes import Node, floats, ints, rms_norm
from jackstay.backends.openvino.quiet_openvino import PagedAttention, ops, ov
from jackstay.backends.openvino.stored_engine import Weights
from jackstay.backends.openvino.w8a8 import IntegerLayers


def build_body(architecture: Architecture, weights: Weights, exposes_inputs: bool) -> ov.Model:
    """Embeddings in; out come the final hidden states of the rows named by `sample_rows`.

    With `exposes_inputs`, further outputs hold what each `qkv`, `out` and `gate` matrix took in.
    """
    float_layers = FloatLayers(weights, architecture.norm_epsilon)
    is_w8a8 = weights["0.qkv"].dtype == np.int8
    layers = IntegerLayers(weights, architecture.norm_epsilon) if is_w8a8 else float_layers
    body = _Body(architecture, weights)
    outputs = [body.build(layers, float_layers).output(0)]
    for name, rows in float_layers.matrix_inputs.items() if exposes_inputs else ():
        outputs.append(rows)
        rows.set_names({name})
    return ov.Model(outputs, body.parameters)


def build_head(architecture: Architecture, weights: Weights) -> ov.Model:
    """Hidden states in, logits out."""
    hidden = ops.parameter([-1, architecture.hidden_size], np.float32)
    return ov.Model([linear(hidden, weights, "head")], [hidden])


class _Body:
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.shape = architecture
        self.weights = weights
        self.parameters: list[Node] = []
        self.embeddings = self.add_input("embeddings", [-1, architecture.hidden_size], np.float32)
        positions = self.add_input("positions", [-1], np.float32)
        self.block_tables = [
            self.add_input(name, [-1], np.int32)
            for name in ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")
        ]
        self.max_context_len = self.add_input("max_context_len", [], np.int32)
        self.sample_rows = self.add_input("sample_rows", [-1], np.int32)

        frequencies = floats([[[architecture.rope_frequencies * 2]]])
        angles = ops.multiply(ops.reshape(positions, ints([-1, 1, 1, 1]), False), frequencies)
        self.cos, self.sin = ops.cos(angles), ops.sin(angles)

    def build(self, layers: FloatLayers | IntegerLayers, last_layer: FloatLayers) -> Node:
        last = self.shape.num_layers - 1
        stream = layers.to_stream(self.embeddings)
        for layer in range(self.shape.num_layers):
            attended = self.attend(layers.project_qkv(stream, layer), layer)
            if layer == last:
                # The cache is written; from here on only the rows that sample matter.
                attended = ops.gather(attended, self.sample_rows, 0)
                stream = ops.gather(layers.to_rows(stream), self.sample_rows, 0)
                layers = last_layer
            stream = ops.add(layers.project_out(attended, layer), stream)
            stream = ops.add(layers.feed_forward(stream, layer), stream)
        return rms_norm(stream, self.shape.norm_epsilon)

    def add_input(self, name: str, shape: Any, dtype: Any) -> Node:
        parameter = ops.parameter(shape, dtype, name=name)
        parameter.output(0).set_names({name})
        self.parameters.append(parameter)
        return parameter

    def attend(self, qkv: Node, layer: int) -> Node:
        shape = self.shape
        query_size = shape.num_heads * shape.head_size
        key_size = shape.num_kv_heads * shape.head_size
        # Queries and keys turn together: each node costs time whenever the row count changes.
        query_and_key, value = _split(qkv, [query_size + key_size, key_size])
        heads = ops.reshape(query_and_key, ints([0, -1, 1, shape.head_size]), True)
        if f"{layer}.q_norm" in self.weights:
            gains = [self.weights[f"{layer}.{name}_norm"][None] for name in "qk"]
            gain = np.repeat(gains, [shape.num_heads, shape.num_kv_heads], axis=0)
            heads = ops.multiply(rms_norm(heads, shape.norm_epsilon), floats(gain[None]))
        rotated = ops.reshape(self.rotate(heads), ints([0, query_size + key_size]), True)
        query, key = _split(rotated, [query_size, key_size])
        return self.paged_attention(query, key, value, layer)

    def rotate(self, heads: Node) -> Node:
        """RoPE, spelled the way that OpenVINO fuses into one node."""
        size = self.shape.head_size
        low, high = (
            ops.slice(heads, ints([start]), ints([stop]), ints([1]), ints([3]))
            for start, stop in ((0, size // 2), (size // 2, 2**31 - 1))
        )
        turned = ops.concat([ops.multiply(high, floats(-1)), low], -1)
        return ops.add(ops.multiply(heads, self.cos), ops.multiply(turned, self.sin))

    def paged_attention(self, query: Node, key: Node, value: Node, layer: int) -> Node:
        """The one use of OpenVINO's private operation, whose inputs change between releases."""
        # The CPU plugin fills in the caches' type and shape from the runtime info set below.
        caches = [
            self.add_input(f"{kind}_cache.{layer}", ov.PartialShape.dynamic(4), ov.Type.dynamic)
            for kind in ("key", "value")
        ]
        zero, no_ints, no_floats = ints(0), ints([]), floats([])
        others = [
            *caches,
            *self.block_tables,
            floats(self.shape.attention_factor**2 * self.shape.head_size**-0.5),
            ints(self.shape.sliding_windows[layer]),
            no_floats,  # ALiBi slopes
            self.max_context_len,
            no_ints,  # score aggregation
            *(no_ints, no_ints, no_floats),  # cache rotation
            *(no_floats, zero, zero),  # sparse attention
            floats(np.zeros((0, 0, 0, 0))),  # attention sinks
            *(zero, no_ints, no_ints, no_ints),  # cache eviction
            no_ints,  # token types
            *(ops.constant(np.zeros(0, np.uint8)), no_ints),  # tree mask
        ]
        attention = PagedAttention([query, key, value, *(node.output(0) for node in others)])
        for kind in "kv":
            attention.get_rt_info()[f"num_{kind}_heads"] = self.shape.num_kv_heads
            attention.get_rt_info()[f"{kind}_head_size"] = self.shape.head_size
        return ops.reshape(
            attention.output(0), ints([-1, self.shape.num_heads * self.shape.head_size]), False
        )


def _split(rows: Node, sizes: list[int]) -> list[Node]:
    return ops.variadic_split(rows, 1, sizes).outputs()
