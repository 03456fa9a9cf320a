"""LLaVA-NeXT: an overview and a grid of tiles through CLIP, with the grid's padding cut away again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image
from transformers.image_processing_utils import select_best_resolution

from tercet_common.errors import StartError
from tercet_core.models import llava, vision
from tercet_core.models.blocks import LayerNorm
from tercet_core.models.family import VisionFamily, check_options
from tercet_core.models.vision import Encoding, Normaliser, Picture, Projector, TileEncoder, Tower
from tercet_core.models.weights import Weights


class LlavaNext(VisionFamily):
    architectures = ("LlavaNextForConditionalGeneration",)
    renames = llava.RENAMES
    tower_weights = llava.TOWER_WEIGHTS

    def __init__(self, config: Any) -> None:
        self.traits = llava.TEXT_TRAITS[llava.check_kind(config, "text_config", *llava.TEXT_TRAITS)]
        llava.check_kind(config, "vision_config", "clip_vision_model")
        if (strategy := config.vision_feature_select_strategy) != "default":
            raise StartError(f"The vision_feature_select_strategy {strategy!r} is not supported; 'default' is.")
        super().__init__(config)

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config, weights.under("model"), processor.image_processor)

    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        """The grid is the rows and columns of tiles, then the rows and columns of patches cut from each edge."""
        check_options(options, {})
        tile, patch = self.config.vision_config.image_size, self.config.vision_config.patch_size
        sizes = [[tile, tile]] if low_detail else self.config.image_grid_pinpoints
        tiles = processor.image_processor(
            [image], image_grid_pinpoints=sizes, do_rescale=False, do_normalize=False, return_tensors="pt"
        )["pixel_values"][0]
        side = tile // patch
        if low_detail:  # the overview, and one empty row
            return Picture(vision.patches(tiles[:1], patch).numpy(), self.placeholders(processor, side**2 + 1))
        height, width = (size // tile * side for size in select_best_resolution((image.height, image.width), sizes))
        top = left = 0
        if image.width / image.height > width / height:
            top = (height - int(round(image.height * (width / image.width), 7))) // 2
        else:
            left = (width - int(round(image.width * (height / image.height), 7))) // 2
        text = self.placeholders(processor, side**2 + (height - 2 * top) * (width - 2 * left + 1))
        return Picture(vision.patches(tiles, patch).numpy(), text, (height // side, width // side, top, left))


class _Tower:
    def __init__(self, config: Any, weights: Weights, image_processor: Any) -> None:
        clip, own = config.vision_config, weights.under("vision_tower")
        self._normalise = Normaliser(image_processor, weights.dtype, weights.device)
        self._encoder = TileEncoder(clip, own, vision.blocks_run(clip, config.vision_feature_layer), class_token=True)
        self._class = own.take("embeddings.class_embedding", clip.hidden_size)
        self._norm = LayerNorm(own.under("pre_layrnorm"), clip.hidden_size, clip.layer_norm_eps)
        own.skip("post_layernorm.weight", "post_layernorm.bias")
        self._project = Projector(config, weights.under("multi_modal_projector"))
        self._newline = weights.take("image_newline", config.text_config.hidden_size)

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        side = self._encoder.side
        x = self._encoder.embed(self._normalise(pictures)).unflatten(0, (-1, side**2))
        x = torch.cat([self._class.expand(len(x), 1, -1), x], dim=1) + self._encoder.positions
        x = yield from self._encoder(self._norm(x))
        x = self._project(x[:, 1:].flatten(0, 1).contiguous())
        parts = []
        for picture, own in zip(pictures, x.split([len(picture.pixels) for picture in pictures]), strict=True):
            rest = self._newline[None]
            if picture.grid:
                rows, columns, top, left = picture.grid
                grid = vision.join_tiles(own[side**2 :].unflatten(0, (-1, side, side)), rows, columns)
                rest = vision.end_rows(grid[top : rows * side - top, left : columns * side - left], self._newline)
            parts += [own[: side**2], rest]
        return torch.cat(parts)[:, None]
