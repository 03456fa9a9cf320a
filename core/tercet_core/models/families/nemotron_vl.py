"""Nemotron Nano VL V2: InternVL's tiles through a RADIO tower, folded into fewer tokens for a Nemotron-H."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image
from transformers import AutoConfig

from tercet_common.errors import StartError
from tercet_common.vocabulary import load_tokenizer
from tercet_core.models import tiling, vision
from tercet_core.models.blocks import GeluMLP, LayerNorm, Linear
from tercet_core.models.checks import check_config, check_options
from tercet_core.models.families.nemotron_h import NemotronH
from tercet_core.models.family import Processor, VisionFamily, assembled_config
from tercet_core.models.timm_blocks import timm_blocks
from tercet_core.models.vision import Encoding, Normaliser, Picture, RMSNorm, Tower
from tercet_core.models.weights import Weights

# RADIO's config gives its sizes as the name of one of timm's models, and any changes to it as `model_kwargs`.
_MODEL, _SIZES = "vit_huge_patch16_224", {"embed_dim": 1280, "depth": 32, "num_heads": 16}
_SQUARE = 2


class NemotronNanoVL(NemotronH, VisionFamily):
    architectures = ("NemotronH_Nano_VL_V2",)
    renames = ((r"^language_model\.", ""), (r"^vision_model\.radio_model\.", "radio."), *NemotronH.renames)
    tower_weights = r"(radio|mlp1)\."
    body = "model"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        check_config(config, "config", ps_version=["v2"], downsample_ratio=[1 / _SQUARE], sound_config=[None])
        check_config(config.radio, "vision_config", model=[_MODEL], model_norm=[False, None], min_num_patches=[None])
        check_config(config.radio, "vision_config", feature_normalizer_config=[None], vitdet_window_size=[None])
        if unknown := sorted(config.radio.model_kwargs.keys() - _SIZES.keys()):
            raise StartError(f"A vision_config whose model_kwargs has {unknown[0]} is not supported.")

    @staticmethod
    def read_config(folder: Path, stated: dict[str, Any]) -> Any:
        tower = stated["vision_config"] | stated["vision_config"]["args"]
        changes = tower.setdefault("model_kwargs", {})
        radio = SimpleNamespace(**tower | _SIZES | changes)
        text = AutoConfig.for_model(**stated["llm_config"])
        return assembled_config(stated, text, radio=radio, image_token_id=stated["img_context_token_id"])

    def processor(self, folder: Path) -> Any:
        """The image processor is only its settings."""
        stated = {"max_num_tiles": 12, "use_thumbnail": True, "do_rescale": True, "rescale_factor": 1 / 255}
        try:
            stated |= json.loads((folder / "preprocessor_config.json").read_bytes())
            stated |= {"image_mean": stated["norm_mean"], "image_std": stated["norm_std"], "do_normalize": True}
        except (OSError, ValueError, KeyError) as error:
            raise StartError(
                f"{folder} needs a preprocessor_config.json with norm_mean and norm_std: {error}"
            ) from None
        return Processor(load_tokenizer(folder), SimpleNamespace(**stated))

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config, weights, processor.image_processor)

    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        """The pixels are float32, since the checkpoint's own code neither rounds nor clips what it has resized."""
        config, images = self.config, processor.image_processor
        options = check_options(options, {"max_num_tiles": range(1, images.max_num_tiles + 1)})
        tile, most = config.force_image_size, 1 if low_detail else options.get("max_num_tiles", images.max_num_tiles)
        grids = [tiling.closest_grid(image, tile, 1, most)]
        if images.use_thumbnail and grids != [(1, 1)]:
            grids.append((1, 1))
        views = [torch.empty(3, rows * tile, columns * tile) for rows, columns in grids]
        for index, channel in enumerate(image.split()):  # one at a time: a large photo in floats is hundreds of MiB
            whole = vision.channels_of(channel)[None].float()
            for view in views:
                view[index] = F.interpolate(whole, view.shape[1:], mode="bicubic", antialias=True)[0, 0]
        pixels = tiling.cut(views, tile, config.patch_size)
        text = config.img_start_token + self.placeholders(processor, len(pixels) // _SQUARE**2) + config.img_end_token
        return Picture(pixels, text)


class _Tower:
    def __init__(self, config: Any, weights: Weights, image_processor: Any) -> None:
        radio, patch, own = config.radio, config.patch_size, weights.under("radio.model.patch_generator")
        hidden, learned = radio.embed_dim, round(radio.cpe_max_size / patch)
        self._side = side = config.force_image_size // patch
        self._normalise = Normaliser(image_processor, weights.dtype, weights.device)
        weights.skip_all(r"radio\.(input_conditioner\.|summary_idxs)")
        self._embed = Linear.load(own, 3 * patch**2, {"embedder": hidden})
        table = own.take("pos_embed", 1, learned**2, hidden).mT.unflatten(2, (learned, learned))
        self._positions = F.interpolate(table.float(), side, mode="bilinear").flatten(2).mT.to(table.dtype).contiguous()
        # A class token for each model that RADIO learned from, then registers up to a round number.
        count = len({teacher["name"] for teacher in radio.teachers}) if radio.cls_token_per_teacher else 1
        count += radio.register_multiple - count % radio.register_multiple if radio.register_multiple else 0
        self._first = own.take("cls_token.token", count, hidden)
        mlp = partial(GeluMLP, names=("fc1", "fc2"), sizes=(hidden, 4 * hidden, hidden), activation="gelu")
        self._blocks = timm_blocks(weights.under("radio.model"), radio.depth, radio.num_heads, hidden, LayerNorm, mlp)
        own, joined, inner = weights.under("mlp1"), hidden * _SQUARE**2, config.projector_hidden_size
        self._norm = RMSNorm(own.under("0"), joined, 1e-5)
        self._up = Linear.load(own, joined, {"1": inner})
        self._down = Linear.load(own, inner, {"3": config.text_config.hidden_size})

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        x = self._embed(self._normalise(pictures)).unflatten(0, (-1, self._side**2)) + self._positions
        x = yield from vision.run_tiles(self._blocks, torch.cat([self._first.expand(len(x), -1, -1), x], dim=1))
        x = vision.fold(x[:, len(self._first) :].unflatten(1, (self._side, self._side)), _SQUARE).flatten(0, 2)
        return self._down(self._up(self._norm(x)).relu_().square_())[:, None]
