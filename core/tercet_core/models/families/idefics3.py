"""Idefics3 and SmolVLM: square tiles through a SigLIP tower, shuffled into fewer and wider tokens for a Llama."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image

from tercet_core.models.blocks import LayerNorm, Linear
from tercet_core.models.checks import check_options
from tercet_core.models.family import VisionFamily
from tercet_core.models.vision import Encoding, Normaliser, Picture, TileEncoder, Tower, fold, patches, stretched_places
from tercet_core.models.weights import Weights


class Idefics3(VisionFamily):
    architectures = ("Idefics3ForConditionalGeneration",)
    tower_weights = r"model\.(vision_model|connector)\."
    body = "model.text_model"

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config, weights.under("model"), processor.image_processor)

    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        images = processor.image_processor
        edges = range(1, images.size["longest_edge"] + 1)
        options = check_options(options, {"do_image_splitting": bool, "size.longest_edge": edges})
        cut = images(
            [[image]],
            do_image_splitting=options.get("do_image_splitting", images.do_image_splitting) and not low_detail,
            size={"longest_edge": options.get("size.longest_edge", edges[-1])},
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_row_col_info=True,
            return_tensors="pt",
        )
        pixels = patches(cut["pixel_values"][0], self.config.vision_config.patch_size)
        return Picture(pixels.numpy(), processor.replace_image_token(cut, 0))


class _Tower:
    def __init__(self, config: Any, weights: Weights, image_processor: Any) -> None:
        vision, own = config.vision_config, weights.under("vision_model")
        self._side = image_processor.max_image_size["longest_edge"] // vision.patch_size
        self._shuffle: int = config.scale_factor
        self._normalise = Normaliser(image_processor, weights.dtype, weights.device)
        self._encoder = TileEncoder(vision, own, vision.num_hidden_layers)
        places = stretched_places(self._side, self._encoder.side)
        self._positions = self._encoder.positions[(places[:, None] * self._encoder.side + places).flatten()]
        self._norm = LayerNorm(own.under("post_layernorm"), vision.hidden_size, vision.layer_norm_eps)
        outputs = {"connector.modality_projection.proj": config.text_config.hidden_size}
        self._project = Linear.load(weights, vision.hidden_size * self._shuffle**2, outputs)

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        x = self._encoder.embed(self._normalise(pictures)).unflatten(0, (-1, self._side**2))
        x = yield from self._encoder(x + self._positions)
        x = fold(self._norm(x).unflatten(1, (self._side, self._side)), self._shuffle)
        return self._project(x.flatten(0, 2))[:, None]
