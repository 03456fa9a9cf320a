"""A layer of experts, without an engine: each way to store it, FP8, and what is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet_common.errors import StartError
from tercet_core.models.family import family_of
from tercet_core.models.weights import Weights
from tests.support.family_models import reference
from tests.support.models import model_folder

X = torch.randn(50, 96, generator=torch.Generator().manual_seed(0))


def load(folder, dtype=torch.float32, in_fp8=False):
    family = family_of(folder)
    weights = Weights(family.files(folder), family.renames, dtype, torch.device("cpu"))
    weights.in_fp8 = in_fp8
    experts = family.traits.mlp(family.text, weights.under(f"{family.body}.layers.1"), family.traits, 1)
    weights.check_all_taken(r".*layers\.1\.(mlp|mixer)\.")
    return experts, weights


@pytest.mark.parametrize("layout", ["", "_published"])
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_vl_moe"])
def test_each_layout_of_experts_equals_transformers(name, layout):
    layer = reference(name).model.get_decoder().layers[1]
    wanted = X + layer.mlp(layer.post_attention_layernorm(X[None]))[0]
    torch.testing.assert_close(load(model_folder(name + layout))[0].add_to(X.clone()), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["nemotron_moe", "nemotron_moe_published", "nemotron_latent"])
def test_nemotrons_experts_equal_transformers(name):
    layer = reference(name).model.model.layers[1]
    wanted = X + layer.mixer(layer.norm(X))
    torch.testing.assert_close(load(model_folder(name))[0].add_to(X.clone()), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_moe_published", "qwen3_vl_moe_published", "nemotron_moe_published"])
def test_experts_in_fp8_take_half_the_room_and_stay_near_float32(name):
    (exact, _), (_, whole) = load(model_folder(name)), load(model_folder(name), torch.bfloat16)
    rough, halved = load(model_folder(name), torch.bfloat16, in_fp8=True)
    assert halved.bytes_taken() < 0.51 * whole.bytes_taken()
    wanted = exact.add_to(X.clone()) - X
    errors = (rough.add_to(X.bfloat16()) - X - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.median() < 0.08  # rounding sends a few tokens to another expert


@pytest.mark.parametrize(("fault", "cause"), [("11", r"lacks.*experts\.11\.up_proj"), ("12", r"no place.*experts\.12")])
def test_a_missing_or_left_over_expert_is_an_error(tmp_path, fault, cause):
    source, name = model_folder("qwen3_moe_published"), f"model.layers.1.mlp.experts.{fault}.up_proj.weight"
    weights = load_file(source / "model.safetensors")
    if weights.pop(name, None) is None:
        weights[name] = torch.ones(48, 96)
    shutil.copy(source / "config.json", tmp_path)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(StartError, match=cause):
        load(tmp_path)
