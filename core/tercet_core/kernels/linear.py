"""A projection of a few rows, which is bound by reading the weight, with what comes before and after it fused in.

On a CPU, `linear_cpu` does the same.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_core.devices import runs_triton
from tercet_core.kernels.chain import await_inputs, chained
from tercet_core.kernels.pointwise import activate

THIN_ROWS = 32


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float


class Tile(NamedTuple):
    outputs: int
    inputs: int
    warps: int
    stages: int
    prefetch: int = 0


def is_thin(x: Tensor) -> bool:
    return len(x) <= THIN_ROWS and runs_triton(x.device) and (x.dtype == torch.bfloat16 or x.is_cpu)


def _tile(rows: int, outputs: int, inputs: int, gated: bool) -> Tile:
    return Tile(32, 128, 4, 5, 512)


def thin_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None = None,
    norm: Norm | None = None,
    gelu: bool | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """norm(x) @ (weight * scales).T, gated as by `gate` if `gelu` is given, and added in place to any `residual`."""
    x, gated, inputs = x.contiguous(), gelu is not None, x.shape[1]
    outputs = len(weight) // (1 + gated)
    out = x.new_empty(len(x), outputs) if residual is None else residual
    rows = max(16, triton.next_power_of_2(len(x)))
    tile = _tile(rows, outputs, inputs, gated)
    _thin_linear[(triton.cdiv(outputs, tile.outputs),)](
        x,
        weight,
        scales,
        out,
        *(norm or (None, 0.0)),
        len(x),
        outputs,
        inputs,
        GATED=gated,
        GELU=bool(gelu),
        ADD=residual is not None,
        ROWS=rows,
        ACROSS=tile.outputs,
        STEP=min(tile.inputs, triton.next_power_of_2(inputs)),
        PREFETCH=tile.prefetch,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **chained(x.device),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _thin_linear(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: float,
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    ACROSS: tl.constexpr,
    STEP: tl.constexpr,
    PREFETCH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, inner = tl.arange(0, ROWS)[:, None], tl.arange(0, STEP)[None, :]
    # A gated program takes each output's gate and value as neighbours.
    place = tl.arange(0, ACROSS * (1 + GATED))
    line = tl.minimum(tl.program_id(0) * ACROSS + place // (1 + GATED), OUTPUTS - 1) + place % (1 + GATED) * OUTPUTS
    weight += line.to(tl.int64)[:, None] * INPUTS
    if CHAINED and PREFETCH > 0:
        ahead = weight + tl.minimum(tl.arange(0, PREFETCH // 64) * 64, INPUTS - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [ahead], tl.int32, False, 1)
    await_inputs(CHAINED)

    result = tl.zeros([ROWS, ACROSS * (1 + GATED)], tl.float32)
    squares = tl.zeros([ROWS, STEP], tl.float32)
    for start in range(0, INPUTS, STEP):
        inside = (start + inner < INPUTS) | (INPUTS % STEP == 0)
        values = tl.load(x + row * INPUTS + start + inner, (row < rows) & inside, 0.0)
        if norm is not None:
            wide = values.to(tl.float32)
            squares += wide * wide
            values = (wide * tl.load(norm + start + inner, inside, 0.0)).to(values.dtype)
        lines = tl.load(weight + start + inner, inside, 0.0).to(values.dtype)
        result = tl.dot(values, tl.trans(lines), result, input_precision="ieee")
    if scales is not None:
        result *= tl.load(scales + line)[None, :]
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)[:, None]
    if GATED:
        gates, gated = tl.split(tl.reshape(result, [ROWS, ACROSS, 2]))
        result = activate(gates, GELU) * gated
    column = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS)[None, :]
    real = (row < rows) & (column < OUTPUTS)
    if ADD:
        result += tl.load(out + row * OUTPUTS + column, real, 0.0)
    tl.store(out + row * OUTPUTS + column, result, real)
