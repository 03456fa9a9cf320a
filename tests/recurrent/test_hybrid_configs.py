"""Published configs at their real sizes, without data, and configs that are refused."""

import json
import re

import pytest
import torch
import transformers as hf

from tercet_common.errors import StartError
from tercet_core.kernels.recurrence import StatePool, StateShape
from tercet_core.models.family import family_of
from tercet_core.models.weights import Weights
from tercet_core.pages import PAGE
from tercet_core.parallel.shard import Shard

META = torch.device("meta")
NANO_9B = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
    "hidden_size": 4480,
    "intermediate_size": 15680,
    "num_attention_heads": 40,
    "mamba_head_dim": 80,
}
NANO_30B = NANO_9B | {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "hidden_size": 2688,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
QWEN_9B = {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"}  # transformers' defaults


def build(folder, config, ranks=1):
    (folder / "config.json").write_text(json.dumps(config))
    family, weights = family_of(folder), Weights([], (), torch.bfloat16, META)
    return family, weights, family.decoder(weights.split(Shard(0, ranks)))


def state_tokens(model):
    pool = torch.empty(9999, *model.page_shape, dtype=torch.bfloat16, device=META)
    return StatePool(pool, model.state, model.state_depth).pages * PAGE


@pytest.mark.parametrize(("config", "tokens"), [(NANO_9B, 8896), (NANO_30B, 8128), (QWEN_9B, 1616)])
def test_a_published_config_calls_for_transformers_weights_and_one_size_of_state(tmp_path, config, tokens):
    family, weights, model = build(tmp_path, config)
    with META:
        theirs = getattr(hf, config["architectures"][0])(hf.AutoConfig.from_pretrained(tmp_path)).state_dict()
    for old, new in family.renames:
        theirs = {re.sub(old, new, name): weight for name, weight in theirs.items()}
    assert weights._shapes == {name: tuple(weight.shape) for name, weight in theirs.items()}
    assert state_tokens(model) == state_tokens(build(tmp_path, config, ranks=8)[2]) == tokens


@pytest.mark.parametrize(
    ("config", "ranks", "cause"),
    [
        (NANO_30B | {"n_group": 2}, 1, "n_group"),
        (NANO_9B | {"hybrid_override_pattern": "M-"}, 1, "without an attention layer"),
        (NANO_9B | {"time_step_limit": [0.01, 100]}, 1, "time_step_limit"),
        (NANO_9B | {"mlp_hidden_act": "gelu"}, 1, "mlp_hidden_act"),
        (NANO_9B | {"n_groups": 2}, 4, "2 groups of recurrent heads"),
    ],
)
def test_what_is_not_served_is_refused_by_name(tmp_path, config, ranks, cause):
    with pytest.raises(StartError, match=cause):
        build(tmp_path, config, ranks)


def test_a_pool_that_cannot_hold_one_state_stops_the_start():
    with pytest.raises(StartError, match="--kv-cache-tokens"):
        StatePool(torch.empty(9, 2, 1, PAGE, 2, 16), StateShape(2, 2, 16, 16, 4, True), layers=9)
