"""Drawing a token, as a function of the scores and of (seed, choice, position) alone.

A draw is two Gumbel races: among blocks by their mass, then among the winner's tokens. Rounding changes its result
only in a near tie, whereas with a cumulative sum it would move every boundary. Top-p needs no sort: a token that lies
outside the nucleus becomes the floor of another draw.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_core.devices import runs_triton
from tercet_core.kernels import selection_cpu
from tercet_core.kernels.launch import address
from tercet_core.kernels.scores import BLOCK

_BLOCK = tl.constexpr(BLOCK)


def draw(scores: Tensor, knobs: Tensor, keys: Tensor) -> Tensor:
    """One token a row. If no score is above the floor, it is one whose score is not finite.

    `knobs` is [rows, 3]: temperature (0 is greedy), top-p, and a floor that scores must exceed.
    `keys` is [rows, 3] in int32: two words of the choice's seed, and the position.
    """
    if not runs_triton(scores.device):
        return draw_on_cpu(scores, knobs, keys)
    tokens = torch.empty(len(scores), dtype=torch.int64, device=scores.device)
    _draw[(len(scores),)](scores, knobs, keys, tokens, scores.shape[1] // BLOCK, 64, num_warps=16)
    return tokens


def draw_on_cpu(scores: Tensor, knobs: Tensor, keys: Tensor) -> Tensor:
    (rows, padded), tokens = scores.shape, torch.empty(len(scores), dtype=torch.int64)
    arrays = (address(knobs, torch.float32), address(keys, torch.int32), tokens.data_ptr())
    selection_cpu.DRAW(address(scores, torch.float32), rows, padded // BLOCK, BLOCK, *arrays)
    return tokens


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x046CA68B
    return x ^ x >> 16


@triton.jit
def _gumbel(low: tl.tensor, high: tl.tensor, counter: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(counter.to(tl.uint32) ^ low) + high)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) / (1 << 23)))


@triton.jit
def _race(
    scores: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    turn: tl.tensor,
    BLOCKS: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Draw among the scores above the floor. Returns the token and the log of their mass."""
    sampled = temperature > 0
    scale = 1.0 / tl.where(sampled, temperature, 1.0)
    lane = tl.arange(0, _BLOCK)
    lead, leader = tl.full([STEP], -float("inf"), tl.float32), tl.zeros([STEP], tl.int32)
    top, total = tl.full([STEP], -1e38, tl.float32), tl.zeros([STEP], tl.float32)
    for start in tl.range(0, BLOCKS, STEP, num_stages=2):
        block = start + tl.arange(0, STEP)
        x = tl.load(scores + block[:, None] * _BLOCK + lane, block[:, None] < BLOCKS, -float("inf"))
        x = tl.where(x > floor, x * scale, -float("inf"))
        peak = tl.max(x, 1)
        mass = peak + tl.log(tl.maximum(tl.sum(tl.exp(x - tl.maximum(peak, -1e38)[:, None]), 1), 1.0))
        value = tl.where(sampled, mass + _gumbel(low, high, turn << 16 | block), peak)
        leader, lead = tl.where(value > lead, block, leader), tl.maximum(value, lead)
        raised = tl.maximum(top, mass)
        total, top = total * tl.exp(top - raised) + tl.exp(mass - raised), raised
    winner = tl.min(tl.where(lead == tl.max(lead), leader, BLOCKS - 1))
    own = tl.load(scores + winner * _BLOCK + lane)
    noise = tl.where(sampled, _gumbel(low, high, turn << 16 | 1 << 15 | lane), 0.0)
    token = winner * _BLOCK + tl.argmax(tl.where(own > floor, own * scale + noise, -float("inf")), 0)
    return token, tl.max(top) + tl.log(tl.maximum(tl.sum(total * tl.exp(top - tl.max(top))), 1e-30))


@triton.jit
def _draw(
    scores: tl.tensor, knobs: tl.tensor, keys: tl.tensor, tokens: tl.tensor, BLOCKS: tl.constexpr, STEP: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * BLOCKS * _BLOCK
    temperature, top_p, floor = tl.load(knobs + 3 * row), tl.load(knobs + 3 * row + 1), tl.load(knobs + 3 * row + 2)
    low = tl.load(keys + 3 * row).to(tl.uint32)
    high = _mix(tl.load(keys + 3 * row + 1).to(tl.uint32) + _mix(tl.load(keys + 3 * row + 2).to(tl.uint32)))
    turn = tl.zeros([], tl.int32)
    token, whole = _race(scores, temperature, floor, low, high, turn, BLOCKS, STEP)
    outside = (temperature > 0) & (top_p < 1) & (whole > -1e37)
    while outside:
        # One pass weighs what lies above the token, and draws from it in case that fills the nucleus.
        turn += 1
        other, above = _race(scores, temperature, tl.load(scores + token), low, high, turn, BLOCKS, STEP)
        outside = (above > -1e37) & (tl.exp(above - whole) >= top_p)
        token = tl.where(outside, other, token)
    tl.store(tokens + row, token)
