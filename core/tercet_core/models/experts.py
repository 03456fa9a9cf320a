"""A layer's mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.kernels import fp8
from tercet_core.kernels.experts import Routes, Stack, mix, route
from tercet_core.kernels.linear_cpu import Panels
from tercet_core.kernels.pointwise import rms_norm
from tercet_core.models.blocks import Linear
from tercet_core.models.decoder import MLP, DenseMLP, Traits, load_norm
from tercet_core.models.weights import Weights
from tercet_core.parallel.shard import Size

_ALIGNED = 8  # a grouped product needs rows that start on 16 bytes


def experts_or_dense(config: Any, weights: Weights, traits: Traits, index: int) -> MLP:
    """For `Traits.mlp`."""
    dense = index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step
    return DenseMLP(config, weights, traits, index) if dense else RoutedMLP(config, weights, traits)


class Experts:
    """Each rank holds a share of every expert's units, so all ranks do the same work, whatever the routes."""

    def __init__(self, config: Any, weights: Weights, count: int, width: int, gated: bool) -> None:
        """`width` is that of an expert's input and output. Without a gate, its activation is a squared ReLU."""
        top, units, self._shard = config.num_experts_per_tok, config.moe_intermediate_size, weights.shard
        if not 0 < top <= count:
            raise StartError(f"num_experts_per_tok must be from 1 to the {count} experts, not {top}.")
        if units % _ALIGNED:
            raise StartError(f"A moe_intermediate_size of {units} is not supported; multiples of {_ALIGNED} are.")
        inner = self._shard.cut(units // _ALIGNED, _ALIGNED, f"runs of {_ALIGNED} units in an expert")
        self._up, self._down = _stacks(weights, count, width, inner, ["gate", "up"] if gated else ["up"])

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        return self._shard.sum(mix(x, routes, self._up, self._down))

    def add_to(self, residual: Tensor, x: Tensor, routes: Routes) -> Tensor:
        """May change `residual` in place."""
        if self._shard.size > 1:
            return self(x, routes).add_(residual)
        return mix(x, routes, self._up, self._down, residual)


class RoutedMLP:
    """As Qwen's models have it."""

    def __init__(self, config: Any, weights: Weights, traits: Traits) -> None:
        """`weights` are the layer's."""
        count, hidden = config.num_experts, config.hidden_size
        if config.hidden_act != "silu":
            raise StartError(f"The activation {config.hidden_act} is not supported in experts; silu is.")
        self._norm = load_norm(config, weights, traits.before_mlp)
        self._router = Linear(weights.take("mlp.gate.weight", count, hidden))  # never in FP8: it would change routes
        self._routing = config.num_experts_per_tok, getattr(config, "norm_topk_prob", True)
        self._experts = Experts(config, weights.under("mlp.experts"), count, hidden, gated=True)

    def add_to(self, x: Tensor) -> Tensor:
        return self._add(x, rms_norm(x, *self._norm))

    def _add(self, x: Tensor, normed: Tensor) -> Tensor:
        return self._experts.add_to(x, normed, route(self._router(normed), *self._routing))


def _stacks(weights: Weights, count: int, hidden: int, inner: Size, ups: list[str]) -> list[Stack | Panels]:
    """The projections `ups` as one, then down, from any of the three ways to store them."""
    names, wide = [f"{'_'.join(ups)}_proj", "down_proj"], len(ups) * inner
    if weights.has("0.up_proj.weight"):  # expert by expert
        names = [f"{expert}.{kind}_proj.weight" for expert in range(count) for kind in (*ups, "down")]
        up = torch.cat([weights.take(name, inner, hidden) for name in names if "down" not in name])
        down = torch.cat([weights.take(name, hidden, inner) for name in names if "down" in name])
    elif "gate" in ups and weights.shape(names[0])[1:2] == weights.shape(names[1])[2:] == (hidden,):
        # Inputs first. One of the two may be square.
        up, down = weights.take(names[0], count, hidden, wide).mT, weights.take(names[1], count, inner, hidden).mT
    else:
        up, down = weights.take(names[0], count, wide, hidden), weights.take(names[1], count, hidden, inner)
    if weights.in_fp8:
        weights.kept_in_fp8(*names)

    def stack(weight: Tensor) -> Stack | Panels:
        if Panels.take(weight) and not weights.in_fp8:
            return Panels(weight.view(count, -1, weight.shape[-1]))
        lines = weight.flatten(0, -2).contiguous()
        lines, scales = fp8.quantise(lines) if weights.in_fp8 else (lines, None)
        return Stack(lines.unflatten(0, (count, -1)), scales)

    return [stack(up), stack(down)]
