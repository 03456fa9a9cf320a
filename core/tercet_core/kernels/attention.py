"""Paged group attention, in torch.

A group's rows read its prompt together and their tails apart, and the two results are merged by log-sum-exp. A prompt
chunk, or a lone row, is the first half of that. `attention_triton` is the same operation for a GPU.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tercet_core.batch import Layout, Span, Token, cut_queries
from tercet_core.kernels import cpu
from tercet_core.kernels.rotary import cell_numbers, cells_of

_QUERIES = 128
_KEYS_AT_ONCE = 4096  # what is gathered then stays in the cache, however many rows share a cached prompt
_HIDDEN = -1e30  # finite, so that a part with nothing to see weighs nothing rather than NaN


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int


class Reach(NamedTuple):
    """How a layer weighs its keys."""

    scale: float
    window: int | None = None  # a token sees this many places back, its own included
    bias: Tensor | None = None  # [query heads, distances] in float32; longer distances take the last


class Attention(Protocol):
    """One step's plan, which serves every layer."""

    def __call__(self, rotated: Tensor, cache: Tensor, reach: Reach) -> Tensor:
        """Take [tokens, heads with Q's first, size] and one layer's cache. Return [tokens, Q heads * size]."""


@dataclass(slots=True)
class _Bucket:
    """Spans with the same number of queries and similar numbers of keys, padded to the longest."""

    cells: Tensor  # [spans * KV heads * keys]
    queries: Tensor  # [spans * KV heads * queries * group]
    results: Tensor  # the same, in the order in which the kernel lays out its output
    visible: np.ndarray  # [spans, queries, keys]
    distance: np.ndarray
    masks: dict[tuple[int | None, int], Tensor | None] = field(default_factory=dict)


@dataclass(slots=True)
class _LongChunk:
    tokens: slice
    cells: Tensor  # [2 * KV heads * keys], counting keys and values apart
    tiles: list[cpu.Tile]


class TorchAttention:
    def __init__(self, layout: Layout, parents: Tensor, heads: Heads, cache: Tensor) -> None:
        self._layout, self._heads, self._strides = layout, heads, cache.stride()
        self._spans = spans = layout.spans.copy()
        spans[:, Span.TABLE] += spans[:, Span.FORK] * parents.numpy()[spans[:, Span.QUERY]]
        self._merges = bool(spans[:, Span.PART].any())
        self._rows = len(layout.tokens) * heads.queries
        self._lse = torch.zeros((1 + self._merges) * self._rows)
        self._out = torch.empty(0)
        self._lse[self._rows :] = _HIDDEN
        self._plans: dict[bool, tuple[list[_LongChunk], list[_Bucket]]] = {}

    def _plan(self, by_products: bool) -> tuple[list[_LongChunk], list[_Bucket]]:
        spans, index = self._spans, self._layout.tokens[self._spans[:, Span.QUERY], Token.INDEX]
        long = by_products & (spans[:, Span.QUERIES] >= cpu.LONG) & (index < spans[:, Span.KEYS])
        chunks = [self._long_chunk(span) for span in spans[long]]
        spans, buckets = cut_queries(spans[~long], self._layout.tokens, _QUERIES), []
        # Padding costs at most half as much again; a span of many queries is worth a call of its own.
        lengths = np.log(np.maximum(spans[:, Span.KEYS], 64)) // np.log(1.5)
        kinds = spans[:, Span.QUERIES] + 1024 * np.where(spans[:, Span.QUERIES] > 32, spans[:, Span.KEYS], lengths)
        for kind in np.unique(kinds):
            alike = spans[kinds == kind]
            step = max(_KEYS_AT_ONCE // int(alike[:, Span.KEYS].max()), 1)
            buckets += [self._bucket(alike[start : start + step]) for start in range(0, len(alike), step)]
        return chunks, buckets

    def _long_chunk(self, span: np.ndarray) -> _LongChunk:
        query, count, table, keys = span[:4].tolist()
        group, tiles = self._heads.queries // self._heads.kv, []
        for start in range(0, count, _QUERIES):
            reach = torch.from_numpy(
                self._layout.tokens[query + start : query + min(start + _QUERIES, count), Token.REACH]
            )
            seen = (int(reach[-1]) // _QUERIES + 1) * _QUERIES  # rounded up, since oneDNN compiles for each shape
            mask = torch.where(torch.arange(int(reach[0]), seen) > reach.repeat_interleave(group)[:, None], _HIDDEN, 0)
            tiles.append(cpu.Tile(slice(start * group, (start + _QUERIES) * group), seen, mask))
        slots = self._layout.table[table + np.minimum(np.arange(seen), keys - 1)]
        cells = 2 * cell_numbers(slots, self._heads.kv, self._strides).T.ravel()
        return _LongChunk(slice(query, query + count), torch.from_numpy(np.r_[cells, cells + 1]), tiles)

    def _bucket(self, spans: np.ndarray) -> _Bucket:
        layout, heads, group = self._layout, self._heads, self._heads.queries // self._heads.kv
        query, count, table, keys, first, fork, part = spans.T[:7, :, None].astype(np.int64)
        query, key = query + np.arange(count[0, 0]), np.arange(keys.max())
        tokens = layout.tokens[query]
        index = (first + key).astype(np.int32)
        slots = layout.table[table + np.minimum(key, keys - 1)]
        slots = np.where((fork > 0) & (key >= keys - 1), tokens[:, :1, Token.SLOT], slots)
        head = np.arange(heads.queries).reshape(heads.kv, 1, group)
        results = (part * self._rows + query * heads.queries)[:, None, :, None] + head
        return _Bucket(
            cells=torch.from_numpy(cell_numbers(slots, heads.kv, self._strides).transpose(0, 2, 1).ravel()),
            queries=torch.from_numpy((query[:, None, :, None] * heads.queries + head).ravel()),
            results=torch.from_numpy(results.transpose(0, 2, 3, 1).ravel()),
            visible=(key < keys)[:, None] & (index[:, None] <= tokens[..., Token.REACH, None]),
            distance=tokens[..., Token.INDEX, None] - index[:, None],
        )

    def _mask(self, bucket: _Bucket, reach: Reach) -> Tensor | None:
        visible = bucket.visible & (bucket.distance < reach.window) if reach.window else bucket.visible
        if reach.bias is None and visible.all():
            return None
        spans, queries, keys = visible.shape
        group = self._heads.queries // self._heads.kv
        bias = torch.zeros(())
        if reach.bias is not None:
            bias = reach.bias[:, torch.from_numpy(bucket.distance).clamp(0, reach.bias.shape[1] - 1)]
            bias = bias.view(self._heads.kv, group, spans, queries, keys).permute(2, 0, 3, 1, 4)
        mask = torch.where(torch.from_numpy(visible)[:, None, :, None], bias, _HIDDEN).to(self._out.dtype)
        return mask.expand(-1, -1, -1, group, -1).reshape(spans, -1, queries * group, keys)

    def __call__(self, rotated: Tensor, cache: Tensor, reach: Reach) -> Tensor:
        heads, size = self._heads, self._heads.size
        cells, kind = cells_of(cache), (reach.window, id(reach.bias))
        if not len(self._out):
            self._out = rotated.new_zeros(len(self._lse), size)
        by_products = not reach.window and reach.bias is None and cpu.suits_products(rotated)
        if by_products not in self._plans:
            self._plans[by_products] = self._plan(by_products)
        chunks, buckets = self._plans[by_products]
        for chunk in chunks:
            pairs = cells.view(-1, size).index_select(0, chunk.cells).to(rotated.dtype)
            keys, values = pairs.view(2, heads.kv, -1, size)
            queries = rotated[chunk.tokens, : heads.queries].unflatten(1, (heads.kv, -1)).transpose(0, 1)
            out = cpu.attend(queries.flatten(1, 2), keys, values, reach.scale, chunk.tiles).view(queries.shape)
            self._out.view(-1, heads.kv, *queries.shape[2:])[chunk.tokens] = out.transpose(0, 1)
        flat = rotated[:, : heads.queries].reshape(-1, size) if buckets else rotated
        for bucket in buckets:
            if kind not in bucket.masks:
                bucket.masks[kind] = self._mask(bucket, reach)
            spans, mask = len(bucket.visible), bucket.masks[kind]
            pairs = cells.index_select(0, bucket.cells).to(rotated.dtype)
            keys, values = pairs.view(spans, heads.kv, -1, 2, size).unbind(3)
            queries = flat.index_select(0, bucket.queries).view(spans, heads.kv, -1, size)
            # The public function has this kernel behind it, but drops the log-sum-exp.
            out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
                queries, keys, values, attn_mask=mask, scale=reach.scale
            )
            self._out.index_copy_(0, bucket.results, out.transpose(1, 2).reshape(-1, size))
            if self._merges:
                self._lse.index_copy_(0, bucket.results, lse.transpose(1, 2).reshape(-1))
        out = self._out
        if self._merges:
            share = (self._lse[self._rows :] - self._lse[: self._rows]).sigmoid_()
            out = torch.lerp(out[: self._rows], out[self._rows :], share[:, None].to(out.dtype))
        return out.view(-1, heads.queries * size)[: len(rotated)]
