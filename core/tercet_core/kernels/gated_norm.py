"""An RMS norm of each group of columns, with a SiLU gate before it or after it."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet_core.devices import runs_triton
from tercet_core.kernels.chain import await_inputs, chained
from tercet_core.kernels.linear import Norm

_BLOCK = 1024


def gated_norm(x: Tensor, gates: Tensor, norm: Norm, gate_first: bool) -> Tensor:
    """`x` is [tokens, width], and `gates` as many columns of a wider tensor. The weight is [groups, width / groups]."""
    if not runs_triton(x.device):
        return gated_norm_torch(x, gates, norm, gate_first)
    (groups, size), out = norm.weight.shape, torch.empty_like(x)
    across = triton.next_power_of_2(size)
    down = max(_BLOCK // across, 1)
    _gated_norm[(len(x), triton.cdiv(groups, down))](
        x, gates, out, *norm, gates.stride(0), groups, size, gate_first, down, across, **chained(x.device)
    )
    return out


def gated_norm_torch(x: Tensor, gates: Tensor, norm: Norm, gate_first: bool) -> Tensor:
    gates, groups = F.silu(gates.float()), norm.weight.shape
    normed = F.rms_norm((x * gates if gate_first else x.float()).unflatten(1, groups), groups[1:], eps=norm.eps)
    normed = normed.mul_(norm.weight).flatten(1)
    return (normed if gate_first else normed.mul_(gates)).to(x.dtype)


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    eps: float,
    STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    group, place = tl.program_id(1) * DOWN + tl.arange(0, DOWN)[:, None], tl.arange(0, ACROSS)[None, :]
    column, inside = group * SIZE + place, (group < GROUPS) & (place < SIZE)
    values = tl.load(x + token * GROUPS * SIZE + column, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + token * STRIDE + column, inside, 0.0).to(tl.float32)
    gated = values * gate * tl.sigmoid(gate)
    measured = gated if GATE_FIRST else values
    scale = tl.rsqrt(tl.sum(measured * measured, 1) / SIZE + eps)[:, None] * tl.load(weight + column, inside, 0.0)
    tl.store(out + token * GROUPS * SIZE + column, gated * scale, inside)
