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
    LOG2_E,
    NARROW,
    SUMS,
    WIDE,
    accumulate,
    copy,
    exp2,
    inner,
    inverse_rms,
    larger,
    load,
    pointer,
    prefetch,
    scratch,
    spread,
    store,
    transpose,
)

_TANH = (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)
CURVES = {"silu": (1.0, 0.0), "quick_gelu": (1.702, 0.0), "gelu_new": _TANH, "gelu_pytorch_tanh": _TANH}
"""The activations that are x * sigmoid(a * x + b * x ** 3), with their a and b."""
_BLOCK_FLOATS = 1 << 16  # of inputs, which should stay in a core's own cache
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
        halves = weight.half()
        halved = bool(torch.dist(halves, weight) <= weight.norm() * 2**-24)  # less than float32's own rounding
        self._weight = _cut(halves if halved else weight)
        self._bias = _cut(weight.new_zeros(self._outputs, 1) if bias is None else bias[:, None])
        self._most_rows = max(_BLOCK_FLOATS // self._inputs // SUMS, 4) * SUMS
        self._room = (self._most_rows // SUMS + 1) * _TILE * (self._inputs + -self._inputs % NARROW)
        self._own = (
            self._weight.data_ptr(),
            halved,
            self._bias.data_ptr(),
            self._inputs,
            self._outputs,
            len(self._bias),
        )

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
        assert (x.dtype, out.dtype, x.shape[1], out.shape) == (
            torch.float32,
            torch.float32,
            self._inputs,
            (rows, width),
        )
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


def _cut(weight: Tensor) -> Tensor:
    """[..., outputs, inputs] to [..., panels, inputs, 2, NARROW]."""
    halves = (F.pad(weight, (0, 0, 0, 1)) if weight.shape[-2] % 2 else weight).unflatten(-2, (2, -1))
    if spare := -halves.shape[-2] % NARROW:
        halves = F.pad(halves, (0, 0, 0, spare))
    return halves.unflatten(-2, (-1, NARROW)).movedim((-4, -2), (-2, -1)).contiguous()


def _blocks(counts: list[int], most: int) -> Tensor:
    """[blocks, 3]: each one's expert, first row and number of rows."""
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
    staged = tiles + call.most_rows // SUMS * width * _TILE
    for place in range(
        block[2] * width, _TILE * width if block[2] > 1 else 0
    ):  # what was there may be slow to multiply
        staged[place] = 0
    for row in range(block[2]):
        target = staged + row % SUMS * width
        copy(target, pointer(call.x, np.float32) + (block[1] + row) * call.stride, call.inputs)
        if call.norm:
            scale = inverse_rms(target, call.inputs, call.eps)
            for column in range(call.inputs):
                target[column] *= scale * pointer(call.norm, np.float32)[column]
        if row % SUMS == SUMS - 1 or row == block[2] - 1:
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
            room = min(half - panel * NARROW, width - column)
            if room >= NARROW:
                store(target, x + load(target, NARROW) if call.adds else x)
            else:
                store(own, x)
                for lane in range(room):
                    target[lane] = own[lane] + target[lane] if call.adds else own[lane]


@inner
def _panel(call: Any, item: int, line: int) -> int:
    """The address of an item's weights. An item is a block and a panel."""
    expert = pointer(call.blocks, np.int64)[item // call.panels * 3]
    return call.weight + (expert * call.panels + item % call.panels) * call.inputs * line


def _project(record: Any) -> None:
    call = carray(record, 1, _CALL)[0]
    width = call.inputs + -call.inputs % NARROW
    sums, tiles, taken = scratch(SUMS * WIDE), own_room(record, call), -1
    line = WIDE * (2 if call.halved else 4)  # a panel's bytes for one input
    for item, following in shares(record, call.block_count * call.panels):
        block, panel = pointer(call.blocks, np.int64) + item // call.panels * 3, item % call.panels
        if taken != item // call.panels:
            taken = item // call.panels
            _take_rows(call, block, tiles, width)
        own, ahead = _panel(call, item, line), _panel(call, following, line)
        pace = math.ceil(line / math.ceil(block[2] / SUMS))
        for first in range(0, block[2], SUMS):
            count, tile = min(block[2] - first, SUMS), (tiles + first // SUMS * width * _TILE, 1, _TILE)
            for row in range(block[1] + first, block[1] + first + count):
                at = call.out + 4 * (row * (call.outputs >> call.gated) + panel * NARROW)
                prefetch(at)
                prefetch(at + 2 * call.outputs * (1 - call.gated))
            if call.halved:
                accumulate(count, (sums, WIDE), None, tile, (pointer(own, np.uint16), WIDE), call.inputs, (ahead, pace))
            else:
                accumulate(
                    count, (sums, WIDE), None, tile, (pointer(own, np.float32), WIDE), call.inputs, (ahead, pace)
                )
            _finish(call, sums, count, panel, block[1] + first)
            ahead += pace * call.inputs


KERNEL = Kernel(_project, _CALL)
