"""Paged group attention, in Triton.

The host cuts a step's spans into tiles: some queries, with all the heads of one KV head, against a run of keys. Tiles
with few queries (tails, lone rows) and with many (shared prompts, chunks) each have a launch. A token with several
tiles gets partial results, which a third launch merges. An empty tile does nothing, so a CUDA graph can hold a fixed
number of them.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_core.batch import Layout, Span, Token, cut_queries, ranks
from tercet_core.kernels.attention import Heads, Reach
from tercet_core.kernels.chain import await_inputs, chained
from tercet_core.pages import PAGE

_NO_WINDOW = 1 << 30
_TOKEN_COLUMNS, _SPAN_COLUMNS = tl.constexpr(int(Token.COLUMNS)), tl.constexpr(int(Span.COLUMNS))
_SLOT, _INDEX, _REACH = tl.constexpr(int(Token.SLOT)), tl.constexpr(int(Token.INDEX)), tl.constexpr(int(Token.REACH))
_PARTS, _FIRST_PART = tl.constexpr(int(Token.PARTS)), tl.constexpr(int(Token.FIRST_PART))
_PAGE = tl.constexpr(PAGE)
_LOG2_E = tl.constexpr(1.4426950408889634)


class Shape(NamedTuple):
    rows: int  # queries times the heads that share a KV head
    keys: int  # in one turn of the loop
    warps: int
    stages: int
    tiles: int  # long runs of keys are split until there are about this many tiles, which fills the device


class Tiling:
    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        self.heads = heads
        self._group = heads.queries // heads.kv
        units = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
        least, tiles = max(16, triton.next_power_of_2(self._group)), triton.cdiv(units, heads.kv)
        if dtype == torch.float32 or heads.size > 128:  # these need more shared memory a key
            self.shapes = (Shape(least, 32, 4, 2, 4 * tiles), Shape(2 * least, 32, 4, 2, tiles))
        else:
            self.shapes = (Shape(least, 64, 4, 3, 4 * tiles), Shape(128, 64, 8, 3, tiles))

    def capacity(self, tokens: int) -> tuple[list[int], int]:
        """The most tiles of each shape, and the most partial results, that a step of this many tokens can have."""
        (narrow, wide), (few, many) = self.shapes, (shape.rows // self._group for shape in self.shapes)
        wide_tiles = tokens // (few + 1) + tokens // many + wide.tiles if tokens > few else 0
        parts = 2 * (tokens + narrow.tiles * min(few, tokens) + wide.tiles * min(many, tokens))
        return [tokens + tokens // 2 + narrow.tiles, wide_tiles], parts

    def cut(self, layout: Layout) -> tuple[list[np.ndarray], int]:
        """The tiles of each shape and the number of partial results. Fills in each token's parts."""
        is_wide = layout.spans[:, Span.QUERIES] > self.shapes[0].rows // self._group
        counts = np.zeros((2, len(layout.tokens)), np.int32)
        cuts = []
        for shape, spans in zip(self.shapes, (layout.spans[~is_wide], layout.spans[is_wide]), strict=True):
            tiles = cut_queries(spans, layout.tokens, shape.rows // self._group)
            length = max(2, triton.cdiv(int(tiles[:, Span.KEYS].sum()), shape.tiles * shape.keys)) * shape.keys
            pieces, queries = -(-tiles[:, Span.KEYS] // length), tiles[:, Span.QUERIES]
            part, query = np.repeat(tiles[:, [Span.PART, Span.QUERY]], queries, axis=0).T
            counts[part, query + ranks(queries)] = np.repeat(pieces, queries)
            cuts.append((np.repeat(tiles, pieces, axis=0), ranks(pieces), length))
        for tiles, piece, length in cuts:
            tiles[:, Span.TABLE] += piece * length
            tiles[:, Span.FIRST] += piece * length
            tiles[:, Span.KEYS] = np.minimum(tiles[:, Span.KEYS] - piece * length, length)
            tiles[:, Span.PART] = tiles[:, Span.PART] * counts[0, tiles[:, Span.QUERY]] + piece
        parts = counts.sum(axis=0)
        parts[parts == 1] = 0  # a token with one tile is written straight to the output
        layout.tokens[:, Token.PARTS] = parts
        layout.tokens[:, Token.FIRST_PART] = np.cumsum(parts) - parts
        longest_first = [tiles[np.argsort(-tiles[:, Span.KEYS])] for tiles, _, _ in cuts]
        return longest_first, int(parts.sum())


class TritonAttention:
    def __init__(
        self, tiling: Tiling, tokens: Tensor, tiles: list[Tensor], table: Tensor, parents: Tensor, parts: int
    ) -> None:
        self._heads = heads = tiling.heads
        self._launches = [(shape, some) for shape, some in zip(tiling.shapes, tiles, strict=True) if len(some)]
        self._inputs = (tokens, table, parents)
        self._merges = parts > 0
        self._parts = torch.empty(parts + 1, heads.queries, heads.size, dtype=torch.float32, device=tokens.device)
        self._lse = torch.empty(parts + 1, heads.queries, dtype=torch.float32, device=tokens.device)

    def __call__(self, rotated: Tensor, cache: Tensor, reach: Reach) -> Tensor:
        heads = self._heads
        out = rotated.new_empty(len(rotated), heads.queries * heads.size)
        block = max(16, triton.next_power_of_2(heads.size))
        for shape, tiles in self._launches:
            _attend[(len(tiles) * heads.kv,)](
                rotated,
                cache,
                out,
                self._parts,
                self._lse,
                tiles,
                *self._inputs,
                reach.bias,
                reach.scale,
                *cache.stride()[:3],
                *heads,
                ALL_HEADS=rotated.shape[1],
                WINDOW=reach.window or _NO_WINDOW,
                DISTANCES=0 if reach.bias is None else reach.bias.shape[1],
                ROWS=shape.rows,
                KEYS=shape.keys,
                BLOCK=block,
                num_warps=shape.warps,
                num_stages=shape.stages,
                **chained(out.device),
            )
        if self._merges:
            grid = (len(rotated), triton.cdiv(heads.queries, 4))
            _merge[grid](
                out,
                self._parts,
                self._lse,
                self._inputs[0],
                heads.queries,
                heads.size,
                4,
                4,
                block,
                **chained(out.device),
            )
        return out


@triton.jit(do_not_specialize_on_alignment=["parents"])
def _attend(
    rotated: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    table: tl.tensor,
    parents: tl.tensor,
    bias: tl.tensor,
    scale: float,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    DISTANCES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    GROUP: tl.constexpr = Q_HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tiles + tl.program_id(0) // KV_HEADS * _SPAN_COLUMNS
    start, queries, offset, keys = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    first, fork, part = tl.load(tile + 4), tl.load(tile + 5), tl.load(tile + 6)
    if queries == 0:
        return

    row, column = tl.arange(0, ROWS), tl.arange(0, BLOCK)
    token = start + tl.minimum(row // GROUP, queries - 1)
    head = kv_head * GROUP + row % GROUP
    inside = column[None, :] < SIZE
    q = tl.load(rotated + (token.to(tl.int64) * ALL_HEADS + head)[:, None] * SIZE + column, inside, 0.0)
    # From here on, places count from the tile's first key.
    index = tl.load(tokens + token * _TOKEN_COLUMNS + _INDEX) - first
    reach = tl.minimum(tl.load(tokens + token * _TOKEN_COLUMNS + _REACH) - first, keys - 1)
    leader = tokens + start * _TOKEN_COLUMNS
    own_place, own_slot = tl.load(leader + _INDEX) - first, tl.load(leader + _SLOT)
    table += offset + fork * tl.load(parents + start)
    cache += kv_head.to(tl.int64) * HEAD_STRIDE

    begin = tl.maximum(tl.min(index) - WINDOW + 1, 0) // KEYS * KEYS
    plain = begin  # up to here every query sees every key, and no mask is needed
    if WINDOW == 1 << 30 and DISTANCES == 0 and ROWS > 16:
        plain = tl.maximum(tl.minimum(tl.load(leader + _REACH) - first, keys), 0) // KEYS * KEYS

    best = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, BLOCK], tl.float32)
    for masked in tl.static_range(2):
        for step in range(plain if masked else begin, keys if masked else plain, KEYS):
            place = step + tl.arange(0, KEYS)
            slot = tl.load(table + tl.minimum(place, keys - 1))
            if masked:
                slot = tl.where((fork > 0) & (place >= own_place), own_slot, slot)
            cell = (slot // _PAGE).to(tl.int64) * PAGE_STRIDE + slot % _PAGE * TOKEN_STRIDE
            pair = cache + cell[:, None] + column[None, :]
            if BLOCK == SIZE:
                k, v = tl.load(pair), tl.load(pair + SIZE)
            else:
                k, v = tl.load(pair, inside, 0.0), tl.load(pair + SIZE, inside, 0.0)
            k, v = k.to(q.dtype), v.to(q.dtype)
            score = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E)
            if masked:
                distance = index[:, None] - place[None, :]
                if DISTANCES > 0:
                    bucket = tl.minimum(tl.maximum(distance, 0), DISTANCES - 1)
                    score += tl.load(bias + head[:, None] * DISTANCES + bucket) * _LOG2_E
                score = tl.where((place[None, :] <= reach[:, None]) & (distance < WINDOW), score, -float("inf"))
            raised = tl.maximum(best, tl.max(score, 1))
            weight, fade = tl.exp2(score - raised[:, None]), tl.exp2(best - raised)
            total = total * fade + tl.sum(weight, 1)
            result = tl.dot(weight.to(v.dtype), v, result * fade[:, None], input_precision="ieee")
            best = raised

    total = tl.maximum(total, 1e-30)
    result /= total[:, None]
    real = row < queries * GROUP
    if tl.load(leader + _PARTS) == 0:
        tl.store(out + (token.to(tl.int64) * Q_HEADS + head)[:, None] * SIZE + column, result, real[:, None] & inside)
    else:
        target = (tl.load(tokens + token * _TOKEN_COLUMNS + _FIRST_PART) + part).to(tl.int64) * Q_HEADS + head
        tl.store(parts + target[:, None] * SIZE + column, result, real[:, None] & inside)
        tl.store(part_lse + target, best + tl.log2(total), real)


@triton.jit
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    tokens: tl.tensor,
    Q_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    count = tl.load(tokens + token * _TOKEN_COLUMNS + _PARTS)
    first = tl.load(tokens + token * _TOKEN_COLUMNS + _FIRST_PART).to(tl.int64)
    if count == 0:
        return
    head, column = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, BLOCK)
    best = tl.full([HEADS], -1e30, tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    result = tl.zeros([HEADS, BLOCK], tl.float32)
    for step in range(0, count, PARTS):
        part = step + tl.arange(0, PARTS)[:, None]
        source, present = (first + part) * Q_HEADS + head[None, :], (part < count) & (head[None, :] < Q_HEADS)
        lse = tl.load(part_lse + source, present, -float("inf"))
        values = tl.load(parts + source[:, :, None] * SIZE + column, present[:, :, None] & (column < SIZE), 0.0)
        raised = tl.maximum(best, tl.max(lse, 0))
        weight, fade = tl.exp2(lse - raised[None, :]), tl.exp2(best - raised)
        total = total * fade + tl.sum(weight, 0)
        result = result * fade[:, None] + tl.sum(weight[:, :, None] * values, 0)
        best = raised
    real = (head[:, None] < Q_HEADS) & (column < SIZE)
    tl.store(out + (token * Q_HEADS + head)[:, None] * SIZE + column, result / tl.maximum(total, 1e-30)[:, None], real)
