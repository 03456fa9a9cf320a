"""Qwen3.5: mostly layers of the gated delta rule, gated attention in the rest, and Qwen3-VL's tower."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from tercet_core.kernels.recurrence import StateShape
from tercet_core.models.blocks import GatedMLP, Linear
from tercet_core.models.checks import check_config
from tercet_core.models.decoder import MLP, DenseMLP, LanguageModel, Mixer, SelfAttention, Traits, whole_norms
from tercet_core.models.experts import RoutedMLP
from tercet_core.models.families.qwen3_vl import Qwen3VL
from tercet_core.models.family import Family
from tercet_core.models.recurrent import RecurrentMixer
from tercet_core.models.weights import Weights


def _mixer(config: Any, weights: Weights, traits: Traits, index: int) -> Mixer:
    if config.layer_types[index] == "full_attention":
        return SelfAttention(config, weights, traits, index)
    groups, sizes = config.linear_num_key_heads, (config.linear_key_head_dim, config.linear_value_head_dim)
    shape = StateShape(groups, config.linear_num_value_heads // groups, *sizes, config.linear_conv_kernel_dim, True)
    return RecurrentMixer(config, weights, "linear_attn", shape)


def _mlp(config: Any, weights: Weights, traits: Traits, index: int) -> MLP:
    if hasattr(config, "num_experts"):
        return _SharedAndRouted(config, weights, traits)
    return DenseMLP(config, weights, traits, index)


def _norms(name: str, weight: Tensor) -> Tensor:
    return weight if ".linear_attn." in name else whole_norms(name, weight)


class Qwen35Text(Family):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM")
    renames: ClassVar[tuple[tuple[str, str], ...]] = ((r"^model\.language_model\.", "model."),)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        check_config(self.text, "Qwen3.5", hidden_act=["silu"])
        self.traits = replace(self.traits, mixer=_mixer, mlp=_mlp, head_norms=True, gated_attention=True)

    def decoder(self, weights: Weights) -> LanguageModel:
        weights.skip_all(r"mtp\.")
        return super().decoder(weights.changed(_norms))


class Qwen35(Qwen35Text, Qwen3VL):
    architectures = ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration")
    renames = ()

    def __init__(self, config: Any) -> None:
        rope = config.text_config.rope_parameters
        rope.setdefault("mrope_section", [11, 11, 10])
        config.vision_config.deepstack_visual_indexes = []
        super().__init__(config)
        assert self.traits.axes is not None
        turned = int(self.text.head_dim * rope.get("partial_rotary_factor", 1))
        self.traits = replace(self.traits, axes=self.traits.axes[: turned // 2])


class _SharedAndRouted(RoutedMLP):
    """Beside the experts that a token is routed to, one that all take, as far as a gate lets them."""

    def __init__(self, config: Any, weights: Weights, traits: Traits) -> None:
        super().__init__(config, weights, traits)
        own, hidden = weights.under("mlp.shared_expert"), config.hidden_size
        inner = weights.shard.units(config.shared_expert_intermediate_size)
        up = Linear.load(own, hidden, {"gate_proj": inner, "up_proj": inner})
        self._shared = GatedMLP(up, Linear.load(own, inner, {"down_proj": hidden}), "silu")
        self._gate = Linear(weights.take("mlp.shared_expert_gate.weight", 1, hidden))

    def _add(self, x: Tensor, normed: Tensor) -> Tensor:
        inner = self._shared.inner(normed, None).mul_(self._gate(normed).sigmoid_())
        return self._shared.down.add_to(super()._add(x, normed), inner)
