"""Nemotron Nano VL V2: a small random checkpoint, and its oracle."""

import functools
import importlib
import json
import shutil

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.transforms.functional import InterpolationMode, normalize, resize, to_tensor

from tests.support.assembled_models import (
    Assembled,
    _closest_grid,
    _loaded,
    _never_run,
    _prefixed,
    _tiles,
    _write_json,
)
from tests.support.models import _PIXELS, _randomise, _tokenizer, model_folder


def _radio():
    """Three teachers, and five registers."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "max_img_size": 88}
    return hf.RadioConfig(**sizes, num_cls_tokens=3, num_registers=5)


def _nemotron_parts():
    """Nemotron 3 Omni, which transformers has, joins its tower to its language model in the same way."""
    omni = importlib.import_module("transformers.models.nemotron_h_omni.modeling_nemotron_h_omni")
    projector = _randomise(omni.NemotronH_Omni_Reasoning_V3MultiModalProjector(128, 72, 96))
    layers = nn.Sequential(projector.layer_norm, projector.linear_1, projector.act, projector.linear_2)
    return nn.ModuleDict({"mlp1": layers}), functools.partial(omni.NemotronH_Omni_Reasoning_V3.pixel_shuffle, None)


def _nemotron_vl(folder):
    """nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-BF16. An image is up to six tiles and a thumbnail, of four embeddings each.

    The tower's weights are named by transformers, which saves RADIO as it is published.
    """
    source, tokenizer = model_folder("nemotron_h_published"), _tokenizer("<image>", "<img>", "</img>", image="<image>")
    _randomise(hf.RadioModel(_radio())).save_pretrained(folder)
    tower = {name: weight for name, weight in load_file(folder / "model.safetensors").items() if "scale" not in name}
    weights = _prefixed("language_model.", load_file(source / "model.safetensors")) | _prefixed("vision_model.", tower)
    (folder / "model.safetensors").unlink()
    save_file(weights | _nemotron_parts()[0].state_dict(), folder / "model.safetensors")
    tokenizer.save_pretrained(folder)
    shutil.copy(source / "generation_config.json", folder)
    radio = {"model": "vit_huge_patch16_224", "model_kwargs": {"embed_dim": 32, "depth": 2, "num_heads": 2}}
    radio |= {"model_norm": False, "cpe_max_size": 88, "register_multiple": 8, "cls_token_per_teacher": True}
    radio["teachers"] = [{"name": name} for name in ("clip", "siglip", "clip", "sam")]
    config = {
        "architectures": ["NemotronH_Nano_VL_V2"],
        "model_type": "NemotronH_Nano_VL_V2",
        "auto_map": {"AutoConfig": _never_run(folder, "configuration.NemotronH_Nano_VL_V2_Config")},
        "llm_config": json.loads((source / "config.json").read_bytes()),
        "vision_config": {"args": radio, "feature_normalizer_config": None, "vitdet_window_size": None},
        "force_image_size": 32,
        "patch_size": 8,
        "downsample_ratio": 0.5,
        "ps_version": "v2",
        "projector_hidden_size": 72,
        "img_context_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "img_start_token": "<img>",
        "img_end_token": "</img>",
    }
    images = {"norm_mean": _PIXELS["image_mean"], "norm_std": _PIXELS["image_std"], "max_num_tiles": 6}
    _write_json(folder, config=config, preprocessor_config=images)


class NemotronVL(Assembled):
    def __init__(self, folder):
        weights = load_file(folder / "model.safetensors")
        model = _loaded(
            hf.NemotronHForCausalLM,
            hf.AutoConfig.from_pretrained(model_folder("nemotron_h")),
            weights,
            "language_model.",
        )
        super().__init__(folder, hf.PreTrainedTokenizerFast.from_pretrained(folder), model)
        self.tower = _loaded(hf.RadioModel, _radio(), weights, "vision_model.")
        self.tower.make_preprocessor_external()
        self.projector, self.shuffle = _nemotron_parts()
        assert not self.projector.load_state_dict(weights, strict=False).missing_keys

    def embed(self, image, max_num_tiles=6):
        columns, rows = _closest_grid(image, 32, 1, max_num_tiles)
        tiles = _tiles(resize(to_tensor(image), [32 * rows, 32 * columns], InterpolationMode.BICUBIC), 32)
        tiles += [resize(to_tensor(image), [32, 32], InterpolationMode.BICUBIC)] * (len(tiles) > 1)
        features = self.tower(normalize(torch.stack(tiles), _PIXELS["image_mean"], _PIXELS["image_std"])).features
        return ["<img>", self.projector["mlp1"](self.shuffle(features.reshape(-1, 4, 4, 32))).flatten(0, 2), "</img>"]


RANDOM_MODELS = {"nemotron_vl": _nemotron_vl}
