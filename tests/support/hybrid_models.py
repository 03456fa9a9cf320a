"""Small random checkpoints of the families with recurrent layers. Twins are named as in family_models.py."""

import functools
import json
import math
import shutil

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.models import _qwen3_vl_parts, _save, _text, _tokenizer, model_folder

_NEMOTRON_H = {
    "hybrid_override_pattern": "M-MM*-M*-",
    "mamba_num_heads": 12,
    "mamba_head_dim": 10,
    "n_groups": 4,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
_NEMOTRON_EXPERTS = {
    "hybrid_override_pattern": "ME*EME",
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,  # so both projections are square
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 0.6,
}
_QWEN = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}


def _write(model, tokenizer, folder):
    """Each layer gets heads that forget within a token and heads that remember hundreds."""
    _save(model, tokenizer, folder, save_original_format=False)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight += torch.linspace(-6, 1, len(weight))
        elif name.endswith("e_score_correction_bias"):
            weight += torch.linspace(-0.3, 0.3, len(weight))
        elif "qwen" in model.config.model_type and name.endswith("norm.weight"):
            weight -= 0 if "linear_attn" in name or "visual" in name else 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _nemotron_h(folder, **changes):
    tokenizer = _tokenizer()
    model = hf.NemotronHForCausalLM(hf.NemotronHConfig(**_text(tokenizer, **_NEMOTRON_H | changes)))
    vars(model.model)["norm"] = model.model.norm_f  # where `_save` looks for it
    _write(model, tokenizer, folder)


def _qwen3_5_text(folder, **changes):
    tokenizer = _tokenizer()
    text = _text(tokenizer, **_QWEN | {"rope_parameters": dict(_ROPE), "tie_word_embeddings": True} | changes)
    _write(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model("qwen3_5_text", **text)), tokenizer, folder)


def _qwen3_5(folder, prefix="Qwen3_5", tower=(), most_pixels=128**2, **changes):
    text = _QWEN | {"rope_parameters": dict(_ROPE)} | changes
    _write(*_qwen3_vl_parts(folder, prefix, text, {"depth": 2} | dict(tower), most_pixels), folder)


def _publish(name, change, folder):
    shutil.copytree(model_folder(name), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_bytes())
    weights = change(config, load_file(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _as_nvidia(config, weights):
    """nvidia/Nemotron-H-8B-Base-8K, and NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 with two weights for each expert."""
    pattern = hf.NemotronHConfig(layers_block_type=config.pop("layers_block_type")).hybrid_override_pattern
    del config["mtp_layers_block_type"]
    config |= {
        "hybrid_override_pattern": pattern,
        "num_hidden_layers": len(pattern),
        "attention_head_dim": config.pop("head_dim"),
        "time_step_limit": [0.0, math.inf],
        "auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
    }
    for name in [name for name in weights if ".experts." in name]:
        layer, _, projection = name.rpartition(".")
        weights |= {f"{layer}.{i}.{projection}.weight": each.clone() for i, each in enumerate(weights.pop(name))}
    return {name.replace("model.", "backbone."): weight for name, weight in weights.items()}


def _as_qwen(config, weights):
    """Qwen/Qwen3.5-9B and Qwen/Qwen3.5-35B-A3B, which hold a layer for guessing tokens too."""
    config["text_config"] |= {"attn_output_gate": True, "full_attention_interval": 4, "mamba_ssm_dtype": "float32"}
    config["text_config"]["rope_parameters"]["mrope_interleaved"] = True
    config["vision_config"] |= {"model_type": config["model_type"], "deepstack_visual_indexes": []}
    config["vision_config"].pop("rope_parameters", None)
    return weights | {"mtp.fc.weight": torch.zeros(96, 192), "mtp.layers.0.input_layernorm.weight": torch.zeros(96)}


RANDOM_MODELS = {
    "nemotron_h": _nemotron_h,
    "nemotron_h_published": functools.partial(_publish, "nemotron_h", _as_nvidia),
    "nemotron_moe": functools.partial(_nemotron_h, **_NEMOTRON_EXPERTS),
    "nemotron_moe_published": functools.partial(_publish, "nemotron_moe", _as_nvidia),
    "nemotron_latent": functools.partial(_nemotron_h, **_NEMOTRON_EXPERTS, moe_latent_size=40, norm_topk_prob=False),
    "qwen3_5_text": _qwen3_5_text,
    "qwen3_5": _qwen3_5,
    "qwen3_5_published": functools.partial(_publish, "qwen3_5", _as_qwen),
    "qwen3_5_moe": functools.partial(_qwen3_5, prefix="Qwen3_5Moe", **_EXPERTS),
    "qwen3_5_moe_published": functools.partial(_publish, "qwen3_5_moe", _as_qwen),
}
