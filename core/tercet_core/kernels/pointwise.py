"""RMS norm, and the gate of a gated MLP."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet_core.devices import runs_triton
from tercet_core.kernels.chain import await_inputs, chained


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x` is [tokens, width], contiguous."""
    if not runs_triton(x.device):
        return rms_norm_torch(x, weight, eps)
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    _rms_norm[(len(x),)](
        x, weight, out, eps, x.shape[1], block, num_warps=min(max(block // 512, 1), 16), **chained(x.device)
    )
    return out


def rms_norm_torch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    column = tl.arange(0, BLOCK)
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(x + place, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + place, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * scale, column < WIDTH)


def gate(both: Tensor, gelu: bool) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]: SiLU, or tanh GELU, of the first half times the second."""
    if not runs_triton(both.device):
        return gate_torch(both, gelu)
    width = both.shape[1] // 2
    out = both.new_empty(len(both), width)
    _gate[(len(both), triton.cdiv(width, 1024))](both, out, width, gelu, 1024, **chained(both.device))
    return out


def gate_torch(both: Tensor, gelu: bool) -> Tensor:
    gates, values = both.chunk(2, dim=1)
    return (F.gelu(gates, approximate="tanh") if gelu else F.silu(gates)).mul_(values)


@triton.jit
def _gate(
    both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    await_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(both + 2 * row + column, column < WIDTH, 0.0).to(tl.float32)
    value = tl.load(both + 2 * row + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row + column, activate(x, GELU) * value, column < WIDTH)


@triton.jit
def activate(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x)
