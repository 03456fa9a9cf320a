"""Paged group attention on a CPU, in Numba. Sums are float32, whatever the cache holds.

A tile is some queries against a run of keys, and a row is one query head of one of them. A thread takes a tile's rows
of one KV head, and copies that head's keys and values out of their pages a few at a time, once for all the rows. A
row's tail goes on from the result of its prompt.
"""

from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from tercet_core.batch import Layout, Span, Token, cut_queries
from tercet_core.kernels.attention import Heads, Reach
from tercet_core.kernels.fp8 import FP8
from tercet_core.kernels.launch import Kernel, arguments, shares
from tercet_core.kernels.vectors import (
    LOG2_E,
    NARROW,
    SUMS,
    WIDE,
    accumulate,
    copy,
    exp2,
    first_lane,
    inner,
    larger,
    largest,
    load,
    pointer,
    prefetch,
    scratch,
    spread,
    store,
    total,
    transpose,
    zeros,
)
from tercet_core.pages import PAGE

_TILE_FLOATS = 384 * 64  # of queries, which lie on the stack
_KEYS = 128  # in one turn of the loop
_SCORES = _KEYS + NARROW  # the room for a row's, since those out of reach are hidden by whole vectors
_AHEAD = 16  # keys are asked of the memory this many before their turn
_LEAST = np.float32(-1e30)  # finite, so that a part with nothing to see weighs nothing rather than NaN
_NO_WINDOW = 1 << 30
_WIDENED_FP8 = torch.arange(256, dtype=torch.uint8).view(FP8).float().numpy()
_SLOT, _INDEX, _REACH, _TOKEN_COLUMNS = map(int, (Token.SLOT, Token.INDEX, Token.REACH, Token.COLUMNS))
_QUERY, _QUERIES, _TABLE, _KEY_COUNT = map(int, (Span.QUERY, Span.QUERIES, Span.TABLE, Span.KEYS))
_FIRST, _FORK, _PART, _SPAN_COLUMNS = map(int, (Span.FIRST, Span.FORK, Span.PART, Span.COLUMNS))
_CALL = arguments(
    """tiles tile_count tokens table out lse query_heads kv_heads size queries query_stride
    cache cell_bytes page_stride head_stride token_stride window bias distances""",
    "scale",
)


class CpuAttention:
    def __init__(self, layout: Layout, parents: Tensor, heads: Heads) -> None:
        spans, self._layout = layout.spans.copy(), layout  # kept alive, like the tiles, for their addresses
        spans[:, Span.TABLE] += spans[:, Span.FORK] * parents.numpy()[spans[:, Span.QUERY]]
        enough = len(layout.tokens) * heads.queries // (2 * torch.get_num_threads())  # for two tiles a thread
        rows = min(max(enough, 4 * SUMS), _TILE_FLOATS // max(heads.size, 64))
        tiles = cut_queries(spans, layout.tokens, max(rows * heads.kv // heads.queries, 1))
        tiles = tiles[np.argsort(-tiles[:, Span.KEYS], kind="stable")]  # so that the threads end together
        self._tiles = [some for part in (0, 1) if len(some := tiles[tiles[:, Span.PART] == part])]
        self._out = torch.zeros(len(layout.tokens), heads.queries * heads.size, dtype=torch.float32)
        self._lse = self._out.new_empty(len(layout.tokens), heads.queries)
        arrays = (layout.tokens.ctypes.data, layout.table.ctypes.data, self._out.data_ptr(), self._lse.data_ptr())
        self._passes = [(some.ctypes.data, len(some), *arrays, *heads) for some in self._tiles]

    def __call__(self, rotated: Tensor, cache: Tensor, reach: Reach) -> Tensor:
        queries, bias = rotated.float(), reach.bias
        assert queries.stride()[1:] == (queries.shape[2], 1) and (bias is None or bias.is_contiguous())
        own = (queries.data_ptr(), queries.stride(0), cache.data_ptr(), cache.itemsize, *cache.stride()[:3])
        weighing = (reach.window or _NO_WINDOW, *((0, 0) if bias is None else (bias.data_ptr(), bias.shape[1])))
        for shared in self._passes:
            KERNEL(*shared, *own, *weighing, reach.scale)
        out = self._out if len(rotated) == len(self._out) else self._out[: len(rotated)]
        return out if queries is rotated else out.to(rotated.dtype)


def dense_attention(queries: Tensor, keys: Tensor, values: Tensor, length: int) -> Tensor:
    """Each is [tokens, heads, size]: runs of `length` tokens that attend to themselves. Returns [tokens, width]."""
    (count, heads, size), runs = queries.shape, np.arange(0, len(queries), length)
    tokens, spans = np.zeros((count, Token.COLUMNS), np.int32), np.zeros((len(runs), Span.COLUMNS), np.int32)
    tokens[:, Token.REACH] = length - 1
    spans[:, [Span.QUERY, Span.TABLE]], spans[:, [Span.QUERIES, Span.KEYS]] = runs[:, None], length
    pairs = keys.new_empty(heads, -(-count // PAGE) * PAGE, 2, size)
    pairs[:, :count, 0], pairs[:, :count, 1] = keys.transpose(0, 1), values.transpose(0, 1)
    layout = Layout(tokens, spans, np.arange(count, dtype=np.int32))
    attention = CpuAttention(layout, torch.zeros(count, dtype=torch.int32), Heads(heads, heads, size))
    return attention(queries, pairs.unflatten(1, (-1, PAGE)).transpose(0, 1), Reach(size**-0.5))


@inner
def _address(call: Any, item: int, key: int) -> int:
    """Of one of an item's keys, which its value follows. An item is a tile and a KV head."""
    tile = pointer(call.tiles, np.int32) + item // call.kv_heads * _SPAN_COLUMNS
    slot = pointer(call.table, np.int32)[tile[_TABLE] + min(key, tile[_KEY_COUNT] - 1)]
    if tile[_FORK] and key >= tile[_KEY_COUNT] - 1:
        slot = pointer(call.tokens, np.int32)[tile[_QUERY] * _TOKEN_COLUMNS + _SLOT]
    cell = slot // PAGE * call.page_stride + item % call.kv_heads * call.head_stride + slot % PAGE * call.token_stride
    return call.cache + cell * call.cell_bytes


@inner
def _widen(target: Any, source: int, count: int, cell_bytes: int) -> None:
    if cell_bytes == 4:
        copy(target, pointer(source, np.float32), count)
    elif cell_bytes == 2:
        for column in range(count):
            pointer(target, np.uint32)[column] = pointer(source, np.uint16)[column] << 16
    else:
        for column in range(count):
            target[column] = _WIDENED_FP8[pointer(source, np.uint8)[column]]


@inner
def _weigh(call: Any, scores: Any, count: int, token: int, head: int, first: int, state: Any) -> float:
    """Turn a row's scores into weights in its running softmax, and return by how much its older weights fade.

    `first` is the first key's place in its sequence. `state` is NARROW parts of the row's mass, then its best score.
    """
    own = pointer(call.tokens, np.int32) + token * _TOKEN_COLUMNS
    distance, bias = own[_INDEX] - first, pointer(call.bias, np.float32) + head * call.distances
    for key in range(count if call.distances else 0):
        scores[key] += bias[min(max(distance - key, 0), call.distances - 1)] * LOG2_E
    for key in range(min(distance - call.window + 1, count)):
        scores[key] = -np.inf
    for key in range(min(max(own[_REACH] + 1 - first, 0), count), count + -count % NARROW, NARROW):
        store(scores + key, spread(-np.inf, NARROW))
    before = best = spread(state[NARROW], NARROW)
    for key in range(0, count, NARROW):
        best = larger(load(scores + key, NARROW), best)
    state[NARROW] = largest(best)
    best = spread(state[NARROW], NARROW)
    fade = exp2(before - best)
    mass = load(state, NARROW) * fade
    for key in range(0, count, NARROW):
        weight = exp2(load(scores + key, NARROW) - best)
        store(scores + key, weight)
        mass = mass + weight
    store(state, mass)
    return first_lane(fade)


@inner
def _take_keys(call: Any, item: int, then: int, first: int, length: int, keys: Any, values: Any, width: int) -> None:
    """Copy one turn's keys, as [size, _KEYS], and values, as [_KEYS, width]. `then` is the thread's next item."""
    count, staged = min(length - first, _KEYS), scratch(NARROW * width)
    for key in range(count):
        later = first + key + _AHEAD
        ahead = _address(call, item, later) if later < length else _address(call, then, later - max(length, _AHEAD))
        for line in range(ahead, ahead + 2 * call.size * call.cell_bytes, 64):
            prefetch(line)
        source = _address(call, item, first + key)
        _widen(staged + key % NARROW * width, source, call.size, call.cell_bytes)
        _widen(values + key * width, source + call.size * call.cell_bytes, call.size, call.cell_bytes)
        if key % NARROW == NARROW - 1 or key == count - 1:
            for column in range(0, call.size, NARROW):
                transpose((keys + column * _KEYS + key // NARROW * NARROW, _KEYS), (staged + column, width), NARROW)


@inner
def _item(call: Any, item: int, following: int) -> None:
    tile = pointer(call.tiles, np.int32) + item // call.kv_heads * _SPAN_COLUMNS
    start, length, first, goes_on = tile[_QUERY], tile[_KEY_COUNT], tile[_FIRST], tile[_PART]
    size, group, tokens = call.size, call.query_heads // call.kv_heads, pointer(call.tokens, np.int32)
    rows, width = tile[_QUERIES] * group, size + -size % WIDE
    queries, results = zeros((rows + SUMS) * width), zeros((rows + SUMS) * width)
    keys, values = scratch(width * _KEYS), zeros(_KEYS * width) if size < width else scratch(_KEYS * width)
    scores, fades, states = scratch(SUMS * _SCORES), zeros(SUMS), scratch(rows * WIDE)
    token_of, head_of = pointer(scratch(rows), np.int32), pointer(scratch(rows), np.int32)
    out, lse = pointer(call.out, np.float32), pointer(call.lse, np.float32)

    earliest, scale = _NO_WINDOW, call.scale * LOG2_E
    for row in range(rows):
        token, head = token_of[row], head_of[row] = start + row // group, item % call.kv_heads * group + row % group
        earliest, own = min(earliest, tokens[token * _TOKEN_COLUMNS + _INDEX]), token * call.query_heads + head
        query = pointer(call.queries, np.float32) + token * call.query_stride + head * size
        for column in range(size):
            queries[row * width + column] = query[column] * scale
        store(states + row * WIDE, spread(goes_on / NARROW, NARROW))
        states[row * WIDE + NARROW] = lse[own] if goes_on else _LEAST
        copy(results + row * width, out + own * size, size * goes_on)

    for step in range(max(earliest - first - call.window + 1, 0), length, _KEYS):
        _take_keys(call, item, following, step, length, keys, values, width)
        for top in range(0, rows, SUMS):
            some = min(rows - top, SUMS)
            reach = tokens[token_of[top + some - 1] * _TOKEN_COLUMNS + _REACH]
            seen, own_queries = min(reach + 1 - first - step, length - step, _KEYS), (queries + top * width, width, 1)
            if seen <= 0:
                continue
            for key in range(0, seen, WIDE):
                accumulate(some, (scores + key, _SCORES), None, own_queries, (keys + key, _KEYS), size, None)
            for row in range(top, top + some):
                own_scores, state = scores + (row - top) * _SCORES, states + row * WIDE
                fades[row - top] = _weigh(call, own_scores, seen, token_of[row], head_of[row], first + step, state)
            for column in range(0, size, WIDE):
                result = (results + top * width + column, width)
                accumulate(some, result, fades, (scores, _SCORES, 1), (values + column, width), seen, None)

    for row in range(rows):
        own = token_of[row] * call.query_heads + head_of[row]
        mass = total(load(states + row * WIDE, NARROW)) + np.float32(1e-30)
        lse[own], share = states[row * WIDE + NARROW] + np.log2(mass), np.float32(1) / mass
        for column in range(size):
            out[own * size + column] = results[row * width + column] * share


def _attend(record: Any) -> None:
    call = carray(record, 1, _CALL)[0]
    for item, following in shares(record, call.kv_heads * call.tile_count):
        _item(call, item, following)


KERNEL = Kernel(_attend, _CALL, PAGE, FP8, list(Token), list(Span))
