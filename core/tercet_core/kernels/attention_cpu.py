"""Paged group attention on a CPU, in Numba. Sums are float32, whatever the cache holds.

A tile is some queries, with all the heads of one KV head, against a run of keys. Each lane of a vector is one query
head, so keys and values are used as they lie in their pages, and nothing is summed across lanes. A row's tail goes on
from the result of its prompt.
"""

import functools
import inspect
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import carray, cfunc, njit, types
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.batch import Layout, Span, Token, cut_queries
from tercet_core.kernels.attention import Heads, Reach
from tercet_core.kernels.fp8 import FP8
from tercet_core.kernels.vectors import (
    NARROW,
    SUMS,
    WIDE,
    accumulate,
    exp2,
    larger,
    launch,
    load,
    pointer,
    prefetch,
    store,
    take_turn,
)
from tercet_core.pages import PAGE

_KEYS = 32  # in one turn of the loop
_AHEAD = 16  # keys are asked of the memory this many before their turn
_LEAST = -1e30  # finite, so that a part with nothing to see weighs nothing rather than NaN
_LOG2_E = math.log2(math.e)
_WIDENED_FP8 = torch.arange(256, dtype=torch.uint8).view(FP8).float().numpy()
_SLOT, _INDEX, _REACH, _TOKEN_COLUMNS = map(int, (Token.SLOT, Token.INDEX, Token.REACH, Token.COLUMNS))
_SPAN_COLUMNS = int(Span.COLUMNS)
_FIELDS = """next_item next_thread tiles tile_count tokens table out lse scratch room query_heads kv_heads size
    queries query_stride cache cell_bytes page_stride head_stride token_stride window bias distances"""
_CALL = np.dtype([*((name, np.int64) for name in _FIELDS.split()), ("scale", np.float64)])
"""The kernel's arguments. Arrays are given by address."""


class CpuAttention:
    def __init__(self, layout: Layout, parents: Tensor, heads: Heads) -> None:
        spans, self._layout = layout.spans.copy(), layout
        spans[:, Span.TABLE] += spans[:, Span.FORK] * parents.numpy()[spans[:, Span.QUERY]]
        tiles = cut_queries(spans, layout.tokens, max(WIDE * heads.kv // heads.queries, 1))
        tiles = tiles[np.argsort(-tiles[:, Span.KEYS], kind="stable")]  # so that the threads end together
        self._tiles = [some for part in (0, 1) if len(some := tiles[tiles[:, Span.PART] == part])]
        self._out = torch.zeros(len(layout.tokens), heads.queries * heads.size)
        self._lse = torch.empty(len(layout.tokens), heads.queries)
        room = (2 + _KEYS) * WIDE + 2 * (heads.size + SUMS) * (WIDE + _KEYS)
        self._scratch = torch.zeros(torch.get_num_threads(), room)
        arrays = [layout.tokens.ctypes.data, layout.table.ctypes.data]
        arrays += [tensor.data_ptr() for tensor in (self._out, self._lse, self._scratch)]
        self._passes = [(0, 0, some.ctypes.data, len(some), *arrays, room, *heads) for some in self._tiles]

    def __call__(self, rotated: Tensor, cache: Tensor, reach: Reach) -> Tensor:
        queries, bias = rotated.float(), reach.bias
        assert queries.stride()[1:] == (queries.shape[2], 1) and (bias is None or bias.is_contiguous())
        own = (queries.data_ptr(), queries.stride(0), cache.data_ptr(), cache.itemsize, *cache.stride()[:3])
        weighing = (reach.window or 1 << 30, *((0, 0) if bias is None else (bias.data_ptr(), bias.shape[1])))
        for shared in self._passes:
            launch(kernel(), np.array([(*shared, *own, *weighing, reach.scale * _LOG2_E)], _CALL))
        return self._out[: len(rotated)].to(rotated.dtype)


@functools.cache
def kernel() -> Any:
    """The first call on a machine compiles it, in a few seconds. Later ones find it in Numba's cache."""
    # That cache notices a change to this file alone, so the kernel is named after all else that is compiled into it.
    borrowed = (Path(inspect.getfile(launch)).read_text(), WIDE, PAGE, list(Token), list(Span))
    _attend.__qualname__ = f"_attend_{zlib.crc32(repr(borrowed).encode()):x}"
    try:
        return cfunc(types.void(types.voidptr), cache=True, error_model="numpy")(_attend)
    except RuntimeError as error:
        raise StartError(f"Numba failed ({error}). Set NUMBA_CACHE_DIR to a folder that can be written.") from error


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


_inner = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_inner
def _address(call: Any, tile: Any, kv_head: int, key: int) -> int:
    """Of one of a tile's keys, which its value follows."""
    slot = pointer(call.table, np.int32)[tile[2] + key]
    if tile[5] and key == tile[3] - 1:
        slot = pointer(call.tokens, np.int32)[tile[0] * _TOKEN_COLUMNS + _SLOT]
    cell = slot // PAGE * call.page_stride + kv_head * call.head_stride + slot % PAGE * call.token_stride
    return call.cache + cell * call.cell_bytes


@_inner
def _score(
    call: Any, tile: Any, kv_head: int, first: int, count: int, q: Any, pairs: Any, scores: Any, lanes: int
) -> None:
    """Copy some keys and their values into `pairs` as float32, and multiply the keys with the queries."""
    width = 2 * call.size
    for key in range(count):
        source, target = _address(call, tile, kv_head, first + key), pairs + key * width
        ahead = _address(call, tile, kv_head, min(first + key + _AHEAD, tile[3] - 1))
        for line in range(ahead, ahead + width * call.cell_bytes, 64):
            prefetch(line)
        if call.cell_bytes == 4:
            for column in range(0, width - NARROW + 1, NARROW):
                store(target + column, load(pointer(source, np.float32) + column, NARROW))
            for column in range(width - width % NARROW, width):
                target[column] = pointer(source, np.float32)[column]
        elif call.cell_bytes == 2:
            for column in range(width):
                pointer(target, np.uint32)[column] = pointer(source, np.uint16)[column] << 16
        else:
            for column in range(width):
                target[column] = _WIDENED_FP8[pointer(source, np.uint8)[column]]
        if key % SUMS == SUMS - 1 or key == count - 1:
            start = key // SUMS * SUMS
            accumulate(scores + start * lanes, None, pairs + start * width, width, 1, q, call.size, lanes)


@_inner
def _weigh(call: Any, scores: Any, lanes: int, token: int, head: int, first: int, count: int) -> None:
    """Apply one lane's bias, and hide the keys that are out of its reach. `first` is the first key's place."""
    own = pointer(call.tokens, np.int32) + token * _TOKEN_COLUMNS
    distance, bias = own[_INDEX] - first, pointer(call.bias, np.float32) + head * call.distances
    for key in range(count if call.distances else 0):
        scores[key * lanes] += bias[min(max(distance - key, 0), call.distances - 1)] * _LOG2_E
    for key in range(min(distance - call.window + 1, count)):
        scores[key * lanes] = -np.inf
    for key in range(max(own[_REACH] + 1 - first, 0), count):
        scores[key * lanes] = -np.inf


@_inner
def _gather(size: int, count: int, state: Any, result: Any, pairs: Any, scores: Any, lanes: int) -> None:
    """Take some keys' values into the running softmax, whose `state` is each lane's best score and then its mass."""
    before = best = load(state, lanes)
    for key in range(count):
        best = larger(load(scores + key * lanes, lanes), best)
    fade = exp2(before - best)
    mass = load(state + WIDE, lanes) * fade
    for key in range(count):
        weight = exp2(load(scores + key * lanes, lanes) - best)
        store(scores + key * lanes, weight)
        mass = mass + weight
    store(state, best)
    store(state + WIDE, mass)
    for column in range(0, size, SUMS):
        accumulate(result + column * lanes, fade, pairs + size + column, 1, 2 * size, scores, count, lanes)


@_inner
def _tile(call: Any, state: Any, tile: Any, kv_head: int, first_row: int) -> None:
    """Rows count the tile's query heads, token by token. This takes up to WIDE of them."""
    start, keys, first, goes_on = tile[0], tile[3], tile[4], tile[6]
    size, group, scale = call.size, call.query_heads // call.kv_heads, np.float32(call.scale)
    rows = min(tile[1] * group - first_row, WIDE)
    lanes = NARROW if rows <= NARROW else WIDE
    scores = state + 2 * WIDE
    q = scores + _KEYS * WIDE
    result = q + (size + SUMS) * WIDE
    pairs = result + (size + SUMS) * WIDE
    out, lse = pointer(call.out, np.float32), pointer(call.lse, np.float32)

    for place in range((size + SUMS) * lanes):
        q[place] = result[place] = 0
    tokens, earliest = pointer(call.tokens, np.int32), 1 << 30
    for lane in range(rows):
        token, head = start + (first_row + lane) // group, kv_head * group + (first_row + lane) % group
        earliest = min(earliest, tokens[token * _TOKEN_COLUMNS + _INDEX])
        query = pointer(call.queries, np.float32) + token * call.query_stride + head * size
        row = token * call.query_heads + head
        state[lane], state[WIDE + lane] = (lse[row], 1.0) if goes_on else (np.float32(_LEAST), 0.0)
        for column in range(size):
            q[column * lanes + lane] = query[column] * scale
        for column in range(size if goes_on else 0):
            result[column * lanes + lane] = out[row * size + column]

    reach = tokens[start * _TOKEN_COLUMNS + _REACH]
    for step in range(max(earliest - first - call.window + 1, 0), keys, _KEYS):
        count = min(keys - step, _KEYS)
        if lanes == NARROW:
            _score(call, tile, kv_head, step, count, q, pairs, scores, NARROW)
        else:
            _score(call, tile, kv_head, step, count, q, pairs, scores, WIDE)
        if first + step + count > reach + 1 or call.window < 1 << 30 or call.distances:
            for lane in range(rows):
                token, head = start + (first_row + lane) // group, kv_head * group + (first_row + lane) % group
                _weigh(call, scores + lane, lanes, token, head, first + step, count)
        if lanes == NARROW:
            _gather(size, count, state, result, pairs, scores, NARROW)
        else:
            _gather(size, count, state, result, pairs, scores, WIDE)

    for lane in range(rows):
        row = (start + (first_row + lane) // group) * call.query_heads + kv_head * group + (first_row + lane) % group
        mass = state[WIDE + lane] + np.float32(1e-30)
        lse[row], share = state[lane] + np.log2(mass), np.float32(1) / mass
        for column in range(size):
            out[row * size + column] = result[column * lanes + lane] * share


def _attend(arguments: Any) -> None:
    call, counters = carray(arguments, 1, _CALL)[0], pointer(arguments, np.int64)
    scratch = pointer(call.scratch, np.float32) + take_turn(counters + 1) * call.room
    item = take_turn(counters)
    while item < call.kv_heads * call.tile_count:
        tile = pointer(call.tiles, np.int32) + item % call.tile_count * _SPAN_COLUMNS
        for row in range(0, tile[1] * (call.query_heads // call.kv_heads), WIDE):
            _tile(call, scratch, tile, item // call.tile_count, row)
        item = take_turn(counters)
