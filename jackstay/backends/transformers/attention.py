"""Paged attention, plugged into transformers' models through their attention interface.

A model sees a step as one long sequence that holds every chunk's tokens, each at its own position.
Only attention mixes rows, so only this file needs to know where one chunk ends and the next begins.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from jackstay.engine.sequence import Chunk

IMPLEMENTATION = "jackstay"
BLOCK_SIZE = 32
MAX_GATHERED_TOKENS = 32_768
"""Chunks that attend together copy their contexts out of the cache. This bounds that copy."""
_HARMLESS_TENSORS = ("position_ids", "cache_position", "logits_to_keep")


class UnsupportedAttentionError(Exception):
    """Says what the model does that paged attention cannot."""


class Window(NamedTuple):
    """Stands in for a layer's mask. The model hands each layer the one that it must use."""

    size: int


class _Group(NamedTuple):
    """Chunks of similar length and context, padded into one call of the attention kernel."""

    rows: Tensor
    """[chunk, query]: the rows of the step. A short chunk repeats its last."""
    blocks: Tensor
    """[chunk, block]"""
    mask: Tensor
    """[chunk, 1, query head of one KV head × query, key], to add to the scores."""


class PagedBatch:
    """One step's chunks, laid out as tensors."""

    def __init__(self, chunks: list[Chunk], layers: list[Tensor], device: torch.device) -> None:
        """`layers` are the cache, as [block, slot, head, key and value] for each call of attention.

        An empty list is filled with one block for each call, which shows the cache's shapes.
        """
        self._chunks = chunks
        self._layers = layers
        self._device = device
        self._num_calls = 0
        self._first_rows = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)]
        self._layouts: dict[tuple[int | None, int], tuple[list[_Group], Tensor]] = {}
        columns = [
            (token, position, chunk.sequence.table.blocks[position // BLOCK_SIZE])
            for chunk in chunks
            for position, token in enumerate(chunk.token_ids, chunk.start)
        ]
        self.token_ids, self.positions, self._blocks = self._to_device(np.transpose(columns))
        self._slots = self.positions % BLOCK_SIZE
        self.sample_rows = [
            first_row + offset
            for chunk, first_row in zip(chunks, self._first_rows, strict=False)
            for offset in chunk.sample_offsets
        ]

    def write(self, key: Tensor, value: Tensor) -> Tensor:
        """Store the next layer's [row, head, size] keys and values. Returns that layer's cache."""
        both = torch.cat([key, value], dim=-1)
        if self._num_calls == len(self._layers):
            self._layers.append(both.new_zeros(1, BLOCK_SIZE, *both.shape[1:]))
        cache = self._layers[self._num_calls]
        self._num_calls += 1
        cache[self._blocks, self._slots] = both
        return cache

    def lay_out(
        self, window: int | None, heads_per_kv: int, dtype: torch.dtype
    ) -> tuple[list[_Group], Tensor]:
        """The groups, and where each row of the step lies among their padded rows."""
        if (window, heads_per_kv) not in self._layouts:
            groups, places, num_padded = [], np.empty(self._first_rows[-1], np.int64), 0
            for members in self._group_chunks():
                rows, blocks, is_hidden = self._pad(members, window)
                places[rows] = num_padded + np.arange(rows.size).reshape(rows.shape)
                num_padded += rows.size
                mask = torch.zeros(is_hidden.shape, dtype=dtype, device=self._device)
                mask = mask.masked_fill_(is_hidden, -torch.inf).repeat(1, heads_per_kv, 1)[:, None]
                groups.append(_Group(self._to_device(rows), self._to_device(blocks), mask))
            self._layouts[window, heads_per_kv] = groups, self._to_device(places)
        return self._layouts[window, heads_per_kv]

    def _group_chunks(self) -> Iterator[list[int]]:
        """Padding at most doubles a chunk's length and its context, unless they are short."""
        by_size = defaultdict(list)
        for index, chunk in enumerate(self._chunks):
            length, context = max(len(chunk.token_ids), 8), max(chunk.end, 512)
            by_size[(length - 1).bit_length(), (context - 1).bit_length()].append(index)
        for (_, context_bits), members in by_size.items():
            step = max(MAX_GATHERED_TOKENS >> context_bits, 1)
            yield from (members[start : start + step] for start in range(0, len(members), step))

    def _pad(self, members: list[int], window: int | None) -> tuple[Any, Any, Tensor]:
        """A group's rows and blocks, and [chunk, query, key]: what each query must not see."""
        chunks = [self._chunks[index] for index in members]
        lengths = np.array([[len(chunk.token_ids)] for chunk in chunks])
        offsets = np.minimum(np.arange(lengths.max()), lengths - 1)
        rows = np.array([[self._first_rows[index]] for index in members]) + offsets

        starts = np.array([[chunk.start] for chunk in chunks])
        skipped = np.maximum(starts - window + 1, 0) // BLOCK_SIZE if window else 0 * starts
        tables = [
            chunk.sequence.table.blocks[first : -(-chunk.end // BLOCK_SIZE)]
            for chunk, first in zip(chunks, skipped[:, 0], strict=True)
        ]
        width = max(map(len, tables))
        blocks = np.array([table + table[-1:] * (width - len(table)) for table in tables])

        queries = self._to_device(starts + offsets - skipped * BLOCK_SIZE)[:, :, None]
        keys = torch.arange(width * BLOCK_SIZE, device=self._device)
        is_hidden = keys > queries
        return rows, blocks, is_hidden | (keys <= queries - window) if window else is_hidden

    def _to_device(self, values: Any) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values, np.int64)).to(self._device)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    paged_batch: PagedBatch | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, head, row, size] and returns [1, row, head, size], as transformers' own do."""
    _check_call(module, attention_mask, others)
    if paged_batch is None:
        raise UnsupportedAttentionError("its layers do not pass their arguments on to attention")
    cache = paged_batch.write(key[0].transpose(0, 1), value[0].transpose(0, 1))
    num_kv_heads, key_size = key.shape[1], key.shape[3]
    heads_per_kv = query.shape[1] // num_kv_heads
    scaling = key_size**-0.5 if scaling is None else scaling
    # The query heads of one KV head attend as more queries, so no kernel needs to repeat keys.
    queries = query[0].transpose(0, 1).unflatten(1, (num_kv_heads, heads_per_kv))
    window = attention_mask.size if attention_mask else None
    groups, places = paged_batch.lay_out(window, heads_per_kv, query.dtype)
    outputs = []
    for rows, blocks, mask in groups:
        context = cache.index_select(0, blocks.flatten())
        context = context.view(len(blocks), -1, *cache.shape[2:]).transpose(1, 2)
        keys, values = context[..., :key_size], context[..., key_size:]
        packed = queries[rows].permute(0, 2, 3, 1, 4).flatten(2, 3)
        if softcap is None and s_aux is None:
            output = scaled_dot_product_attention(packed, keys, values, mask, scale=scaling)
        else:
            scores = packed @ keys.mT * scaling
            output = _weigh(scores, mask, softcap, s_aux).to(values.dtype) @ values
        output = output.unflatten(2, (heads_per_kv, -1)).permute(0, 3, 1, 2, 4)
        outputs.append(output.reshape(rows.numel(), query.shape[1], -1))
    return torch.cat(outputs).index_select(0, places)[None], None


def _weigh(scores: Tensor, mask: Tensor, softcap: float | None, sinks: Tensor | None) -> Tensor:
    """Attention's weights with a soft cap or sinks, which torch's fused kernels lack."""
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = (scores + mask).float()
    if sinks is None:
        return scores.softmax(-1)
    _, num_kv_heads, num_queries, _ = scores.shape
    sinks = sinks.view(num_kv_heads, -1, 1)
    sinks = sinks.repeat_interleave(num_queries // sinks.shape[1], dim=1)
    return (scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks)).exp()


def _check_call(module: torch.nn.Module, mask: Any, others: dict[str, Any]) -> None:
    if others.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise UnsupportedAttentionError("its attention is not causal")
    if isinstance(mask, Tensor):
        raise UnsupportedAttentionError("it makes attention masks of its own")
    for name, value in others.items():
        if isinstance(value, Tensor) and name not in _HARMLESS_TENSORS:
            raise UnsupportedAttentionError(f"its attention takes `{name}`")


def _describe_mask(local_size: int | None = None, **_: Any) -> Window | None:
    return Window(local_size) if local_size else None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
