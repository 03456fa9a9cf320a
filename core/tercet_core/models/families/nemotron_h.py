"""Nemotron-H: each layer is one of Mamba-2, attention without positions, an MLP with a squared ReLU, and experts."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.kernels.experts import route
from tercet_core.kernels.pointwise import rms_norm
from tercet_core.kernels.recurrence import StateShape
from tercet_core.models.blocks import Linear
from tercet_core.models.checks import check_config
from tercet_core.models.decoder import MLP, LanguageModel, Mixer, SelfAttention, Traits, load_norm
from tercet_core.models.experts import Experts
from tercet_core.models.family import Family
from tercet_core.models.recurrent import RecurrentMixer
from tercet_core.models.weights import Weights

_SERVED: dict[str, list[Any]] = {
    "mamba_hidden_act": ["silu"],
    "mlp_hidden_act": ["relu2"],
    "use_bias": [False],
    "attention_bias": [False],
    "sliding_window": [None],
}


def _mixer(config: Any, weights: Weights, traits: Traits, index: int) -> Mixer | None:
    kind, groups = config.hybrid_override_pattern[index], config.n_groups
    if kind != "M":
        return SelfAttention(config, weights, traits, index) if kind == "*" else None
    sizes = (config.mamba_num_heads // groups, config.ssm_state_size, config.mamba_head_dim, config.conv_kernel)
    return RecurrentMixer(config, weights, "mixer", StateShape(groups, *sizes, delta=False), config.use_conv_bias)


def _mlp(config: Any, weights: Weights, traits: Traits, index: int) -> MLP | None:
    kind = config.hybrid_override_pattern[index]
    if kind == "E":
        return _SharedAndRouted(config, weights)
    return _SquaredMLP(config, weights, "mixer", config.intermediate_size) if kind == "-" else None


class NemotronH(Family):
    architectures: ClassVar[tuple[str, ...]] = ("NemotronHForCausalLM",)
    renames: ClassVar[tuple[tuple[str, str], ...]] = (
        (r"^backbone\.", "model."),
        (r"model\.embeddings\.weight", "model.embed_tokens.weight"),
        (r"\.norm_f\.", ".norm."),
        (r"(model\.layers\.\d+)\.norm\.", r"\1.input_layernorm."),
        (r"\.mixer\.([qkvo]_proj)", r".self_attn.\1"),
    )
    traits = Traits(mixer=_mixer, mlp=_mlp)

    def __init__(self, config: Any) -> None:
        text = config.get_text_config()
        text.rope_parameters, text.rms_norm_eps = None, text.layer_norm_epsilon
        text.head_dim = getattr(text, "attention_head_dim", None) or text.head_dim
        super().__init__(config)
        if "E" in text.hybrid_override_pattern:
            check_config(text, "Nemotron-H", n_group=[1], n_shared_experts=[1])
        check_config(text, "Nemotron-H", **_SERVED)
        if text.time_step_limit[0] > 0 or text.time_step_limit[1] < 1e30:  # some configs write infinity so
            raise StartError(f"A Nemotron-H with a time_step_limit of {text.time_step_limit} is not supported.")

    def decoder(self, weights: Weights) -> LanguageModel:
        weights.skip_all(r"mtp\.")
        return super().decoder(weights)


class _SquaredMLP:
    def __init__(self, config: Any, weights: Weights, name: str, units: int) -> None:
        own, inner = weights.under(name), weights.shard.units(units)
        self._before = load_norm(config, weights, "input_layernorm")
        self._up = Linear.load(own, config.hidden_size, {"up_proj": inner}, config.mlp_bias)
        self._down = Linear.load(own, inner, {"down_proj": config.hidden_size}, config.mlp_bias)

    def add_to(self, x: Tensor) -> Tensor:
        return self._down.add_to(x, self._up(x, self._before).relu_().square_())


class _SharedAndRouted(_SquaredMLP):
    """Beside the MLP that all tokens take, experts, which may work in a narrower latent space."""

    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(config, weights, "mixer.shared_experts", config.moe_shared_expert_intermediate_size)
        own, exact = weights.under("mixer"), weights.under("mixer.gate")
        count, hidden, latent = config.n_routed_experts, config.hidden_size, config.moe_latent_size
        exact.dtype = torch.float32  # as in training: rounding would change routes
        self._router = Linear(exact.take("weight", count, hidden))
        biases = exact.take("e_score_correction_bias", count).clone()
        self._routing = config.num_experts_per_tok, config.norm_topk_prob, biases, config.routed_scaling_factor
        self._experts = Experts(config, own.under("experts"), count, latent or hidden, gated=False)
        self._narrow = Linear.load(own, hidden, {"fc1_latent_proj": latent}, config.mlp_bias) if latent else None
        self._widen = Linear.load(own, latent, {"fc2_latent_proj": hidden}, config.mlp_bias) if latent else None

    def add_to(self, x: Tensor) -> Tensor:
        normed = rms_norm(x, *self._before)
        routes = route(self._router(normed.float()), *self._routing)
        if self._narrow and self._widen:
            x = self._widen.add_to(x, self._experts(self._narrow(normed), routes))
        else:
            x = self._experts.add_to(x, normed, routes)
        return self._down.add_to(x, self._up(normed).relu_().square_())
