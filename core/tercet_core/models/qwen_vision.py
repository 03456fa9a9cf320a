"""What Qwen's vision models share: an image at its own size, in squares of patches that each become one token."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from tercet_core.devices import upload
from tercet_core.kernels.rotary import Turn
from tercet_core.models.blocks import GeluMLP, Linear
from tercet_core.models.checks import check_options, pixel_options
from tercet_core.models.family import VisionFamily
from tercet_core.models.rope import default_frequencies
from tercet_core.models.timm_blocks import EPS, Norms
from tercet_core.models.vision import Normaliser, Picture
from tercet_core.models.weights import Weights


def pixel_bounds(processor: Any, options: Mapping[str, Any]) -> tuple[int, int]:
    """The least and the most pixels, as an image or video processor counts them."""
    least, most = processor.size["shortest_edge"], processor.size["longest_edge"]
    options = check_options(options, pixel_options(processor))
    most = options.get("max_pixels", options.get("size.longest_edge", most))
    return min(options.get("min_pixels", options.get("size.shortest_edge", least)), most), most


class WholeImageFamily(VisionFamily):
    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        images = processor.image_processor
        least, most = pixel_bounds(images, options)
        if low_detail:
            most = images.size["shortest_edge"]
        cut = images(
            [image],
            size={"shortest_edge": min(least, most), "longest_edge": most},
            temporal_patch_size=1,  # a still image fills every frame of a patch, so the tower sums the frames' weights
            do_rescale=False,
            do_normalize=False,
            return_tensors="pt",
        )
        rows, columns = (side // images.merge_size for side in cut["image_grid_thw"][0, 1:].tolist())
        pixels = cut["pixel_values"].unflatten(1, (3, -1)).numpy()
        return Picture(pixels, self.placeholders(processor, rows * columns), (1, rows, columns))


class Patches:
    """The start of a tower. Patches come square by square, of images or else of a video's frames."""

    def __init__(self, config: Any, weights: Weights, processor: Any, hidden: int, bias: bool = False) -> None:
        patch, self._merge = config.patch_size, config.spatial_merge_size
        kernel = weights.take("patch_embed.proj.weight", hidden, 3, config.temporal_patch_size, patch, patch)
        offset = weights.take("patch_embed.proj.bias", hidden) if bias else None
        kinds = [(processor.image_processor, kernel.sum(2))]
        if hasattr(processor, "video_processor"):
            kinds.append((processor.video_processor, kernel))
        self._starts = {
            own[0, 0].numel(): (Normaliser(scales, weights.dtype, weights.device), Linear(own.flatten(1), offset))
            for scales, own in kinds
        }
        frequencies = default_frequencies(config.rope_parameters["rope_theta"], hidden // config.num_heads // 2)
        self._frequencies = frequencies.to(weights.device)

    def __call__(self, pictures: Sequence[Picture]) -> tuple[Tensor, Turn]:
        places = []
        for picture in pictures:
            row, column, down, across = np.indices((*picture.grid[1:], self._merge, self._merge)).reshape(4, -1)
            places.append(np.stack([row * self._merge + down, column * self._merge + across], axis=1))
        angles = upload(np.concatenate(places), self._frequencies.device)[:, :, None] * self._frequencies
        normalise, embed = self._starts[pictures[0].pixels.shape[2]]
        return embed(normalise(pictures)), Turn.of(angles.flatten(1))


class Merger:
    """Joins each square of patches into one token."""

    names = ("ln_q", "mlp.0", "mlp.2")

    def __init__(
        self, config: Any, weights: Weights, norm: Norms, hidden: int, outputs: int, joins_first: bool = False
    ) -> None:
        """The norm takes each patch, or if it `joins_first`, each square."""
        self._joined = hidden * config.spatial_merge_size**2
        self._normed = self._joined if joins_first else hidden
        self._norm = norm(weights.under(self.names[0]), self._normed, EPS)
        self._mlp = GeluMLP(weights, self.names[1:], (self._joined, self._joined, outputs), "gelu")

    def __call__(self, x: Tensor) -> Tensor:
        return self._mlp.down(self._mlp.inner(self._norm(x.view(-1, self._normed)).view(-1, self._joined)))
