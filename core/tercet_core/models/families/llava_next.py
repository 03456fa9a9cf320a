"""LLaVA-NeXT: an overview and a grid of tiles through CLIP, with the grid's padding cut away again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image

from tercet_core.models import tiling, vision
from tercet_core.models.blocks import LayerNorm
from tercet_core.models.checks import check_config, check_options
from tercet_core.models.llava import Llava
from tercet_core.models.vision import Encoding, Normaliser, Picture, Projector, TileEncoder, Tower
from tercet_core.models.weights import Weights


class LlavaNext(Llava):
    architectures = ("LlavaNextForConditionalGeneration",)
    tower_kind = "clip_vision_model"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        check_config(config, "config", vision_feature_select_strategy=["default"])

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config, weights.under("model"), processor.image_processor)

    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        check_options(options, {})
        tile, patch = self.config.vision_config.image_size, self.config.vision_config.patch_size
        sizes = [[tile, tile]] if low_detail else self.config.image_grid_pinpoints
        tiles = processor.image_processor(
            [image], image_grid_pinpoints=sizes, do_rescale=False, do_normalize=False, return_tensors="pt"
        )["pixel_values"][0]
        side, grid = tile // patch, tuple[int, ...]()
        if low_detail:
            tiles = tiles[:1]
        else:
            height, width = tiling.closest_size(image, sizes)
            grid = tiling.trimmed_grid(image, height // tile, width // tile, side, lambda size: int(round(size, 7)))
        text = self.placeholders(processor, tiling.trimmed_length(grid, side))
        return Picture(vision.patches(tiles, patch).numpy(), text, grid)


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
        counts = [len(picture.pixels) // side**2 for picture in pictures]
        return tiling.join_trimmed(pictures, x.unflatten(0, (-1, side, side)).split(counts), self._newline)[:, None]
