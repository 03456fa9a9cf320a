"""Mistral 3: an image at its own size through Pixtral's tower, with squares of patches merged for a Mistral."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from tercet_core.devices import upload
from tercet_core.kernels.rotary import Turn
from tercet_core.models import vision
from tercet_core.models.blocks import Linear
from tercet_core.models.checks import check_options
from tercet_core.models.llava import Llava
from tercet_core.models.rope import default_frequencies
from tercet_core.models.vision import Encoding, GatedVisionMLP, Normaliser, Picture, RMSNorm, Tower, VisionBlock
from tercet_core.models.weights import Weights

_EPS = 1e-5
_LOW_DETAIL_TOKENS = 16  # along the longer side


class Mistral3(Llava):
    architectures = ("Mistral3ForConditionalGeneration",)
    tower_kind = "pixtral"

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config, weights.under("model"), processor.image_processor)

    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        images, patch = processor.image_processor, self.config.vision_config.patch_size
        square, edge = patch * self.config.spatial_merge_size, images.size["longest_edge"]
        edge = check_options(options, {"size.longest_edge": range(1, edge + 1)}).get("size.longest_edge", edge)
        if low_detail:
            edge = min(edge, _LOW_DETAIL_TOKENS * square)
        if min(image.size) / (max(image.size) / edge) < 1:
            raise ValueError(f"it is less than a pixel across once it is {edge} long")
        pixels = images(
            [image],
            size={"longest_edge": edge},
            patch_size=square,
            do_rescale=False,
            do_normalize=False,
            return_tensors="pt",
        )["pixel_values"]
        rows, columns = (side // square for side in pixels.shape[2:])
        lines = processor.image_break_token.join([self.placeholders(processor, columns)] * rows)
        return Picture(vision.patches(pixels, patch).numpy(), lines + processor.image_end_token, (rows, columns))


class _Tower:
    def __init__(self, config: Any, weights: Weights, image_processor: Any) -> None:
        pixtral, own = config.vision_config, weights.under("vision_tower")
        hidden, patch = pixtral.hidden_size, pixtral.patch_size
        self._merge: int = config.spatial_merge_size
        self._normalise = Normaliser(image_processor, weights.dtype, weights.device)
        self._embed = Linear(own.take("patch_conv.weight", hidden, 3, patch, patch).flatten(1))
        self._first_norm = RMSNorm(own.under("ln_pre"), hidden, _EPS)
        # Rows take the even frequencies, and columns the odd ones.
        frequencies = default_frequencies(pixtral.rope_parameters["rope_theta"], pixtral.head_dim)
        self._frequencies = frequencies.view(-1, 2).T.contiguous().to(weights.device)
        depth = vision.blocks_run(pixtral, config.vision_feature_layer)
        self._blocks = vision.first_blocks(pixtral, own.under("transformer.layers"), depth, _block)
        projector = weights.under("multi_modal_projector")
        self._last_norm = RMSNorm(projector.under("norm"), hidden, config.text_config.rms_norm_eps)
        self._join = Linear.load(projector, hidden * self._merge**2, {"patch_merger.merging_layer": hidden})
        self._project = vision.Projector(config, projector)

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        merge, lengths = self._merge, [len(picture.pixels) for picture in pictures]
        x = self._first_norm(self._embed(self._normalise(pictures)))
        places = [np.indices(np.multiply(picture.grid, merge).tolist()).reshape(2, -1).T for picture in pictures]
        turn = Turn.of((upload(np.concatenate(places), x.device)[:, :, None] * self._frequencies).flatten(1))
        for block in self._blocks:
            x = yield from block(x, lengths, turn)
        squares = []
        for picture, own in zip(pictures, self._last_norm(x).split(lengths), strict=True):
            rows, columns = picture.grid
            squares.append(own.view(rows, merge, columns, merge, -1).permute(0, 2, 4, 1, 3).reshape(rows * columns, -1))
        return self._project(self._join(torch.cat(squares)))[:, None]


def _block(config: Any, weights: Weights) -> VisionBlock:
    hidden, attention = config.hidden_size, weights.under("attention")
    return VisionBlock(
        config.num_attention_heads,
        RMSNorm(weights.under("attention_norm"), hidden, _EPS),
        Linear.load(attention, hidden, dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden)),
        Linear.load(attention, hidden, {"o_proj": hidden}),
        RMSNorm(weights.under("ffn_norm"), hidden, _EPS),
        GatedVisionMLP(weights.under("feed_forward"), hidden, config.intermediate_size, config.hidden_act, bias=False),
    )
