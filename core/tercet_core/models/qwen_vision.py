"""What Qwen's vision models share: an image at its own size, in squares of patches that each become one token."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from tercet_core.batch import AXES
from tercet_core.devices import upload
from tercet_core.kernels.rotary import Turn
from tercet_core.models.blocks import GeluMLP, Linear
from tercet_core.models.family import VisionFamily, check_options
from tercet_core.models.rope import default_frequencies
from tercet_core.models.vision import GatedVisionMLP, Normaliser, Picture, VisionBlock
from tercet_core.models.weights import Weights
from tercet_proto import workers_pb2 as pb

EPS = 1e-6


class WholeImageFamily(VisionFamily):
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
        rows, columns = (side // images.merge_size for side in cut["image_grid_thw"][0, 1:].tolist())
        pixels = cut["pixel_values"].unflatten(1, (3, -1)).numpy()
        return Picture(pixels, self.placeholders(processor, rows * columns), (1, rows, columns))


class GridFamily(WholeImageFamily):
    """The language model places an image's tokens by frame, row and column."""

    tower_weights = r"model\.visual\."

    def positions(self, length: int, images: Sequence[pb.ImageLayout]) -> np.ndarray:
        positions = np.tile(np.arange(length, dtype=np.int32), (AXES, 1))
        for image in images:
            first = positions[0, image.start]
            positions[:, image.start : image.end] = first + np.indices(image.grid).reshape(AXES, -1)
            positions[:, image.end :] = first + max(image.grid) + np.arange(length - image.end)
        return positions


class Patches:
    """The start of a tower. Patches come square by square."""

    def __init__(self, config: Any, weights: Weights, image_processor: Any, hidden: int, bias: bool = False) -> None:
        patch, self._merge = config.patch_size, config.spatial_merge_size
        self._normalise = Normaliser(image_processor, weights.dtype, weights.device)
        kernel = weights.take("patch_embed.proj.weight", hidden, 3, config.temporal_patch_size, patch, patch)
        self._embed = Linear(kernel.sum(2).flatten(1), weights.take("patch_embed.proj.bias", hidden) if bias else None)
        frequencies = default_frequencies(config.rope_parameters["rope_theta"], hidden // config.num_heads // 2)
        self._frequencies = frequencies.to(weights.device)

    def __call__(self, pictures: Sequence[Picture]) -> tuple[Tensor, Turn]:
        places = []
        for picture in pictures:
            row, column, down, across = np.indices((*picture.grid[1:], self._merge, self._merge)).reshape(4, -1)
            places.append(np.stack([row * self._merge + down, column * self._merge + across], axis=1))
        angles = upload(np.concatenate(places), self._frequencies.device)[:, :, None] * self._frequencies
        return self._embed(self._normalise(pictures)), Turn.of(angles.flatten(1))


Norms = Callable[[Weights, int, float], Callable[[Tensor], Tensor]]


def block(weights: Weights, heads: int, hidden: int, norm: Norms, mlp: GeluMLP | GatedVisionMLP) -> VisionBlock:
    return VisionBlock(
        heads,
        norm(weights.under("norm1"), hidden, EPS),
        Linear.load(weights, hidden, {"attn.qkv": 3 * hidden}, bias=True),
        Linear.load(weights, hidden, {"attn.proj": hidden}, bias=True),
        norm(weights.under("norm2"), hidden, EPS),
        mlp,
    )


class Merger:
    """Joins each square of patches into one token."""

    def __init__(self, config: Any, weights: Weights, norm: Norms, hidden: int, outputs: int) -> None:
        self._joined = hidden * config.spatial_merge_size**2
        self._norm = norm(weights.under("ln_q"), hidden, EPS)
        self._mlp = GeluMLP(weights, ("mlp.0", "mlp.2"), (self._joined, self._joined, outputs), "gelu")

    def __call__(self, x: Tensor) -> Tensor:
        return self._mlp.down(self._mlp.inner(self._norm(x).view(-1, self._joined)))
