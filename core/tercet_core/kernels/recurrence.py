"""Mamba-2 and the gated delta rule, over state that lies in pages of the KV pool.

Both are a short causal convolution that yields a query q, a key k and a value v, and then for each head a matrix S:

    S = exp(rate * step) * S;    S += u k^T;    y = S q

Mamba-2 has u = step * v, and adds skip * v to y. The delta rule has q and k of unit length, and u = beta * (v - S k).
This is what `recurrence_triton` and `recurrence_cpu` have in common.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.pages import PAGE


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


class Recurrence(Protocol):
    """One step's plan, which serves every layer."""

    def __call__(self, inputs: Tensor, steps: Tensor, rule: Rule, layer: int) -> Tensor:
        """Advance each run's state, and return y as [tokens, all heads * values].

        `inputs` is [tokens, groups * channels]. `steps` has each head's step before its bias and softplus, and for the
        delta rule then each head's beta before its sigmoid. Both are columns of one projection.
        """
