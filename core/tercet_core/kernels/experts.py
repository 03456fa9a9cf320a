"""A mixture of experts: each token's choice of experts, and their MLPs as two grouped products.

A pair is a token with one of its experts, numbered `token * top + rank`. The kernels' shapes depend on the number of
tokens alone, so a CUDA graph can hold them: programs are launched for the most tiles that any routing could need, and
each finds its own expert and pairs on the device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet_core.devices import runs_triton
from tercet_core.kernels.chain import await_inputs, chained
from tercet_core.kernels.linear_cpu import Panels
from tercet_core.kernels.pointwise import activate, gate_torch


class Routes(NamedTuple):
    experts: Tensor  # [tokens, top], each token's all different
    shares: Tensor  # [tokens, top], float32


class Stack(NamedTuple):
    """One projection of every expert."""

    weight: Tensor  # [experts, outputs, inputs]
    scales: Tensor | None = None  # [experts * outputs, 1], if the weight is in 8-bit floats

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape


class Tile(NamedTuple):
    rows: int
    lines: int  # of the weight: a gated product takes half as many outputs
    inputs: int
    warps: int
    stages: int


def route(logits: Tensor, top: int, normalised: bool, biases: Tensor | None = None, scale: float = 1.0) -> Routes:
    """The `top` likeliest experts by the softmax of [tokens, experts]. If `normalised`, their shares sum to `scale`.

    With `biases` they are chosen by each logit's sigmoid plus its bias, and their shares are the sigmoids alone.
    """
    if not runs_triton(logits.device):
        return route_torch(logits, top, normalised, biases, scale)
    tokens, count = logits.shape
    routes = Routes(*(logits.new_empty(tokens, top, dtype=dtype) for dtype in (torch.int32, torch.float32)))
    sizes = (count, top, triton.next_power_of_2(count))
    _route[(tokens,)](logits, biases, *routes, normalised, scale, *sizes, num_warps=1, **chained(logits.device))
    return routes


def route_torch(logits: Tensor, top: int, normalised: bool, biases: Tensor | None = None, scale: float = 1.0) -> Routes:
    if biases is None:
        shares, experts = logits.softmax(1, torch.float32).topk(top)
    else:
        odds = logits.float().sigmoid()
        experts = (odds + biases).topk(top).indices
        shares = odds.gather(1, experts)
    if normalised:
        shares /= shares.sum(1, keepdim=True).add_(1e-20)  # every sigmoid may be zero
    return Routes(experts, shares.mul_(scale))


def mix(x: Tensor, routes: Routes, up: Stack | Panels, down: Stack | Panels, residual: Tensor | None = None) -> Tensor:
    """Each token's experts' outputs, summed by their shares, and added to `residual` in place if that is given.

    `down` is [experts, hidden, inner]. `up` is [experts, 2 * inner, hidden], with SiLU's gates first, or else
    [experts, inner, hidden], before a squared ReLU.
    """
    if not runs_triton(x.device):
        mixed = mix_torch(x, routes, up, down)
        return mixed if residual is None else residual.add_(mixed)
    assert isinstance(up, Stack) and isinstance(down, Stack)
    (tokens, top), (count, hidden, _), launch = routes.experts.shape, down.shape, chained(x.device)
    pairs = tiles = tokens * top
    tile, members, counts = _tile(pairs / count, x.dtype), None, None
    if 4 * pairs > count:  # else few tokens meet at an expert, and each pair is a tile
        members, counts = routes.experts.new_empty(count, tokens), routes.experts.new_empty(count)
        _group[(count,)](routes.experts, members, counts, tokens, top, 1024, **launch)
        tiles = (pairs + min(pairs, count) * (tile.rows - 1)) // tile.rows

    def product(values: Tensor, stack: Stack, first: bool) -> Tensor:
        (_, lines, inputs), gated = stack.shape, first and _gated(up, down)
        outputs, across = lines // (1 + gated), tile.lines // (1 + gated)
        out = values.new_empty(pairs, outputs)
        _grouped_product[(triton.cdiv(outputs, across), tiles)](
            *(values, *stack, out, routes.experts, members, counts, tokens, count, outputs, inputs),
            PAIRS_A_ROW=top if first else 1,
            GATED=gated,
            SQUARED=first and not gated,
            ROWS=tile.rows,
            ACROSS=across,
            STEP=tile.inputs,
            BLOCK=triton.next_power_of_2(count),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **launch,
        )
        return out

    parts = product(product(x.contiguous(), up, first=True), down, first=False)
    out, add = torch.empty_like(x) if residual is None else residual, residual is not None
    _sum_shares[(tokens, triton.cdiv(hidden, 512))](parts, routes.shares, out, hidden, top, add, 512, **launch)
    return out


def mix_torch(x: Tensor, routes: Routes, up: Stack | Panels, down: Stack | Panels) -> Tensor:
    """Not for a GPU, where torch's grouped product waits for the host unless it is in bfloat16."""
    tokens, top = routes.experts.shape
    order, counts = routes.experts.flatten().argsort(), routes.experts.flatten().bincount(minlength=up.shape[0])

    def product(rows: Tensor, stack: Stack | Panels, gated: bool) -> Tensor:
        if isinstance(stack, Panels):
            return stack(rows, None, "silu" if gated else None, gated, counts=counts.tolist())
        weight = stack.weight
        if stack.scales is not None:
            weight = (weight.float() * stack.scales.view(len(weight), -1, 1)).to(x.dtype)
        result = F.grouped_mm(rows, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))
        return gate_torch(result, gelu=False) if gated else result

    inner = product(x.index_select(0, order // top), up, _gated(up, down))
    parts = product(inner if _gated(up, down) else inner.relu_().square_(), down, False).float()
    places = order.argsort().view(tokens, top)
    return F.embedding_bag(places, parts, mode="sum", per_sample_weights=routes.shares).to(x.dtype)


def _gated(up: Stack | Panels, down: Stack | Panels) -> bool:
    return up.shape[1] == 2 * down.shape[2]


def _tile(pairs_an_expert: float, dtype: torch.dtype) -> Tile:
    """With few pairs an expert, a product is bound by reading the weights; with many, by the tensor cores."""
    if dtype == torch.float32:
        return Tile(16, 64, 32, 4, 2)
    if pairs_an_expert <= 8:
        return Tile(16, 64, 128, 4, 5)
    return Tile(64, 128, 64, 4, 4) if pairs_an_expert <= 48 else Tile(128, 256, 64, 8, 4)


@triton.jit
def _route(
    logits: tl.tensor,
    biases: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    NORMALISED: tl.constexpr,
    SCALE: tl.constexpr,
    COUNT: tl.constexpr,
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(logits + token * COUNT + expert, expert < COUNT, -float("inf")).to(tl.float32)
    if biases is None:
        odds = tl.exp(scores - tl.max(scores))
        odds /= tl.sum(odds)
    else:
        odds = tl.sigmoid(scores)
        scores = odds + tl.load(biases + expert, expert < COUNT, 0.0)
    # Even a row of NaN must name different experts, or it would overrun their lists.
    left = tl.where(expert < COUNT, tl.where(scores > -1e38, scores, -1e38), -float("inf"))
    ranks = tl.full([BLOCK], TOP, tl.int32)
    for rank in tl.static_range(TOP):
        best = expert == tl.argmax(left, 0)
        ranks, left = tl.where(best, rank, ranks), tl.where(best, -float("inf"), left)
    if NORMALISED:
        odds /= tl.sum(tl.where(ranks < TOP, odds, 0.0)) + 1e-20
    tl.store(experts + token * TOP + ranks, expert, ranks < TOP)
    tl.store(shares + token * TOP + ranks, odds * SCALE, ranks < TOP)


@triton.jit(do_not_specialize=["tokens"])
def _group(
    experts: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Lists an expert's pairs in its row of `members`."""
    await_inputs(CHAINED)
    expert = tl.program_id(0)
    found = 0
    for start in range(0, tokens * TOP, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        own = tl.load(experts + pair, pair < tokens * TOP, -1) == expert
        tl.store(members + expert * tokens + found + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        found += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, found)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    GATED: tl.constexpr,
    SQUARED: tl.constexpr,
    ROWS: tl.constexpr,
    ACROSS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    tile, row = tl.program_id(1), tl.arange(0, ROWS)
    if members is None:
        expert, pair, real = tl.load(experts + tile), tile + 0 * row, row == 0
    else:
        every = tl.arange(0, BLOCK)
        tiles = tl.cdiv(tl.load(counts + every, every < COUNT, 0), ROWS)
        passed = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(passed.to(tl.int32))
        if expert >= COUNT:
            return
        place = (tile - tl.sum(tl.where(passed, tiles, 0))) * ROWS + row
        real = place < tl.load(counts + expert)
        pair = tl.load(members + expert * tokens + place, real, 0)

    column, inner = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS), tl.arange(0, STEP)
    x += (pair // PAIRS_A_ROW).to(tl.int64)[:, None] * INPUTS + inner[None, :]
    line = expert.to(tl.int64) * (1 + GATED) * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
    weight += line[None, :] * INPUTS + inner[:, None]
    result, gated = tl.zeros([ROWS, ACROSS], tl.float32), tl.zeros([ROWS, ACROSS], tl.float32)
    for start in range(0, INPUTS, STEP):
        inside = (start + inner < INPUTS) | (INPUTS % STEP == 0)
        values = tl.load(x + start, real[:, None] & inside[None, :], 0.0)
        first = tl.load(weight + start, inside[:, None], 0.0).to(values.dtype)
        result = tl.dot(values, first, result, input_precision="ieee")
        if GATED:
            second = tl.load(weight + OUTPUTS * INPUTS + start, inside[:, None], 0.0).to(values.dtype)
            gated = tl.dot(values, second, gated, input_precision="ieee")
    if scales is not None:
        result *= tl.load(scales + line)[None, :]
        gated *= tl.load(scales + line + GATED * OUTPUTS)[None, :]
    if GATED:
        result = activate(result, False) * gated
    if SQUARED:
        result = tl.where(result < 0, 0.0, result * result)
    out += pair.to(tl.int64)[:, None] * OUTPUTS + column[None, :]
    tl.store(out, result, real[:, None] & (column < OUTPUTS)[None, :])


@triton.jit
def _sum_shares(
    parts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP):
        pair = token * TOP + rank
        total += tl.load(shares + pair) * tl.load(parts + pair * WIDTH + column, column < WIDTH, 0.0)
    if ADD:
        total += tl.load(out + token * WIDTH + column, column < WIDTH, 0.0)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
