"""The mixer of a hybrid model's recurrent layers: Mamba-2, or the gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from tercet_core.kernels.gated_norm import gated_norm
from tercet_core.kernels.linear import Norm
from tercet_core.kernels.recurrence import Rule, StateShape
from tercet_core.models.blocks import Linear
from tercet_core.models.decoder import Step, Turns, load_norm
from tercet_core.models.weights import Weights
from tercet_core.parallel.shard import Shard


class RecurrentMixer:
    """A rank has the groups whose state lies with its KV heads. Ranks that hold the same KV head all advance that
    state, and each projects a part of the result."""

    place = 0

    def __init__(self, config: Any, weights: Weights, name: str, whole: StateShape, conv_bias: bool = False) -> None:
        """`weights` are the layer's, with the mixer's under `name`."""
        ranks, hidden, own = weights.shard, config.hidden_size, weights.under(name)
        copies = max(ranks.size // config.num_key_value_heads, 1)
        shard = Shard(ranks.number // copies, ranks.size // copies)
        heads, keys, values = (
            shard.cut(whole.groups, each, "groups of recurrent heads")
            for each in (whole.heads, whole.keys, whole.heads * whole.values)
        )
        self._shape = shape = whole._replace(groups=whole.groups // shard.size)
        self.state: StateShape | None = shape
        self._widths = [int(values), shape.groups * shape.channels, int(heads) * (1 + shape.delta)]

        def by_group(channels: Tensor) -> Tensor:
            """The delta rule stores all queries, all keys, then all values; Mamba-2 the other way round."""
            order = 1 if shape.delta else -1
            parts = channels.split([int(keys), int(keys), int(values)][::order])[::order]
            return torch.cat([part.unflatten(0, (shape.groups, -1)) for part in parts], dim=1).flatten(0, 1)

        def regroup(name: str, weight: Tensor) -> Tensor:
            if name.endswith("in_proj.weight"):
                gates, channels, steps = weight.split(self._widths)
                return torch.cat([gates, by_group(channels), steps])
            return by_group(weight) if name.endswith("in_proj_qkv.weight") else weight

        channels = 2 * keys + values if shape.delta else values + 2 * keys
        apart = {"in_proj_z": values, "in_proj_qkv": channels, "in_proj_a": heads, "in_proj_b": heads}
        self._before = load_norm(config, weights, "input_layernorm")
        self._in = Linear.load(
            own.changed(regroup), hidden, apart if shape.delta else {"in_proj": values + channels + heads}
        )
        projected = ranks.cut(whole.groups * whole.heads, whole.values, "recurrent heads")
        self._out = Linear.load(own, projected, {"out_proj": hidden})
        self._columns = slice(ranks.number % copies * int(projected), (ranks.number % copies + 1) * int(projected))

        exact = weights.under(name)
        exact.dtype = torch.float32  # a rounded rate is wrong again at every token
        self._rule = Rule(
            taps=by_group(own.take("conv1d.weight", channels, 1, shape.taps))[:, 0].T.contiguous(),
            bias=by_group(own.take("conv1d.bias", channels)) if conv_bias else None,
            rates=-exact.take("A_log", heads).exp(),
            step_biases=exact.take("dt_bias", heads).clone(),
            skips=None if shape.delta else exact.take("D", heads).clone(),
        )
        if shape.delta:
            scales = exact.take("norm.weight", shape.values).repeat(int(heads), 1)
        else:
            scales = exact.take("norm.weight", values).view(shape.groups, -1).clone()
        self._norm = Norm(scales, config.rms_norm_eps)

    def mix(self, x: Tensor, step: Step, turns: Turns) -> Tensor:
        assert step.recurrence
        gates, inputs, steps = self._in(x, self._before).split(self._widths, dim=1)
        y = step.recurrence(inputs, steps, self._rule, self.place)
        return gated_norm(y, gates, self._norm, gate_first=not self._shape.delta)[:, self._columns]

    def add_to(self, x: Tensor, mixed: Tensor) -> Tensor:
        return self._out.add_to(x, mixed)
