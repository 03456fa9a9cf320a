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
from tests.support.hybrid_models import _as_nvidia, _nemotron_h
from tests.support.models import _PIXELS, _randomise, _tokenizer

_RADIO = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_RADIO |= {"image_size": 32, "max_img_size": 88}
_TIMM = {"hidden_size": "embed_dim", "num_hidden_layers": "depth", "num_attention_heads": "num_heads"}


def _radio(config):
    """Three teachers, and five registers."""
    own = config["vision_config"]["args"]
    sizes = {name: own["model_kwargs"][timm] for name, timm in _TIMM.items()}
    sizes |= {"patch_size": config["patch_size"], "max_img_size": own["cpe_max_size"]}
    return hf.RadioConfig(**sizes, num_cls_tokens=3, num_registers=5)


def _nemotron_parts(config):
    """Nemotron 3 Omni, which transformers has, joins its tower to its language model in the same way."""
    omni = importlib.import_module("transformers.models.nemotron_h_omni.modeling_nemotron_h_omni")
    sizes = 4 * _radio(config).hidden_size, config["projector_hidden_size"], config["llm_config"]["hidden_size"]
    projector = _randomise(omni.NemotronH_Omni_Reasoning_V3MultiModalProjector(*sizes))
    layers = nn.Sequential(projector.layer_norm, projector.linear_1, projector.act, projector.linear_2)
    return nn.ModuleDict({"mlp1": layers}), functools.partial(omni.NemotronH_Omni_Reasoning_V3.pixel_shuffle, None)


def _nemotron_vl(folder, tower=(), projector=72, **changes):
    """nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-BF16. An image is up to six tiles and a thumbnail, of four embeddings each.

    The tower's weights are named by transformers, which saves RADIO as it is published.
    """
    _nemotron_h(folder, **changes)
    text, tower = json.loads((folder / "config.json").read_bytes()), _RADIO | dict(tower)
    weights = _prefixed("language_model.", _as_nvidia(text, load_file(folder / "model.safetensors")))
    tokenizer = _tokenizer("<image>", "<img>", "</img>", image="<image>")
    tokenizer.save_pretrained(folder)
    radio = {"model": "vit_huge_patch16_224", "model_kwargs": {timm: tower[name] for name, timm in _TIMM.items()}}
    radio |= {"model_norm": False, "cpe_max_size": tower["max_img_size"]}
    radio |= {"register_multiple": 8, "cls_token_per_teacher": True}
    radio["teachers"] = [{"name": name} for name in ("clip", "siglip", "clip", "sam")]
    config = {
        "architectures": ["NemotronH_Nano_VL_V2"],
        "model_type": "NemotronH_Nano_VL_V2",
        "auto_map": {"AutoConfig": _never_run(folder, "configuration.NemotronH_Nano_VL_V2_Config")},
        "llm_config": text,
        "vision_config": {"args": radio, "feature_normalizer_config": None, "vitdet_window_size": None},
        "force_image_size": tower["image_size"],
        "patch_size": tower["patch_size"],
        "downsample_ratio": 0.5,
        "ps_version": "v2",
        "projector_hidden_size": projector,
        "img_context_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "img_start_token": "<img>",
        "img_end_token": "</img>",
    }
    _randomise(hf.RadioModel(_radio(config))).save_pretrained(folder / "radio")
    saved = load_file(folder / "radio" / "model.safetensors")
    weights |= _prefixed("vision_model.", {name: weight for name, weight in saved.items() if "scale" not in name})
    shutil.rmtree(folder / "radio")
    (folder / "model.safetensors").unlink()
    save_file(weights | _nemotron_parts(config)[0].state_dict(), folder / "model.safetensors")
    images = {"norm_mean": _PIXELS["image_mean"], "norm_std": _PIXELS["image_std"], "max_num_tiles": 6}
    _write_json(folder, config=config, preprocessor_config=images)


class NemotronVL(Assembled):
    def __init__(self, folder):
        stated, weights = json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")
        text = hf.NemotronHConfig(**stated["llm_config"], head_dim=stated["llm_config"]["attention_head_dim"])
        model = _loaded(hf.NemotronHForCausalLM, text, weights, "language_model.")
        super().__init__(folder, hf.PreTrainedTokenizerFast.from_pretrained(folder), model)
        self.tower = _loaded(hf.RadioModel, _radio(stated), weights, "vision_model.")
        self.tower.make_preprocessor_external()
        self.projector, self.shuffle = _nemotron_parts(stated)
        assert not self.projector.load_state_dict(weights, strict=False).missing_keys

    def embed(self, image, max_num_tiles=6):
        edge = self.config["force_image_size"]
        (columns, rows), side = _closest_grid(image, edge, 1, max_num_tiles), edge // self.config["patch_size"]
        tiles = _tiles(resize(to_tensor(image), [edge * rows, edge * columns], InterpolationMode.BICUBIC), edge)
        tiles += [resize(to_tensor(image), [edge, edge], InterpolationMode.BICUBIC)] * (len(tiles) > 1)
        features = self.tower(normalize(torch.stack(tiles), _PIXELS["image_mean"], _PIXELS["image_std"])).features
        features = self.shuffle(features.reshape(len(tiles), side, side, -1))
        return ["<img>", self.projector["mlp1"](features).flatten(0, 2), "</img>"]


RANDOM_MODELS = {"nemotron_vl": _nemotron_vl}
