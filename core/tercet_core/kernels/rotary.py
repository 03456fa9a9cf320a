"""Head norms, rotary positions and the KV cache write, in one pass over a merged QKV projection."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_core.devices import runs_triton
from tercet_core.kernels import fp8, rotary_cpu
from tercet_core.kernels.chain import await_inputs, chained
from tercet_core.kernels.launch import address
from tercet_core.kernels.pointwise import rms_norm_torch
from tercet_core.pages import PAGE


class Turn(NamedTuple):
    """[tokens, rotated width] each, in float32. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    @staticmethod
    def of(angles: Tensor, scale: float = 1.0) -> "Turn":
        cos, sin = angles.cos(), angles.sin()
        if scale != 1.0:
            cos, sin = cos * scale, sin * scale
        return Turn(torch.cat([cos, cos], dim=1), torch.cat([-sin, sin], dim=1))


class HeadNorm(NamedTuple):
    weight: Tensor  # [query heads + KV heads, head size]
    eps: float


class Store(NamedTuple):
    cache: Tensor  # one layer: [pages, KV heads, PAGE, 2, head size]
    slots: Tensor  # [tokens]


def rotate(qkv: Tensor, kv_heads: int, turn: Turn | None, norm: HeadNorm | None, store: Store | None) -> Tensor:
    """Take [tokens, heads of Q, K and V, head size]. Return the rotated Q and K heads, and store K and V.

    The Q and K heads of `qkv` may be changed.
    """
    if not runs_triton(qkv.device):
        in_float32 = qkv.dtype == torch.float32 and (not store or store.cache.dtype == torch.float32)
        return (rotate_in_place if qkv.is_cpu and in_float32 else rotate_torch)(qkv, kv_heads, turn, norm, store)
    tokens, heads, size = qkv.shape
    out = qkv.new_empty(tokens, heads - kv_heads, size)
    _rotate[(tokens, triton.cdiv(heads, 16))](
        qkv,
        out,
        *(turn or (None, None)),
        *(norm or (None, 0.0)),
        *(store or (None, None)),
        *((store.slots.stride(0), *store.cache.stride()[:3]) if store else (0, 0, 0, 0)),
        Q_HEADS=heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        HALF=turn.cos.shape[1] // 2 if turn else 0,
        HEADS=16,
        BLOCK=triton.next_power_of_2(size),
        PAGE=PAGE,
        **chained(qkv.device),
    )
    return out


def rotate_in_place(
    qkv: Tensor, kv_heads: int, turn: Turn | None, norm: HeadNorm | None, store: Store | None
) -> Tensor:
    tokens, heads, size = qkv.shape
    assert not store or store.slots.dtype == torch.int32
    rows, turned = turn.cos.shape if turn else (tokens, 0)
    assert rows == tokens and turned <= size
    rotary_cpu.KERNEL(
        *(address(qkv, torch.float32), tokens, heads, kv_heads, size),
        *((address(turn.cos, torch.float32), address(turn.sin, torch.float32), turned) if turn else (0, 0, 0)),
        *((store.cache.data_ptr(), *store.cache.stride()[:3]) if store else (0, 0, 0, 0)),
        *((store.slots.data_ptr(), store.slots.stride(0)) if store else (0, 0)),
        *((address(norm.weight, torch.float32), norm.eps) if norm else (0, 0.0)),
        alone=tokens <= rotary_cpu.TOKENS_AT_ONCE,
    )
    return qkv.narrow(1, 0, heads - kv_heads)


def rotate_torch(qkv: Tensor, kv_heads: int, turn: Turn | None, norm: HeadNorm | None, store: Store | None) -> Tensor:
    out = qkv[:, :-kv_heads]
    if norm:
        out = rms_norm_torch(out, out.new_ones(out.shape[2]), norm.eps) * norm.weight
    if turn:
        width = turn.cos.shape[1]
        part = out[..., :width]
        turned = (
            part.roll(width // 2, 2).float().mul_(turn.sin[:, None]).addcmul_(part, turn.cos[:, None]).to(qkv.dtype)
        )
        out = turned if width == out.shape[2] else torch.cat([turned, out[..., width:]], dim=2)
    if store:
        pair = torch.stack([out[:, -kv_heads:], qkv[:, -kv_heads:]], dim=2)
        cache = store.cache
        if cache.dtype == fp8.FP8:  # which torch cannot index
            cache, pair = cache.view(torch.uint8), fp8.narrow(pair).view(torch.uint8)
        cache[store.slots // PAGE, :, store.slots % PAGE] = pair
    return out


@triton.jit
def _rotate(
    qkv: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: float,
    cache: tl.tensor,
    slots: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    present = (head < Q_HEADS + 2 * KV_HEADS) & (column < SIZE)
    is_value = head >= Q_HEADS + KV_HEADS
    turned = present & ~is_value
    paired = turned & (column < 2 * HALF)
    partner = column + tl.where(column < HALF, HALF, -HALF)

    source = qkv + (token * (Q_HEADS + 2 * KV_HEADS) + head) * SIZE
    x = tl.load(source + column, present, 0.0).to(tl.float32)
    other = tl.load(source + partner, paired, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
        x *= tl.where(is_value, 1.0, scale * tl.load(weight + head * SIZE + column, turned, 0.0).to(tl.float32))
        other *= scale * tl.load(weight + head * SIZE + partner, paired, 0.0).to(tl.float32)
    if cos is not None:
        angle = token * 2 * HALF + column
        rotated = x * tl.load(cos + angle, column < 2 * HALF, 1.0) + other * tl.load(
            sin + angle, column < 2 * HALF, 0.0
        )
        x = tl.where(is_value, x, rotated)
    tl.store(out + (token * (Q_HEADS + KV_HEADS) + head) * SIZE + column, x, turned)
    if cache is not None:
        slot = tl.load(slots + token * SLOT_STRIDE).to(tl.int64)
        kv_head = (head - Q_HEADS - tl.where(is_value, KV_HEADS, 0)).to(tl.int64)
        cell = cache + slot // PAGE * PAGE_STRIDE + slot % PAGE * TOKEN_STRIDE + kv_head * HEAD_STRIDE
        tl.store(cell + tl.where(is_value, SIZE, 0) + column, x, present & (head >= Q_HEADS))
