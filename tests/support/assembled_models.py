"""Small random checkpoints of the models that transformers has no class for, in their published layouts.

Their oracles put transformers' language models and towers together as the publishers' code does, in plain torch. They
share no code with Tercet's towers.
"""

import functools
import importlib
import io
import itertools
import json
import math
import shutil
from collections import OrderedDict

import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.transforms.functional import InterpolationMode, normalize, resize, to_tensor
from transformers.image_processing_utils import select_best_resolution

from tests.support.models import _PIXELS, _randomise, _save, _text, _tokenizer, model_folder
from tests.support.oracle import Oracle

_SIGLIP = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 3, "num_attention_heads": 2}
_SIGLIP |= {"model_type": "siglip_vision_model", "image_size": 42, "patch_size": 8}  # 5 patches, and 2 pixels over
_STRINGS_ONLY = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Assembled(Oracle):
    marker = "<image>"

    def __init__(self, folder, tokenizer, model):
        self.config = json.loads((folder / "config.json").read_bytes())
        self.processor, self.encodes_text = True, False
        self._use(tokenizer, model)

    def embed(self, image, **options):
        """What an image becomes in a prompt: texts, and [tokens, hidden] tensors."""
        raise NotImplementedError

    @torch.no_grad()
    def parts(self, file, options):
        return self.embed(Image.open(io.BytesIO(file)).convert("RGB"), **options)

    @torch.no_grad()
    def inputs(self, request):
        if not request.HasField("chat"):
            return super().inputs(request)
        messages, tensors, options = [], [], json.loads(request.chat.image_options_json or "{}")
        for message in request.chat.messages:
            parts = []
            for part in message.content:
                parts += self.parts(part.image.data, options) if part.HasField("image") else [part.text]
            tensors += [part for part in parts if torch.is_tensor(part)]
            content = "".join(self.marker if torch.is_tensor(part) else part for part in parts)
            messages.append({"role": message.role, "content": content})
        first, *rest = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split(
            self.marker
        )
        rows = [self.embed_text(first)]
        for tensor, text in zip(tensors, rest, strict=True):
            rows += [tensor, self.embed_text(text)]
        rows = torch.cat(rows)[None]
        return {"input_ids": torch.zeros(rows.shape[:2], dtype=torch.int64), "inputs_embeds": rows}

    def _run(self, inputs, **options):
        """The prompt's rows replace the first embeddings that are looked up. Nemotron-H's `generate` takes no rows."""
        inputs = dict(inputs)
        waiting = [inputs.pop("inputs_embeds")] if "inputs_embeds" in inputs else []

        def replace(table, ids, rows):
            return waiting.pop().expand_as(rows).clone() if waiting else rows

        with self.model.get_input_embeddings().register_forward_hook(replace):
            return super()._run(inputs, **options)

    def embed_text(self, text):
        return self.model.get_input_embeddings()(torch.tensor(self.tokenizer.encode(text), dtype=torch.int64))


def _closest_grid(image, tile, least, most):
    """Columns and rows. Of grids that are as near in shape, a larger one wins if the image covers half of it."""
    grids = [grid for grid in itertools.product(range(1, most + 1), repeat=2) if least <= math.prod(grid) <= most]
    errors = {grid: abs(image.width / image.height - grid[0] / grid[1]) for grid in sorted(grids, key=math.prod)}
    near = [grid for grid in errors if errors[grid] == min(errors.values())]
    return [near[0], *(grid for grid in near if image.width * image.height > tile**2 * math.prod(grid) / 2)][-1]


def _tiles(pixels, tile):
    """[channels, height, width], row by row."""
    return [piece for row in pixels.split(tile, 1) for piece in row.split(tile, 2)]


def _whole(tiles, columns):
    return torch.cat([torch.cat(list(row), 2) for row in tiles.split(columns)], 1)


def _siglip_features(tower, tiles):
    """[tiles, channels, side, side], from before the last block."""
    pixels = normalize(torch.stack(tiles), _PIXELS["image_mean"], _PIXELS["image_std"])
    return tower(pixels, output_hidden_states=True).hidden_states[-2].mT.unflatten(2, (5, 5))


def _siglip():
    return _randomise(hf.SiglipVisionModel(hf.AutoConfig.for_model(**_SIGLIP))).eval()


def _prefixed(prefix, weights):
    return {prefix + name.removeprefix("vision_model."): weight.contiguous() for name, weight in weights.items()}


def _write_json(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def _never_run(folder, target):
    (folder / f"{target.split('.')[0]}.py").write_text("raise SystemExit('Code from the checkpoint was run.')\n")
    return target


def _vila_projector(config):
    """Its first layer, which has no weights, joins neighbouring patches."""
    width = 32 * (len(config["s2_scales"].split(",")) if config.get("dynamic_s2") else 1)
    if "3x3" in config["mm_projector_cfg"]["mm_projector_type"]:
        start = [nn.LayerNorm(9 * width), nn.Linear(9 * width, 3 * width), nn.GELU()]
        start += [nn.LayerNorm(3 * width), nn.Linear(3 * width, 96)]
    else:
        start = [nn.LayerNorm(4 * width), nn.Linear(4 * width, 96)]
    return _randomise(nn.Sequential(nn.Identity(), *start, nn.GELU(), nn.Linear(96, 96)))


def _vila(folder, kind, projector, padded=True, **fields):
    """Efficient-Large-Model's. Their language models are not `padded`, and so have no row for the image marker."""
    tokenizer = _tokenizer()
    tokenizer.chat_template = _STRINGS_ONLY
    text = _text(tokenizer, bos_token_id=tokenizer.pad_token_id, **({} if padded else {"vocab_size": len(tokenizer)}))
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **text))
    _save(model, tokenizer, folder / "llm")
    config = {
        "architectures": ["LlavaLlamaModel"],
        "model_type": "llava_llama",
        "llm_cfg": model.config.to_dict(),
        "vision_tower_cfg": _SIGLIP,
        "mm_projector_cfg": {"model_type": "v2l_projector", "mm_projector_type": projector},
        "mm_vision_select_feature": "cls_patch",
        "mm_vision_select_layer": -2,
        "chat_template": None,
        "s2": False,
        "s2_scales": "42,84,126",
    } | fields
    if "auto_map" in config:
        _never_run(folder, config["auto_map"]["AutoConfig"])
    _write_json(folder, config=config)
    images = _PIXELS | {"image_processor_type": "SiglipImageProcessor", "size": {"height": 42, "width": 42}}
    _write_json(folder / "vision_tower", config=_SIGLIP, preprocessor_config=images)
    save_file(_prefixed("vision_model.", _siglip().state_dict()), folder / "vision_tower" / "model.safetensors")
    _write_json(folder / "mm_projector", config=config["mm_projector_cfg"])
    save_file(_prefixed("layers.", _vila_projector(config).state_dict()), folder / "mm_projector" / "model.safetensors")


class _Vila(Assembled):
    def __init__(self, folder):
        model = hf.AutoModelForCausalLM.from_pretrained(folder / "llm")
        super().__init__(folder, hf.AutoTokenizer.from_pretrained(folder / "llm"), model)
        self.tower = hf.SiglipVisionModel.from_pretrained(folder / "vision_tower")
        self.projector = nn.ModuleDict({"layers": _vila_projector(self.config)})
        self.projector.load_state_dict(load_file(folder / "mm_projector" / "model.safetensors"))

    def embed(self, image, max_tiles=12, tiled=True):
        """VILA's code does not tile the images of a prompt that has several."""
        kind, end = self.config["image_aspect_ratio"], self.embed_text("\n")

        def features(columns, rows):
            return _siglip_features(self.tower, _tiles(to_tensor(image.resize((42 * columns, 42 * rows))), 42))

        if kind == "resize" or not tiled:
            tile = features(1, 1).repeat(1, 3 if kind == "dynamic_s2" else 1, 1, 1)
            return [torch.cat([self._project(tile)[0].flatten(1).T, end])]
        if kind == "dynamic":
            tiles = features(*_closest_grid(image, 42, 1, max_tiles))
            tiles = torch.cat([tiles, features(1, 1)]) if len(tiles) > 1 else tiles
            return [part for tile in self._project(tiles) for part in (torch.cat([tile.flatten(1).T, end]), "\n")]
        grids = [(1, 1), (2, 2), _closest_grid(image, 42, 9, max_tiles)]
        scales = [_whole(features(*grid), grid[0]) for grid in grids]
        size = scales[self.config["s2_resize_output_to_scale_idx"]].shape[1:]
        joined = torch.cat([F.interpolate(scale[None], size, mode="area")[0] for scale in scales])
        return [torch.cat([_whole(self._project(torch.stack(_tiles(joined, 5))), size[1] // 5).flatten(1).T, end])]

    def _project(self, tiles):
        square = 3 if "3x3" in self.config["mm_projector_cfg"]["mm_projector_type"] else 2
        tiles = F.pad(tiles, (0, 1, 0, 1))  # from 5 patches to 6
        joined = torch.cat([tiles[:, :, i::square, j::square] for i in range(square) for j in range(square)], 1)
        return self.projector["layers"](joined.movedim(1, 3)).movedim(3, 1)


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

    def __init__(self):
        super().__init__()
        first, second = (nn.Sequential(OrderedDict((f"b{i}", _RegNetBlock(32)) for i in (1, 2, 3))) for _ in range(2))
        self.mm_projector = nn.Module()
        self.mm_projector.pos_emb = nn.Parameter(torch.empty(1, 25, 32))
        self.mm_projector.net = nn.Sequential(first, nn.AdaptiveAvgPool2d(3), second)
        self.mm_projector.readout = nn.Sequential(nn.Linear(32, 96), nn.SiLU(), nn.Linear(96, 96))
        self.image_newline = nn.Parameter(torch.empty(96))

    def forward(self, tiles):
        own = self.mm_projector
        return own.readout(own.net(tiles + own.pos_emb.mT.unflatten(2, (5, 5))).movedim(1, 3)).movedim(3, 1)


def _hyperclovax_seed(folder, first_revision=False):
    """naver-hyperclovax/HyperCLOVAX-SEED-Vision-Instruct-3B. An image is an overview and up to four tiles."""
    tokenizer = _tokenizer("<|dummy3|>", image="<|dummy3|>")
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**_text(tokenizer, tie_word_embeddings=True)))
    _save(model, tokenizer, folder)
    weights = _prefixed("language_model.", load_file(folder / "model.safetensors"))
    weights |= _prefixed("vision_model.vision_model.", _siglip().state_dict()) | _randomise(_SeedVision()).state_dict()
    (folder / "model.safetensors").unlink()
    (folder / "generation_config.json").unlink()
    save_file(weights, folder / "model.safetensors")
    names = ["text_config", "image_token_id", "num_queries_vis_abstractor_image"]
    if first_revision:
        names = ["language_config", "img_start_id", "num_queries_vis_abstractor"]
    config = dict(zip(names, [model.config.to_dict(), tokenizer.convert_tokens_to_ids("<|dummy3|>"), 9], strict=True))
    config |= {
        "architectures": ["HCXVisionForCausalLM"],
        "model_type": "hyperclovax_vlm",
        "auto_map": {"AutoConfig": _never_run(folder, "configuration_hyperclovax.HCXVisionConfig")},
        "vision_config": _SIGLIP | {"auto_map": {}},
        "anyres": True,
        "unpad": True,
        "max_num_grids": 4,
        "use_1x1_grid": not first_revision,
        "use_nth_layer": -2,
        "mm_projector_type": "cabstractor",
        "proj_pos_emb": True,
        "proj_prenorm": False,
    }
    images = _PIXELS | {"size": {"shortest_edge": 42}, "crop_size": {"height": 42, "width": 42}, "resample": 2}
    images |= {"image_processor_type": "HCXImageProcessor", "pad_to_square": not first_revision}
    images["auto_map"] = {"AutoImageProcessor": _never_run(folder, "image_processing_hyperclovax.HCXImageProcessor")}
    _write_json(folder, config=config, preprocessor_config=images)


def _loaded(kind, config, weights, prefix):
    own = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    model, report = kind.from_pretrained(None, config=config, state_dict=own, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model


class _HyperClovaXSeed(Assembled):
    marker = "<|dummy3|>"

    def __init__(self, folder):
        stated, weights = json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")
        text = hf.LlamaConfig.from_dict(stated.get("text_config") or stated["language_config"])
        model = _loaded(hf.LlamaForCausalLM, text, weights, "language_model.")
        super().__init__(folder, hf.PreTrainedTokenizerFast.from_pretrained(folder), model)
        self.tower = _loaded(hf.SiglipVisionModel, hf.AutoConfig.for_model(**_SIGLIP), weights, "vision_model.")
        self.between = _SeedVision()
        assert not self.between.load_state_dict(weights, strict=False).missing_keys
        self.keeps_shape = json.loads((folder / "preprocessor_config.json").read_bytes())["pad_to_square"]

    def embed(self, image):
        width, height = image.size
        overview = (42, math.ceil(height / width * 42)) if width > height else (math.ceil(width / height * 42), 42)
        grids = [grid for grid in itertools.product(range(1, 5), repeat=2) if math.prod(grid) <= 4]
        sizes = [(42 * rows, 42 * columns) for rows, columns in grids[not self.config["use_1x1_grid"] :]]
        tall, wide = select_best_resolution((height, width), sizes)
        fitted = (min(math.ceil(width * (tall / height)), wide), tall)
        if wide / width < tall / height:
            fitted = (wide, min(math.ceil(height * (wide / width)), tall))
        tiles = [self._padded(image, overview if self.keeps_shape else (42, 42), 42, 42)]
        tiles += _tiles(self._padded(image, fitted, wide, tall), 42)
        features = self.between(_siglip_features(self.tower, tiles))
        grid = _whole(features[1:], wide // 42).movedim(0, 2)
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


class _NemotronVL(Assembled):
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


@functools.cache
def oracle(name):
    kinds = {"vila": _Vila, "nvila": _Vila, "hyperclovax": _HyperClovaXSeed, "nemotron": _NemotronVL}
    return kinds[name.split("_")[0]](model_folder(name))


_SCALED = {"dynamic_s2": True, "image_aspect_ratio": "dynamic_s2"}
_REMOTE = {
    "architectures": ["VILAForCausalLM"],
    "model_type": "vila",
    "auto_map": {"AutoConfig": "modeling.VILAConfig"},
}
_partial = functools.partial

RANDOM_MODELS = {
    "vila": _partial(_vila, kind="llama", projector="mlp_downsample", padded=False, image_aspect_ratio="resize"),
    "nvila": _partial(_vila, kind="qwen2", projector="mlp_downsample", s2_resize_output_to_scale_idx=-1, **_SCALED),
    "nvila_coarse": _partial(
        _vila, kind="qwen2", projector="mlp_downsample_2x2_fix", s2_resize_output_to_scale_idx=0, **_SCALED
    ),
    "nvila_lite": _partial(
        _vila, kind="qwen2", projector="mlp_downsample_3x3_fix", padded=False, image_aspect_ratio="dynamic", **_REMOTE
    ),
    "hyperclovax_seed": _hyperclovax_seed,
    "hyperclovax_seed_first": _partial(_hyperclovax_seed, first_revision=True),
    "nemotron_vl": _nemotron_vl,
}
