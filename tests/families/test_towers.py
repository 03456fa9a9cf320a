"""Towers and checkpoint layouts, without an engine: awkward images, image options, and what is refused."""

import functools
import io
import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tercet.cluster.download import has_encoder
from tercet_common.errors import InvalidRequestError, StartError
from tercet_core.models.family import family_of
from tercet_core.models.weights import Weights
from tests.support.assembled_models import Assembled
from tests.support.family_models import reference
from tests.support.models import model_folder
from tests.support.pictures import picture
from tests.support.requests import request

FAMILIES = ["qwen2_vl", "qwen2_5_vl", "llava_next", "gemma3", "mistral3", "phi4_multimodal", "hyperclovax_vision"]
PUBLISHED = [*(f"{name}_published" for name in FAMILIES), "hyperclovax_seed", "nemotron_vl"]
VARIANTS = ["mistral3_gelu", "phi4_multimodal_adapter", "vila", "nvila_coarse", "nvila_lite", "hyperclovax_seed_first"]
FAMILIES += ["nvila", "hyperclovax_seed", "nemotron_vl"]
SHAPES = [(64, 64), (26, 28), (150, 37), (33, 100), (1, 1), (301, 203)]


def load(folder, dtype=torch.float32):
    """Everything, as a worker with all the roles does."""
    family = family_of(folder)
    weights = Weights(family.files(folder), family.renames, dtype, torch.device("cpu"))
    processor = family.processor(folder)
    tower = family.tower(weights, processor)
    weights.check_all_taken(family.tower_weights)
    decoder = family.decoder(weights)
    weights.check_all_taken("")
    return family, processor, tower, decoder


@functools.cache
def loaded(name, dtype=torch.float32):
    return load(model_folder(name), dtype)


def embed(name, files, low_detail=False, options=None, dtype=torch.float32):
    """All the images in one run of the tower, as on a GPU."""
    family, processor, tower, _ = loaded(name, dtype)
    pictures = [family.prepare(processor, Image.open(io.BytesIO(file)), low_detail, options or {}) for file in files]
    run = tower(pictures)
    with pytest.raises(StopIteration) as end:
        while True:
            assert next(run) > 0
    tokens = processor.tokenizer.encode("".join(each.text for each in pictures), add_special_tokens=False)
    assert tokens.count(family.placeholder) == len(end.value.value)
    return end.value.value[:, 0]


def expected(name, files, options=None):
    """What transformers' first layer is given for the images' tokens."""
    oracle, seen = reference(name), []
    if isinstance(oracle, Assembled):
        return torch.cat(
            [part for file in files for part in oracle.parts(file, options or {}) if torch.is_tensor(part)]
        )
    inputs = oracle.inputs(request(*files, image_options=options))
    layer = oracle.model.get_decoder().layers[0]
    with torch.no_grad(), layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0])):
        oracle.model(**inputs)
    return seen[0][inputs["input_ids"][0] == loaded(name)[0].placeholder]


@pytest.mark.parametrize("name", dict.fromkeys([*FAMILIES, *PUBLISHED, *VARIANTS]))
def test_images_of_many_shapes_in_one_run_equal_transformers(name):
    files = [picture(seed, *shape) for seed, shape in enumerate(SHAPES)]
    torch.testing.assert_close(embed(name, files), expected(name, files), atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_bfloat16_stays_near_float32(name):
    files = [picture(1, 150, 37), picture(2)]
    rough, exact = embed(name, files, dtype=torch.bfloat16), embed(name, files)
    assert rough.dtype == torch.bfloat16
    assert (rough - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("shape", [(1, 5000), (5000, 1), (3, 90)], ids=str)
def test_a_sliver_is_encoded_or_refused_with_its_cause(name, shape):
    """The encoder reports a ValueError as the request's fault."""
    try:
        assert embed(name, [picture(1, *shape)]).isfinite().all()
    except ValueError as error:
        assert "aspect ratio" in str(error) or "less than a pixel across" in str(error)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2_vl", {"size": {"shortest_edge": 256, "longest_edge": 2048}}),
        ("mistral3", {"size": {"longest_edge": 40}}),
        ("phi4_multimodal", {"dynamic_hd": 1}),
        ("nemotron_vl", {"max_num_tiles": 1}),
        ("nvila", {"max_tiles": 9}),
        ("nvila_lite", {"max_tiles": 1}),
    ],
)
def test_image_options_do_what_they_do_in_transformers(name, options):
    files = [picture(1, 150, 70)]
    smaller = embed(name, files, options=options)
    assert len(smaller) < len(embed(name, files))
    torch.testing.assert_close(smaller, expected(name, files, options), atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_unknown_image_option_is_refused_by_name(name):
    with pytest.raises(InvalidRequestError, match="do_pan_and_scan"):
        embed(name, [picture(1)], options={"do_pan_and_scan": True})


@pytest.mark.parametrize("name", ["qwen2_5_vl", "llava_next", "phi4_multimodal", "hyperclovax_seed", "nemotron_vl"])
def test_low_detail_takes_fewer_tokens(name):
    files = [picture(1, 128, 64)]
    assert len(embed(name, files, low_detail=True)) < len(embed(name, files))


def test_low_detail_in_llava_next_is_the_overview():
    files = [picture(1, 128, 64)]
    torch.testing.assert_close(embed("llava_next", files, low_detail=True)[:16], embed("llava_next", files)[:16])


@pytest.mark.parametrize("name", ["nvila", "nvila_lite"])
def test_low_detail_in_vila_is_how_its_own_code_takes_one_of_several_images(name):
    files = [picture(1, 128, 64)]
    wanted = expected(name, files, {"tiled": False})
    torch.testing.assert_close(embed(name, files, low_detail=True), wanted, atol=3e-4, rtol=1e-3)


def test_an_adapter_in_a_folder_of_its_own_is_merged():
    """The conformance test has the published layout's."""
    x = torch.randn(3, 96, generator=torch.Generator().manual_seed(0))
    layers = (loaded(name)[3]._layers[1] for name in ("phi4_multimodal", "phi4_multimodal_adapter"))
    merged, adapted = (mlp.add_to(mixer.add_to(x.clone(), x)) for mixer, mlp in layers)
    torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=1e-4)


def changed(name, tmp_path, config=None, weights=None):
    folder = shutil.copytree(model_folder(name), tmp_path / "model")
    if config:
        stated = json.loads((folder / "config.json").read_bytes())
        config(stated)
        (folder / "config.json").write_text(json.dumps(stated))
    if weights:
        stored = load_file(folder / "model.safetensors")
        weights(stored)
        (folder / "model.safetensors").unlink()  # it is mapped, so it must not be written over
        save_file(stored, folder / "model.safetensors")
    return folder


def test_the_published_phi_config_has_a_tower_though_it_describes_none(tmp_path):
    def as_published(config):
        del config["vision_config"]
        config["vocab_size"], config["embd_layer"]["image_embd_layer"]["crop_size"] = 200064, 448

    folder = changed("phi4_multimodal_published", tmp_path, config=as_published)
    family = family_of(folder)
    tower = family.config.vision_config
    assert has_encoder(folder)
    assert (tower.num_hidden_layers, tower.hidden_size, tower.patch_size, family.marker) == (27, 1152, 14, 200010)


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize(
    "part", ["layers.1.mlp.down_proj|layers.1.mixer", "projec|merger|mlp1"], ids=["decoder", "tower"]
)
@pytest.mark.parametrize("fault", ["lacks the weight", "no place for"])
def test_a_missing_or_left_over_weight_in_a_published_layout_is_an_error(tmp_path, name, part, fault):
    def damage(weights):
        found = min(key for key in weights if "audio" not in key and any(word in key for word in part.split("|")))
        if fault == "lacks the weight":
            del weights[found]
        else:
            weights[f"{found}_scale"] = torch.ones(1)

    with pytest.raises(StartError, match=fault):
        load(changed(name, tmp_path, weights=damage))


def test_a_weight_under_both_its_names_is_an_error(tmp_path):
    folder = changed(
        "qwen2_vl", tmp_path, weights=lambda weights: weights.update({"model.norm.weight": torch.ones(96)})
    )
    with pytest.raises(StartError, match=r"twice.*model\.norm\.weight"):
        load(folder)


REFUSED = {
    "ministral3": ("mistral3", lambda c: c["text_config"].update(model_type="ministral3")),
    "siglip_vision_model": ("llava_next", lambda c: c["vision_config"].update(model_type="siglip_vision_model")),
    "vision_feature_layer": ("llava_next", lambda c: c.update(vision_feature_layer=[-1, -2])),
    "vision_feature_select_strategy": ("llava_next", lambda c: c.update(vision_feature_select_strategy="full")),
    "final_logit_softcapping": ("gemma3", lambda c: c["text_config"].update(final_logit_softcapping=30.0)),
    "image token 704": ("gemma3", lambda c: c.update(image_token_index=704)),
    "image_aspect_ratio is 'pad'": ("vila", lambda c: c.update(image_aspect_ratio="pad")),
    "s2 is True": ("vila", lambda c: c.update(s2=True)),
    "min_num_patches": ("nemotron_vl", lambda c: c["vision_config"]["args"].update(min_num_patches=1024)),
    "lacks or misnames 'llm_config'": ("nemotron_vl", lambda c: c.pop("llm_config")),
    "ps_version": ("nemotron_vl", lambda c: c.update(ps_version="v1")),
    "proj_prenorm": ("hyperclovax_seed", lambda c: c.update(proj_prenorm=True)),
    "num_experts_per_tok": ("qwen3_vl_moe", lambda c: c["text_config"].update(num_experts_per_tok=13)),
    "lora_A": ("phi4_multimodal_published", lambda c: c.pop("vision_lora")),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_variant_that_would_be_answered_wrongly_is_refused_by_name(tmp_path, cause):
    name, change = REFUSED[cause]
    with pytest.raises(StartError, match=cause):
        load(changed(name, tmp_path, config=change))
