"""A layer's mixture of experts, as Qwen's models have it."""

from typing import Any

import torch
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.kernels import fp8
from tercet_core.kernels.experts import Stack, mix, route
from tercet_core.kernels.pointwise import rms_norm
from tercet_core.models.blocks import Linear
from tercet_core.models.decoder import MLP, DenseMLP, Traits, load_norm
from tercet_core.models.weights import Weights
from tercet_core.parallel.shard import Size

_ALIGNED = 8  # a grouped product needs rows that start on 16 bytes


def experts_or_dense(config: Any, weights: Weights, traits: Traits, index: int) -> MLP:
    """For `Traits.mlp`."""
    dense = index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step
    return DenseMLP(config, weights, traits, index) if dense else Experts(config, weights, traits)


class Experts:
    """Each rank holds a share of every expert's units, so all ranks do the same work, whatever the routes."""

    def __init__(self, config: Any, weights: Weights, traits: Traits) -> None:
        """`weights` are the layer's."""
        count, hidden, units = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self._top, self._normalised = config.num_experts_per_tok, getattr(config, "norm_topk_prob", True)
        if config.hidden_act != "silu":
            raise StartError(f"The activation {config.hidden_act} is not supported in experts; silu is.")
        if not 0 < self._top <= count:
            raise StartError(f"num_experts_per_tok must be from 1 to the {count} experts, not {self._top}.")
        if units % _ALIGNED:
            raise StartError(f"A moe_intermediate_size of {units} is not supported; multiples of {_ALIGNED} are.")
        self.norm = load_norm(config, weights, traits.before_mlp)
        self._router = Linear(weights.take("mlp.gate.weight", count, hidden))  # never in FP8: it would change routes
        self._shard = weights.shard
        inner = self._shard.cut(units // _ALIGNED, _ALIGNED, f"runs of {_ALIGNED} units in an expert")
        self._up, self._down = _stacks(weights.under("mlp.experts"), count, hidden, inner)

    def routed(self, normed: Tensor) -> Tensor:
        return self._shard.sum(self._mix(normed, None))

    def add_to(self, x: Tensor) -> Tensor:
        normed = rms_norm(x, *self.norm)
        return self._mix(normed, x) if self._shard.size == 1 else self.routed(normed).add_(x)

    def _mix(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        return mix(normed, route(self._router(normed), self._top, self._normalised), self._up, self._down, residual)


def _stacks(weights: Weights, count: int, hidden: int, inner: Size) -> tuple[Stack, Stack]:
    """Gate and up, then down, from any of the three ways to store them."""
    names = ["gate_up_proj", "down_proj"]
    if weights.has("0.gate_proj.weight"):  # expert by expert
        names = [f"{expert}.{kind}_proj.weight" for expert in range(count) for kind in ("gate", "up", "down")]
        up = torch.cat([weights.take(name, inner, hidden) for name in names if "down" not in name])
        down = torch.cat([weights.take(name, hidden, inner) for name in names if "down" in name])
    elif weights.shape(names[0])[1:2] == weights.shape(names[1])[2:] == (hidden,):  # inputs first; one may be square
        up, down = weights.take(names[0], count, hidden, 2 * inner).mT, weights.take(names[1], count, inner, hidden).mT
    else:
        up, down = weights.take(names[0], count, 2 * inner, hidden), weights.take(names[1], count, hidden, inner)
    if weights.in_fp8:
        weights.kept_in_fp8(*names)

    def stack(weight: Tensor) -> Stack:
        lines = weight.flatten(0, -2).contiguous()
        lines, scales = fp8.quantise(lines) if weights.in_fp8 else (lines, None)
        return Stack(lines.unflatten(0, (count, -1)), scales)

    return stack(up), stack(down)
