"""VILA 1.5 and NVILA: small random checkpoints, and their oracle."""

import functools

import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.transforms.functional import to_tensor

from tests.support.assembled_models import (
    _SIGLIP,
    Assembled,
    _closest_grid,
    _never_run,
    _prefixed,
    _siglip,
    _siglip_features,
    _tiles,
    _whole,
    _write_json,
)
from tests.support.models import _PIXELS, _randomise, _save, _text, _tokenizer

_STRINGS_ONLY = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _vila_projector(config):
    """Its first layer, which has no weights, joins neighbouring patches."""
    hidden, width = config["llm_cfg"]["hidden_size"], config["vision_tower_cfg"]["hidden_size"]
    width *= len(config["s2_scales"].split(",")) if config.get("dynamic_s2") else 1
    if "3x3" in config["mm_projector_cfg"]["mm_projector_type"]:
        start = [nn.LayerNorm(9 * width), nn.Linear(9 * width, 3 * width), nn.GELU()]
        start += [nn.LayerNorm(3 * width), nn.Linear(3 * width, hidden)]
    else:
        start = [nn.LayerNorm(4 * width), nn.Linear(4 * width, hidden)]
    return _randomise(nn.Sequential(nn.Identity(), *start, nn.GELU(), nn.Linear(hidden, hidden)))


def _vila(folder, kind, projector, fields, padded=True, tower=(), **changes):
    """Efficient-Large-Model's. Their language models are not `padded`, and so have no row for the image marker."""
    tokenizer = _tokenizer()
    tokenizer.chat_template = _STRINGS_ONLY
    if kind == "llama":
        start = (tokenizer.pad_token, tokenizer.pad_token_id)
        starting = tokenizers.processors.TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
        tokenizer.backend_tokenizer.post_processor = starting
    changes = ({} if padded else {"vocab_size": len(tokenizer)}) | changes
    text, tower = _text(tokenizer, bos_token_id=tokenizer.pad_token_id, **changes), _SIGLIP | dict(tower)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **text))
    _save(model, tokenizer, folder / "llm")
    config = {
        "architectures": ["LlavaLlamaModel"],
        "model_type": "llava_llama",
        "llm_cfg": model.config.to_dict(),
        "vision_tower_cfg": tower,
        "mm_projector_cfg": {"model_type": "v2l_projector", "mm_projector_type": projector},
        "mm_vision_select_feature": "cls_patch",
        "mm_vision_select_layer": -2,
        "s2": False,
        "s2_scales": "42,84,126",
    } | fields
    if "auto_map" in config:
        _never_run(folder, config["auto_map"]["AutoConfig"])
    _write_json(folder, config=config)
    size = dict.fromkeys(("height", "width"), tower["image_size"])
    images = _PIXELS | {"image_processor_type": "SiglipImageProcessor", "size": size}
    _write_json(folder / "vision_tower", config=tower, preprocessor_config=images)
    save_file(_prefixed("vision_model.", _siglip(tower).state_dict()), folder / "vision_tower" / "model.safetensors")
    _write_json(folder / "mm_projector", config=config["mm_projector_cfg"])
    save_file(_prefixed("layers.", _vila_projector(config).state_dict()), folder / "mm_projector" / "model.safetensors")


class Vila(Assembled):
    def __init__(self, folder):
        model = hf.AutoModelForCausalLM.from_pretrained(folder / "llm", dtype=torch.float32)
        super().__init__(folder, hf.AutoTokenizer.from_pretrained(folder / "llm"), model)
        self.tower = hf.SiglipVisionModel.from_pretrained(folder / "vision_tower", dtype=torch.float32)
        self.projector = nn.ModuleDict({"layers": _vila_projector(self.config)})
        self.projector.load_state_dict(load_file(folder / "mm_projector" / "model.safetensors"))

    def embed(self, image, max_tiles=12, tiled=True):
        """VILA's code does not tile the images of a prompt that has several."""
        kind, end = self.config["image_aspect_ratio"], self.embed_text("\n")
        edge, side = self.tower.config.image_size, self.tower.config.image_size // self.tower.config.patch_size

        def features(columns, rows):
            return _siglip_features(self.tower, _tiles(to_tensor(image.resize((edge * columns, edge * rows))), edge))

        if kind == "resize" or not tiled:
            tile = features(1, 1).repeat(1, 3 if kind == "dynamic_s2" else 1, 1, 1)
            grid = self._project(tile)[0]
            if "dynamic_s2" not in self.config:  # VILA 1.5's code does not swap the axes back
                grid = grid.mT
            return [torch.cat([grid.flatten(1).T, end])]
        if kind == "dynamic":
            tiles = features(*_closest_grid(image, edge, 1, max_tiles))
            tiles = torch.cat([tiles, features(1, 1)]) if len(tiles) > 1 else tiles
            return [part for tile in self._project(tiles) for part in (torch.cat([tile.flatten(1).T, end]), "\n")]
        grids = [(1, 1), (2, 2), _closest_grid(image, edge, 9, max_tiles)]
        scales = [_whole(features(*grid), grid[0]) for grid in grids]
        size = scales[self.config["s2_resize_output_to_scale_idx"]].shape[1:]
        joined = torch.cat([F.interpolate(scale[None], size, mode="area")[0] for scale in scales])
        tiles = self._project(torch.stack(_tiles(joined, side)))
        return [torch.cat([_whole(tiles, size[1] // side).flatten(1).T, end])]

    def _project(self, tiles):
        square = 3 if "3x3" in self.config["mm_projector_cfg"]["mm_projector_type"] else 2
        tiles = F.pad(tiles, (0, -tiles.shape[2] % square) * 2)
        joined = torch.cat([tiles[:, :, i::square, j::square] for i in range(square) for j in range(square)], 1)
        return self.projector["layers"](joined.movedim(1, 3)).movedim(3, 1)


def _scaled(kept):
    return {"dynamic_s2": True, "image_aspect_ratio": "dynamic_s2", "s2_resize_output_to_scale_idx": kept}


_REMOTE = {
    "architectures": ["VILAForCausalLM"],
    "model_type": "vila",
    "image_aspect_ratio": "dynamic",
    "dynamic_s2": False,
    "auto_map": {"AutoConfig": "modeling.VILAConfig"},
}
_partial = functools.partial

RANDOM_MODELS = {
    "vila": _partial(
        _vila, kind="llama", projector="mlp_downsample", fields={"image_aspect_ratio": "resize"}, padded=False
    ),
    "nvila": _partial(_vila, kind="qwen2", projector="mlp_downsample", fields=_scaled(-1)),
    "nvila_coarse": _partial(_vila, kind="qwen2", projector="mlp_downsample_2x2_fix", fields=_scaled(0)),
    "nvila_lite": _partial(_vila, kind="qwen2", projector="mlp_downsample_3x3_fix", fields=_REMOTE, padded=False),
}
