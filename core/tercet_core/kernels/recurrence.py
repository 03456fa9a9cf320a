"""Mamba-2 and the gated delta rule, over state that lies in pages of the KV pool, in torch.

Both are a short causal convolution that yields a query q, a key k and a value v, and then for each head a matrix S:

    S = exp(rate * step) * S;    S += u k^T;    y = S q

Mamba-2 has u = step * v, and adds skip * v to y. The delta rule has q and k of unit length, and u = beta * (v - S k).
`recurrence_triton` is the same operation for a GPU.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.batch import Run
from tercet_core.pages import PAGE

_BLOCK = 64  # tokens that are taken together, by matrix products
_RUNS_AT_ONCE = 8  # bounds the memory that gathered states take
_FORGOTTEN = -40.0  # a logarithm; far below it, products are denormal and slow


class StateShape(NamedTuple):
    """Of one layer. A group is the heads that share a query and a key."""

    groups: int
    heads: int  # in a group
    keys: int
    values: int
    taps: int  # of the convolution
    delta: bool

    @property
    def channels(self) -> int:
        """A group's: its query, its key, and each head's value."""
        return 2 * self.keys + self.heads * self.values

    @property
    def input_lines(self) -> int:
        return math.ceil(self.channels / self.keys)

    @property
    def lines(self) -> int:
        """A group's state, in lines of `keys` numbers: each head's matrix, then the convolution's last inputs."""
        return self.heads * self.values + (self.taps - 1) * self.input_lines


class Rule(NamedTuple):
    """A layer's weights. The last three have one number a head, in float32."""

    taps: Tensor  # [taps, groups * channels]
    bias: Tensor | None
    rates: Tensor
    step_biases: Tensor
    skips: Tensor | None


class StatePool:
    """The KV pool's bytes, seen as lines of float32 state. A state takes `pages` pages, wherever they lie.

    Each KV head's share of those pages holds its share of the groups, so state divides among ranks as keys do.
    """

    def __init__(self, kv: Tensor, shape: StateShape, layers: int) -> None:
        shares = kv.view(len(kv), math.gcd(kv.shape[1], shape.groups), -1).view(torch.float32)
        if shape.keys < 16 or shape.keys.bit_count() > 1 or shares.shape[2] % shape.keys:
            raise StartError(f"A recurrent state size of {shape.keys} is not supported. Use a model with 128 or 256.")
        self.shape = shape
        self.lines = shares.unflatten(2, (-1, shape.keys))
        """[pages, shares, lines, keys]"""
        self.pages = math.ceil(layers * shape.groups * shape.lines / self.lines[0, ..., 0].numel())
        if self.pages + 3 >= len(kv):
            raise StartError(
                f"One recurrent state takes the room of {self.pages * PAGE} tokens, and the KV pool has "
                f"{(len(kv) - 1) * PAGE} in all. Raise --kv-cache-tokens, or use fewer workers on this device."
            )

    def places(self, pages: Tensor, layer: int) -> Tensor:
        """Take [states, their pages]. Return the numbers of a layer's lines among all of the pool's."""
        (_, shares, room, _), own = self.lines.shape, self.shape.groups * self.shape.lines // self.lines.shape[1]
        line = torch.arange(layer * own, (layer + 1) * own)
        return ((pages[:, None, line // room] * shares + torch.arange(shares)[:, None]) * room + line % room).ravel()


class Recurrence(Protocol):
    """One step's plan, which serves every layer."""

    def __call__(self, inputs: Tensor, steps: Tensor, rule: Rule, layer: int) -> Tensor:
        """Advance each run's state, and return y as [tokens, all heads * values].

        `inputs` is [tokens, groups * channels]. `steps` has each head's step before its bias and softplus, and for the
        delta rule then each head's beta before its sigmoid. Both are columns of one projection.
        """


class _Alike(NamedTuple):
    """Runs of the same length."""

    tokens: Tensor  # [runs, length]
    fresh: list[int]  # the runs that start from nothing
    sources: Tensor  # [runs, pages]
    targets: Tensor


class TorchRecurrence:
    def __init__(self, pool: StatePool, runs: Tensor, table: Tensor, parents: Tensor) -> None:
        self._pool, self._batches = pool, []
        listed, page = runs.numpy().astype(np.int64), np.arange(pool.pages)
        for length in set(listed[:, Run.COUNT].tolist()) - {0}:
            alike = listed[listed[:, Run.COUNT] == length]
            for some in np.split(alike, range(_RUNS_AT_ONCE, len(alike), _RUNS_AT_ONCE)):
                sources = some[:, Run.SOURCE] + some[:, Run.FORK] * parents.numpy()[some[:, Run.TOKEN]]
                pages = (table[first[:, None] + page].long() for first in (sources, some[:, Run.TARGET]))
                tokens = torch.from_numpy(some[:, Run.TOKEN, None] + np.arange(length))
                self._batches.append(_Alike(tokens, np.flatnonzero(some[:, Run.FRESH]).tolist(), *pages))

    def __call__(self, inputs: Tensor, steps: Tensor, rule: Rule, layer: int) -> Tensor:
        shape, lines = self._pool.shape, self._pool.lines.flatten(0, 2)
        out = inputs.new_zeros(len(inputs), shape.groups * shape.heads * shape.values)
        for tokens, fresh, sources, targets in self._batches:
            state = lines.index_select(0, self._pool.places(sources, layer)).view(len(tokens), shape.groups, -1)
            for run in fresh:
                state[run] = 0
            size = shape.heads * shape.values * shape.keys
            matrices = state[..., :size].unflatten(2, (-1, shape.keys))
            history = state[..., size:].unflatten(2, (shape.taps - 1, -1))[..., : shape.channels]
            for block in tokens.split(_BLOCK, dim=1):
                mixed = _convolve(history, inputs[block], rule)
                out[block] = _advance(matrices, mixed, steps[block].float(), rule, shape).to(out.dtype)
            lines.index_copy_(0, self._pool.places(targets, layer), state.view(-1, shape.keys))
        return out


def _convolve(history: Tensor, inputs: Tensor, rule: Rule) -> Tensor:
    """Move `history` ([runs, groups, taps - 1, channels]) on. Return [runs, groups, tokens, channels]."""
    groups, length = history.shape[1], inputs.shape[1]
    window = torch.cat([history, inputs.unflatten(2, (groups, -1)).transpose(1, 2)], dim=2)
    history.copy_(window[:, :, length:])
    mixed = torch.zeros_like(window[:, :, :length])
    for start, tap in enumerate(rule.taps):
        mixed.addcmul_(window[:, :, start : start + length], tap.view(groups, 1, -1))
    return F.silu(mixed if rule.bias is None else mixed.add_(rule.bias.view(groups, 1, -1)), inplace=True)


def _advance(matrices: Tensor, mixed: Tensor, steps: Tensor, rule: Rule, shape: StateShape) -> Tensor:
    """Move `matrices` ([runs, groups, heads * values, keys]) on by a block. Return [runs, tokens, all values]."""
    heads = (shape.groups, shape.heads, 1)

    def by_head(x: Tensor) -> Tensor:
        """[runs, groups, heads, tokens, values]"""
        return x.unflatten(3, (shape.heads, -1)).transpose(2, 3)

    def fade(logarithm: Tensor) -> Tensor:
        return logarithm.clamp(_FORGOTTEN, 0).exp_()

    q, k, v = mixed.split([shape.keys, shape.keys, shape.heads * shape.values], dim=3)
    steps, v = steps.mT.unflatten(1, (-1, *heads[:2])), by_head(v)
    step = F.softplus(steps[:, 0] + rule.step_biases.view(heads))
    decay = (step * rule.rates.view(heads)).cumsum(3)[..., None]  # [runs, groups, heads, tokens, 1]
    from_start, between = fade(decay), fade(decay - decay.mT).tril_()
    if shape.delta:
        q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt_() for x in (q, k))
        q, beta = q * shape.keys**-0.5, steps[:, 1, ..., None].sigmoid()
        u = beta * (v - from_start * by_head(k @ matrices.mT))
        if mixed.shape[2] > 1:  # a token's u also lacks what earlier ones of the block have added to S k
            overlaps = beta * between * (k @ k.mT)[:, :, None]
            u = torch.linalg.solve_triangular(overlaps, u, upper=False, unitriangular=True)
    else:
        u = step[..., None] * v
    y = ((between * (q @ k.mT)[:, :, None]) @ u).addcmul_(from_start, by_head(q @ matrices.mT))
    if rule.skips is not None:
        y.addcmul_(v, rule.skips.view(*heads, 1))
    matrices.unflatten(2, (shape.heads, -1)).mul_(from_start[..., -1:, :])
    added = (u.mT * between[..., -1:, :]).flatten(2, 3)
    matrices.view(-1, *matrices.shape[2:]).baddbmm_(added.flatten(0, 1), k.flatten(0, 1))
    return y.permute(0, 3, 1, 2, 4).flatten(2)
