"""The first HyperCLOVAX Vision: small random checkpoints, and their oracle."""

import functools
import itertools
import json
import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.transforms.functional import to_tensor
from transformers.image_processing_utils import select_best_resolution

from tests.support.assembled_models import (
    _SIGLIP,
    Assembled,
    _loaded,
    _never_run,
    _prefixed,
    _siglip,
    _siglip_features,
    _tiles,
    _whole,
    _write_json,
)
from tests.support.models import _PIXELS, _randomise, _save, _text, _tokenizer


class _RegNetBlock(nn.Module):
    """timm's, with the norms and activations that the C-Abstractor gives it."""

    def __init__(self, width):
        super().__init__()
        for name, size, groups in (("conv1", 1, 1), ("conv2", 3, width), ("conv3", 1, 1)):
            conv = nn.Conv2d(width, width, size, padding=size // 2, groups=groups, bias=False)
            self.add_module(name, nn.ModuleDict({"conv": conv, "bn": nn.LayerNorm(width)}))
        gate = {"fc1": nn.Conv2d(width, width // 4, 1), "act": nn.SiLU(), "fc2": nn.Conv2d(width // 4, width, 1)}
        self.se = nn.Sequential(OrderedDict(gate))

    def forward(self, x):
        def normed(layer, y):
            return layer["bn"](layer["conv"](y).movedim(1, 3)).movedim(3, 1)

        y = F.silu(normed(self.conv2, F.silu(normed(self.conv1, x))))
        return F.silu(x + normed(self.conv3, y * self.se(y.mean((2, 3), keepdim=True)).sigmoid()))


class _SeedVision(nn.Module):
    """The parts of the first HyperCLOVAX Vision between its tower and its language model."""

    def __init__(self, tower, hidden, queries):
        super().__init__()
        width, side = tower["hidden_size"], tower["image_size"] // tower["patch_size"]
        first, second = (
            nn.Sequential(OrderedDict((f"b{i}", _RegNetBlock(width)) for i in (1, 2, 3))) for _ in range(2)
        )
        self.mm_projector = nn.Module()
        self.mm_projector.pos_emb = nn.Parameter(torch.empty(1, side**2, width))
        self.mm_projector.net = nn.Sequential(first, nn.AdaptiveAvgPool2d(math.isqrt(queries)), second)
        self.mm_projector.readout = nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, hidden))
        self.image_newline = nn.Parameter(torch.empty(hidden))

    def forward(self, tiles):
        own = self.mm_projector
        return own.readout(own.net(tiles + own.pos_emb.mT.view(tiles.shape[1:])).movedim(1, 3)).movedim(3, 1)


def _hyperclovax_seed(folder, first_revision=False, tower=(), queries=9, **changes):
    """naver-hyperclovax/HyperCLOVAX-SEED-Vision-Instruct-3B. An image is an overview and up to four tiles."""
    tokenizer = _tokenizer("<|dummy3|>", image="<|dummy3|>")
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**_text(tokenizer, tie_word_embeddings=True, **changes)))
    _save(model, tokenizer, folder)
    weights = _prefixed("language_model.", load_file(folder / "model.safetensors"))
    tower = _SIGLIP | dict(tower)
    weights |= _prefixed("vision_model.vision_model.", _siglip(tower).state_dict())
    weights |= _randomise(_SeedVision(tower, model.config.hidden_size, queries)).state_dict()
    (folder / "model.safetensors").unlink()
    (folder / "generation_config.json").unlink()
    save_file(weights, folder / "model.safetensors")
    names = ["text_config", "image_token_id", "num_queries_vis_abstractor_image"]
    if first_revision:
        names = ["language_config", "img_start_id", "num_queries_vis_abstractor"]
    values = [model.config.to_dict(), tokenizer.convert_tokens_to_ids("<|dummy3|>"), queries]
    config = dict(zip(names, values, strict=True))
    config |= {
        "architectures": ["HCXVisionForCausalLM"],
        "model_type": "hyperclovax_vlm",
        "auto_map": {"AutoConfig": _never_run(folder, "configuration_hyperclovax.HCXVisionConfig")},
        "vision_config": tower | {"auto_map": {}},
        "anyres": True,
        "unpad": True,
        "max_num_grids": 4,
        "use_1x1_grid": not first_revision,
        "use_nth_layer": -2,
        "mm_projector_type": "cabstractor",
        "proj_pos_emb": True,
        "proj_prenorm": False,
    }
    edge = tower["image_size"]
    images = _PIXELS | {"size": {"shortest_edge": edge}, "crop_size": {"height": edge, "width": edge}, "resample": 2}
    images |= {"image_processor_type": "HCXImageProcessor", "pad_to_square": not first_revision}
    images["auto_map"] = {"AutoImageProcessor": _never_run(folder, "image_processing_hyperclovax.HCXImageProcessor")}
    _write_json(folder, config=config, preprocessor_config=images)


class HyperClovaXSeed(Assembled):
    marker = "<|dummy3|>"

    def __init__(self, folder):
        stated, weights = json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")
        text = hf.LlamaConfig.from_dict(stated.get("text_config") or stated["language_config"])
        model = _loaded(hf.LlamaForCausalLM, text, weights, "language_model.")
        super().__init__(folder, hf.PreTrainedTokenizerFast.from_pretrained(folder), model)
        tower = stated["vision_config"]
        self.tower = _loaded(hf.SiglipVisionModel, hf.AutoConfig.for_model(**tower), weights, "vision_model.")
        queries = stated.get("num_queries_vis_abstractor_image") or stated["num_queries_vis_abstractor"]
        self.between = _SeedVision(tower, text.hidden_size, queries)
        assert not self.between.load_state_dict(weights, strict=False).missing_keys
        self.keeps_shape = json.loads((folder / "preprocessor_config.json").read_bytes())["pad_to_square"]

    def embed(self, image):
        (width, height), edge = image.size, self.tower.config.image_size
        overview = (math.ceil(width / height * edge), edge)
        if width > height:
            overview = (edge, math.ceil(height / width * edge))
        grids = [grid for grid in itertools.product(range(1, 5), repeat=2) if math.prod(grid) <= 4]
        sizes = [(edge * rows, edge * columns) for rows, columns in grids[not self.config["use_1x1_grid"] :]]
        tall, wide = select_best_resolution((height, width), sizes)
        fitted = (min(math.ceil(width * (tall / height)), wide), tall)
        if wide / width < tall / height:
            fitted = (wide, min(math.ceil(height * (wide / width)), tall))
        tiles = [self._padded(image, overview if self.keeps_shape else (edge, edge), edge, edge)]
        tiles += _tiles(self._padded(image, fitted, wide, tall), edge)
        features = self.between(_siglip_features(self.tower, tiles))
        grid = _whole(features[1:], wide // edge).movedim(0, 2)
        rows, columns = grid.shape[:2]
        if width / height > columns / rows:
            padding = (rows - int(height * (columns / width))) // 2
            grid = grid[padding : rows - padding]
        else:
            padding = (columns - int(width * (rows / height))) // 2
            grid = grid[:, padding : columns - padding]
        lines = [part for row in grid for part in (row, self.between.image_newline[None])]
        return [torch.cat([features[0].flatten(1).T, *lines])]

    @staticmethod
    def _padded(image, size, width, height):
        canvas = torch.tensor([int(255 * mean) / 255 for mean in _PIXELS["image_mean"]]).repeat(width, height, 1)
        canvas, left, top = canvas.permute(2, 1, 0), (width - size[0]) // 2, (height - size[1]) // 2
        canvas[:, top : top + size[1], left : left + size[0]] = to_tensor(image.resize(size, Image.BILINEAR))
        return canvas


RANDOM_MODELS = {
    "hyperclovax_seed": _hyperclovax_seed,
    "hyperclovax_seed_first": functools.partial(_hyperclovax_seed, first_revision=True),
}
