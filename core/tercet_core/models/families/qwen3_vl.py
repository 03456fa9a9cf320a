"""Qwen3-VL: images at their own size, placed on three rotary axes, with further planes from inside the tower."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from tercet_core.batch import AXES
from tercet_core.kernels.rotary import Turn
from tercet_core.models.blocks import GeluMLP, LayerNorm, Linear, default_frequencies
from tercet_core.models.decoder import Decoder, heads_of
from tercet_core.models.family import VisionFamily, check_options
from tercet_core.models.vision import Encoding, Normaliser, Picture, Tower, VisionBlock
from tercet_core.models.weights import Weights
from tercet_proto import workers_pb2 as pb

_MLP = ("linear_fc1", "linear_fc2")
_EPS = 1e-6


class Qwen3VL(VisionFamily):
    architectures = ("Qwen3VLForConditionalGeneration",)
    tower_weights = r"model\.visual\."

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.planes = 1 + len(config.vision_config.deepstack_visual_indexes)

    def decoder(self, weights: Weights) -> Decoder:
        # Frequencies take the axes in turn, until the rows' and the columns' sections are used up.
        axes = torch.zeros(heads_of(self.text).size // 2, dtype=torch.int64)
        for axis, section in enumerate(self.text.rope_parameters.get("mrope_section", [24, 20, 20])):
            axes[axis : AXES * section : AXES] = axis
        return Decoder(self.text, weights, "model.language_model", self.config.tie_word_embeddings, True, axes)

    def positions(self, length: int, images: Sequence[pb.ImageLayout]) -> np.ndarray:
        positions = np.tile(np.arange(length, dtype=np.int32), (AXES, 1))
        for image in images:
            first = positions[0, image.start]
            positions[:, image.start : image.end] = first + np.indices(image.grid).reshape(AXES, -1)
            positions[:, image.end :] = first + max(image.grid) + np.arange(length - image.end)
        return positions

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config.vision_config, weights.under("model.visual"), processor.image_processor)

    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        images = processor.image_processor
        least, most = images.size["shortest_edge"], images.size["longest_edge"]
        names = ("min_pixels", "max_pixels", "size.shortest_edge", "size.longest_edge")
        options = check_options(options, dict.fromkeys(names, range(1, most + 1)))
        most = least if low_detail else options.get("max_pixels", options.get("size.longest_edge", most))
        least = min(options.get("min_pixels", options.get("size.shortest_edge", least)), most)
        cut = images(
            [image],
            size={"shortest_edge": least, "longest_edge": most},
            temporal_patch_size=1,  # a still image fills every frame of a patch, so the tower sums the frames' weights
            do_rescale=False,
            do_normalize=False,
            return_tensors="pt",
        )
        frames, rows, columns = cut["image_grid_thw"][0].tolist()
        grid = (frames, rows // images.merge_size, columns // images.merge_size)
        return Picture(cut["pixel_values"].unflatten(1, (3, -1)).numpy(), processor.replace_image_token(cut, 0), grid)


class _Merger:
    """Joins each square of neighbouring patches into one token."""

    def __init__(self, config: Any, weights: Weights, norm_after_joining: bool) -> None:
        self._joined = config.hidden_size * config.spatial_merge_size**2
        self._normed = self._joined if norm_after_joining else config.hidden_size
        self._norm = LayerNorm(weights.under("norm"), self._normed, _EPS)
        self._mlp = GeluMLP(weights, _MLP, (self._joined, self._joined, config.out_hidden_size), "gelu")

    def __call__(self, x: Tensor) -> Tensor:
        return self._mlp.down(self._mlp.inner(self._norm(x.view(-1, self._normed)).view(-1, self._joined)))


class _Tower:
    def __init__(self, config: Any, weights: Weights, image_processor: Any) -> None:
        hidden, patch, side = config.hidden_size, config.patch_size, int(config.num_position_embeddings**0.5)
        self._merge: int = config.spatial_merge_size
        self._normalise = Normaliser(image_processor, weights.dtype, weights.device)
        kernel = weights.take("patch_embed.proj.weight", hidden, 3, config.temporal_patch_size, patch, patch)
        self._embed = Linear(kernel.sum(2).flatten(1), weights.take("patch_embed.proj.bias", hidden))
        table = weights.take("pos_embed.weight", side**2, hidden)
        self._positions = table.view(1, side, side, hidden).permute(0, 3, 1, 2)
        frequencies = default_frequencies(config.rope_parameters["rope_theta"], hidden // config.num_heads // 2)
        self._frequencies = frequencies.to(weights.device)
        self._blocks = [_block(config, weights.under(f"blocks.{i}")) for i in range(config.depth)]
        self._merger = _Merger(config, weights.under("merger"), norm_after_joining=False)
        self._taps = {
            depth: _Merger(config, weights.under(f"deepstack_merger_list.{i}"), norm_after_joining=True)
            for i, depth in enumerate(config.deepstack_visual_indexes)
        }

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        learned, places = zip(*(self._place(*picture.grid[1:]) for picture in pictures), strict=True)
        x = self._embed(self._normalise(pictures)) + torch.cat(learned)
        turn = Turn.of((torch.cat(places)[:, :, None] * self._frequencies).flatten(1))
        lengths, planes = [len(picture.pixels) for picture in pictures], []
        for depth, block in enumerate(self._blocks):
            x = yield from block(x, lengths, turn)
            if depth in self._taps:
                planes.append(self._taps[depth](x))
        return torch.stack([self._merger(x), *planes], dim=1)

    def _place(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """Each patch's learned position, and its row and column. Patches come square by square."""
        merge, size = self._merge, (rows * self._merge, columns * self._merge)
        learned = F.interpolate(self._positions, size, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        places = torch.cartesian_prod(*(torch.arange(side, device=learned.device) for side in size))
        learned, places = (
            part.reshape(rows, merge, columns, merge, -1).transpose(1, 2).flatten(0, 3) for part in (learned, places)
        )
        return learned, places


def _block(config: Any, weights: Weights) -> VisionBlock:
    hidden = config.hidden_size
    return VisionBlock(
        config.num_heads,
        LayerNorm(weights.under("norm1"), hidden, _EPS),
        Linear.load(weights, hidden, {"attn.qkv": 3 * hidden}, bias=True),
        Linear.load(weights, hidden, {"attn.proj": hidden}, bias=True),
        LayerNorm(weights.under("norm2"), hidden, _EPS),
        GeluMLP(weights.under("mlp"), _MLP, (hidden, config.intermediate_size, hidden), config.hidden_act),
    )
