"""Paged group attention: what `attention_triton` and `attention_cpu` have in common.

A group's rows read its prompt together and their tails apart, and the two results are merged by log-sum-exp. A prompt
chunk, or a lone row, is the first half of that.
"""

from typing import NamedTuple, Protocol

from torch import Tensor


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int


class Reach(NamedTuple):
    """How a layer weighs its keys."""

    scale: float
    window: int | None = None  # a token sees this many places back, its own included
    bias: Tensor | None = None  # [query heads, distances] in float32; longer distances take the last


class Attention(Protocol):
    """One step's plan, which serves every layer."""

    def __call__(self, rotated: Tensor, cache: Tensor, reach: Reach) -> Tensor:
        """Take [tokens, heads with Q's first, size] and one layer's cache. Return [tokens, Q heads * size]."""
