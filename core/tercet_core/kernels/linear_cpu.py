"""Projections on a CPU in float32, in Numba, with what comes before and after them fused in.

A weight is cut into panels of WIDE outputs, which lie input by input in the order that they are read. A panel takes
NARROW outputs from each half of the weight, so a gate and its value meet in one. While a thread multiplies a panel
with a block of rows, it fetches its next panel, evenly, so that memory and arithmetic work at the same time.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import carray
from torch import Tensor

from tercet_core.devices import runs_triton
from tercet_core.kernels.launch import Kernel, address, arguments, own_room, shares
from tercet_core.kernels.linear import Norm
from tercet_core.kernels.vectors import (
    HAS_HALVES,
    LOG2_E,
    NARROW,
    SUMS,
    WIDE,
    accumulate,
    copy,
    exp2,
    inner,
    larger,
    load,
    pointer,
    prefetch,
    rms_norm,
    scratch,
    spread,
    store,
    transpose,
)

_TANH = (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)
CURVES = {"silu": (1.0, 0.0), "quick_gelu": (1.702, 0.0), "gelu_new": _TANH, "gelu_pytorch_tanh": _TANH}
"""The activations that are x * sigmoid(a * x + b * x ** 3), with their a and b."""
_BLOCK_FLOATS = 1 << 16  # of inputs, which should stay in a core's own cache
_SLAB_FLOATS = 1 << 18  # of a weight, packed at a time: a copy of all the experts would take gigabytes
_EXPERT, _FIRST_ROW, _ROW_COUNT, _BLOCK_COLUMNS = range(4)
_TILE = 8  # SUMS, up to a power of two
_CALL = arguments(
    "weight halved bias inputs outputs panels blocks block_count most_rows x stride norm out gated adds", "eps a b"
)


class Panels:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """`weight` is [outputs, inputs], or [experts, outputs, inputs]."""
        self.shape = weight.shape
        self._outputs, self._inputs = weight.shape[-2:]
        # Most checkpoints hold 16-bit numbers. At that size they take half the time to read, and are widened in a
        # register: inputs, products and sums are all float32.
        halved = HAS_HALVES and _fits_halves(weight)
        self._weight = _cut(weight, torch.float16 if halved else torch.float32)
        self._bias = _cut(weight.new_zeros(self._outputs, 1) if bias is None else bias[:, None], torch.float32)
        self._most_rows = max(_BLOCK_FLOATS // self._inputs // SUMS, 4) * SUMS
        self._room = (self._most_rows // SUMS + 1) * _TILE * (self._inputs + -self._inputs % NARROW)
        sizes = (self._inputs, self._outputs, len(self._bias))
        self._own = (self._weight.data_ptr(), halved, self._bias.data_ptr(), *sizes)

    @staticmethod
    def take(weight: Tensor) -> bool:
        return weight.is_cpu and weight.dtype == torch.float32 and not runs_triton(weight.device)

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: str | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
        counts: list[int] | None = None,
    ) -> Tensor:
        """activation(norm(x) @ weight.T + bias), added in place to any `residual`.

        If `gated`, the first half is activated and multiplies the second. `counts` are each expert's rows, in order.
        """
        if x.ndim != 2:
            assert residual is None
            return self(x.reshape(-1, self._inputs), norm, activation, gated).unflatten(0, x.shape[:-1])
        if x.stride(1) != 1:
            x = x.contiguous()
        rows, width = x.shape[0], self._outputs >> gated
        out = x.new_empty(rows, width) if residual is None else residual.contiguous()
        assert x.dtype == out.dtype == torch.float32 and x.shape[1] == self._inputs and out.shape == (rows, width)
        blocks = _dense_blocks(rows, self._most_rows) if counts is None else _blocks(counts, self._most_rows)
        scales, eps = (address(norm.weight, torch.float32), norm.eps) if norm else (0, 0.0)
        KERNEL(
            *self._own,
            *(blocks.data_ptr(), blocks.shape[0], self._most_rows, x.data_ptr(), x.stride(0), scales, out.data_ptr()),
            *(gated, residual is not None, eps, *(CURVES[activation] if activation else (0.0, 0.0))),
            room=self._room,
        )
        return out


def packed_bfloat16(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """x @ weight.T + bias through oneDNN, which uses the CPU's own instructions for this type."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def _slab_panels(weight: Tensor) -> int:
    return max(_SLAB_FLOATS // weight.shape[-1] // NARROW, 1)


def _matrices(weight: Tensor) -> Tensor:
    return weight if weight.ndim == 3 else weight[None]


def _fits_halves(weight: Tensor) -> bool:
    """Whether they lose less than float32's own rounding."""
    slabs = (slab for matrix in _matrices(weight) for slab in matrix.split(_slab_panels(weight) * NARROW))
    return math.hypot(*(float(torch.dist(slab.half(), slab)) for slab in slabs)) <= float(weight.norm()) * 2**-24


def _cut(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs] or [experts, outputs, inputs] to [all panels, inputs, 2, NARROW]. Zeros fill the last."""
    (experts, outputs, inputs), step = _matrices(weight).shape, _slab_panels(weight)
    half = (outputs + 1) // 2
    panels = weight.new_empty(experts, -(-half // NARROW), inputs, 2, NARROW, dtype=dtype)
    for matrix, own in zip(_matrices(weight), panels, strict=True):
        for side, lines in enumerate((matrix[:half], matrix[half:])):
            for first in range(0, len(own), step):
                target, slab = own[first : first + step, :, side], lines[first * NARROW : (first + step) * NARROW]
                slab = F.pad(slab.to(dtype), (0, 0, 0, len(target) * NARROW - len(slab)))
                target.copy_(slab.unflatten(0, (-1, NARROW)).mT)
    return panels.flatten(0, 1)


def _blocks(counts: list[int], most: int) -> Tensor:
    """[blocks, _BLOCK_COLUMNS]: each one's expert, first row and number of rows."""
    blocks, start = [], 0
    for expert, count in enumerate(counts):
        if count:
            even = -(-count // (-(-count // most) * SUMS)) * SUMS
            blocks += [(expert, start + done, min(even, count - done)) for done in range(0, count, even)]
            start += count
    return torch.tensor(blocks)


@functools.lru_cache(64)
def _dense_blocks(rows: int, most: int) -> Tensor:
    return _blocks([rows], most)


@inner
def _take_rows(call: Any, block: Any, tiles: Any, width: int) -> None:
    """Copy a block's inputs, normed. Each tile of SUMS rows becomes [width, _TILE], so that it is read in order."""
    staged, rows = tiles + call.most_rows // SUMS * width * _TILE, block[_ROW_COUNT]
    for place in range(rows * width, _TILE * width if rows > 1 else 0):
        staged[place] = 0  # what was there may be slow to multiply
    for row in range(rows):
        target = staged + row % SUMS * width
        copy(target, pointer(call.x, np.float32) + (block[_FIRST_ROW] + row) * call.stride, call.inputs)
        if call.norm:
            rms_norm(target, pointer(call.norm, np.float32), call.inputs, call.eps)
        if row % SUMS == SUMS - 1 or row == rows - 1:
            for column in range(0, width, NARROW):
                transpose((tiles + (row // SUMS * width + column) * _TILE, NARROW), (staged + column, width), _TILE)


@inner
def _finish(call: Any, sums: Any, count: int, panel: int, first_row: int) -> None:
    """Add the bias to a tile's sums, activate them, and write them out."""
    half, width = (call.outputs + 1) // 2, call.outputs >> call.gated
    bias, one = load(pointer(call.bias, np.float32) + panel * WIDE, WIDE), spread(1, NARROW)
    a, b = spread(call.a * LOG2_E, NARROW), spread(call.b * LOG2_E, NARROW)
    for row in range(count):
        own = sums + row * WIDE
        store(own, load(own, WIDE) + bias)
        for side in range(2 - call.gated):
            x, column = load(own + side * NARROW, NARROW), side * half + panel * NARROW
            if call.a:
                x = x / (one + exp2(spread(0, NARROW) - larger(x * (a + b * x * x), spread(-60, NARROW))))
            if call.gated:
                x = x * load(own + NARROW, NARROW)
            target = pointer(call.out, np.float32) + (first_row + row) * width + column
            lanes = min(half - panel * NARROW, width - column)
            if lanes >= NARROW:
                store(target, x + load(target, NARROW) if call.adds else x)
            else:
                store(own, x)
                for lane in range(lanes):
                    target[lane] = own[lane] + target[lane] if call.adds else own[lane]


@inner
def _weights(call: Any, item: int) -> tuple[int, int]:
    """The address of an item's panel, and its bytes for one input. An item is a block and a panel."""
    expert, line = (
        pointer(call.blocks, np.int64)[item // call.panels * _BLOCK_COLUMNS + _EXPERT],
        WIDE * 4 >> call.halved,
    )
    return call.weight + (expert * call.panels + item % call.panels) * call.inputs * line, line


@inner
def _multiply(call: Any, block: Any, tiles: Any, width: int, sums: Any, item: int, following: int) -> None:
    (own, line), (ahead, _) = _weights(call, item), _weights(call, following)
    top, rows, panel = block[_FIRST_ROW], block[_ROW_COUNT], item % call.panels
    pace = math.ceil(line / math.ceil(rows / SUMS))  # in bytes for each input of each tile
    for first in range(0, rows, SUMS):
        count, tile = min(rows - first, SUMS), (tiles + first // SUMS * width * _TILE, 1, _TILE)
        for row in range(top + first, top + first + count):
            at = call.out + 4 * (row * (call.outputs >> call.gated) + panel * NARROW)
            prefetch(at)
            prefetch(at + 2 * call.outputs * (1 - call.gated))
        result, fetched = (sums, WIDE), (ahead, pace)
        if HAS_HALVES and call.halved:
            accumulate(count, result, None, tile, (pointer(own, np.uint16), WIDE), call.inputs, fetched)
        else:
            accumulate(count, result, None, tile, (pointer(own, np.float32), WIDE), call.inputs, fetched)
        _finish(call, sums, count, panel, top + first)
        ahead += pace * call.inputs


def _project(record: Any) -> None:
    call = carray(record, 1, _CALL)[0]
    width = call.inputs + -call.inputs % NARROW
    sums, tiles, taken = scratch(SUMS * WIDE), own_room(record, call), -1
    # Early blocks go out whole, and so are copied once. The last go panel by panel, so that the threads end together.
    whole, others = max(call.block_count - 2 * call.threads, 0), call.panels - 1
    for share, next_share in shares(record, whole + (call.block_count - whole) * call.panels):
        first, after = share + min(share, whole) * others, next_share + min(next_share, whole) * others
        block, last = (
            pointer(call.blocks, np.int64) + first // call.panels * _BLOCK_COLUMNS,
            first + (share < whole) * others,
        )
        if taken != first // call.panels:
            taken = first // call.panels
            _take_rows(call, block, tiles, width)
        for item in range(first, last + 1):
            _multiply(call, block, tiles, width, sums, item, item + 1 if item < last else after)


KERNEL = Kernel(_project, _CALL)
