"""The first HyperCLOVAX Vision: LLaVA-NeXT's layout of tiles through SigLIP, pooled between convolutions."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from tercet_core.models import llava, tiling, vision
from tercet_core.models.blocks import GeluMLP, LayerNorm, Linear
from tercet_core.models.checks import check_config, check_options
from tercet_core.models.family import Processor, assembled_config
from tercet_core.models.vision import Encoding, Normaliser, Picture, TileEncoder, Tower
from tercet_core.models.weights import Weights

# The checkpoint's first revision spells these otherwise.
_SPELLINGS = {
    "language_config": "text_config",
    "img_start_id": "image_token_id",
    "num_queries_vis_abstractor": "num_queries_vis_abstractor_image",
}


class HyperClovaXSeedVision(llava.Llava):
    architectures = ("HCXVisionForCausalLM",)
    renames = ((r"^vision_model\.", "vision_tower."), (r"^mm_projector\.", "multi_modal_projector."), *llava.RENAMES)
    tower_kind = "siglip_vision_model"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        check_config(config, "config", mm_projector_type=["cabstractor"], anyres=[True], unpad=[True])
        check_config(config, "config", proj_pos_emb=[True, None], proj_prenorm=[False, None])
        tile, counts = config.vision_config.image_size, range(1, config.max_num_grids + 1)
        least = 1 if getattr(config, "use_1x1_grid", False) else 2
        self._sizes = getattr(config, "possible_resolutions", None) or [
            (rows * tile, columns * tile) for rows in counts for columns in counts if least <= rows * columns in counts
        ]

    @staticmethod
    def read_config(folder: Path, stated: dict[str, Any]) -> Any:
        stated = {new: stated[old] for old, new in _SPELLINGS.items() if old in stated} | stated
        text, tower = (transformers.AutoConfig.for_model(**stated[part]) for part in ("text_config", "vision_config"))
        side = math.isqrt(stated["num_queries_vis_abstractor_image"])
        return assembled_config(stated, text, vision_config=tower, pooled_side=side)

    def processor(self, folder: Path) -> Any:
        """The checkpoint's own class grew out of CLIP's, and has its fields and defaults."""
        return Processor.load(folder, transformers.CLIPImageProcessor)

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config, weights.under("model"), processor.image_processor)

    def prepare(self, processor: Any, image: Image.Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        check_options(options, {})
        images, siglip, side = processor.image_processor, self.config.vision_config, self.config.pooled_side
        tile, grid = siglip.image_size, tuple[int, ...]()

        def padded(width: int, height: int, inside: list[int]) -> Tensor:
            canvas = Image.new("RGB", (width, height), tuple(int(mean * 255) for mean in images.image_mean))
            resized = image.resize((min(inside[0], width), min(inside[1], height)), images.resample)
            canvas.paste(resized, ((width - resized.width) // 2, (height - resized.height) // 2))
            return vision.channels_of(canvas)

        longest = max(image.size) if getattr(images, "pad_to_square", True) else 1
        views = [padded(tile, tile, [math.ceil(size / longest * tile) for size in image.size])]
        if not low_detail:
            height, width = tiling.closest_size(image, self._sizes)
            scale = min(width / image.width, height / image.height)
            views.append(padded(width, height, [math.ceil(size * scale) for size in image.size]))
            grid = tiling.trimmed_grid(image, height // tile, width // tile, side)
        text = self.placeholders(processor, tiling.trimmed_length(grid, side))
        return Picture(tiling.cut(views, tile, siglip.patch_size), text, grid)


class _Bottleneck:
    """A RegNet block, on [tiles, side, side, width]: three convolutions, and a gate on each channel."""

    def __init__(self, weights: Weights, width: int) -> None:
        def pointwise(name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
            weight = weights.take(f"{name}.weight", outputs, inputs, 1, 1).flatten(1)
            return Linear(weight, weights.take(f"{name}.bias", outputs) if bias else None)

        self._first, self._last = pointwise("conv1.conv", width, width), pointwise("conv3.conv", width, width)
        self._kernels = weights.take("conv2.conv.weight", width, 1, 3, 3)
        self._norms = [LayerNorm(weights.under(f"conv{i}.bn"), width, 1e-5) for i in (1, 2, 3)]
        self._squeeze = pointwise("se.fc1", round(width / 4), width, bias=True)
        self._excite = pointwise("se.fc2", width, round(width / 4), bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        y = F.silu(self._norms[0](self._first(x.flatten(0, 2)))).view(x.shape)
        y = F.conv2d(y.permute(0, 3, 1, 2), self._kernels, padding=1, groups=len(self._kernels)).permute(0, 2, 3, 1)
        y = F.silu(self._norms[1](y))
        y *= self._excite(self._squeeze.activated(y.mean((1, 2)), "silu")).sigmoid_()[:, None, None]
        return F.silu(self._norms[2](self._last(y.flatten(0, 2))).view(x.shape).add_(x))


class _Tower:
    def __init__(self, config: Any, weights: Weights, image_processor: Any) -> None:
        siglip, own, hidden = config.vision_config, weights.under("vision_tower"), config.text_config.hidden_size
        self._pooled, width = config.pooled_side, siglip.hidden_size
        self._normalise = Normaliser(image_processor, weights.dtype, weights.device)
        self._encoder = TileEncoder(siglip, own, vision.blocks_run(siglip, config.use_nth_layer))
        own.skip_all(r"(head|post_layernorm)\.")
        own = weights.under("multi_modal_projector")
        self._positions = own.take("pos_emb", 1, self._encoder.side**2, width)
        self._before, self._after = (
            [_Bottleneck(own.under(f"net.{stage}.b{i}"), width) for i in (1, 2, 3)] for stage in (0, 2)
        )
        self._project = GeluMLP(own.under("readout"), ("0", "2"), (width, hidden, hidden), "silu")
        self._newline = weights.take("image_newline", hidden)

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        encoder, side = self._encoder, self._encoder.side
        x = encoder.embed(self._normalise(pictures)).unflatten(0, (-1, side**2))
        x = yield from encoder(x + encoder.positions)
        x = (x + self._positions).unflatten(1, (side, side))
        for block in self._before:
            x = block(x)
            yield 4.0 * x.numel() * x.shape[3]
        x = F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), self._pooled).permute(0, 2, 3, 1).contiguous()
        for block in self._after:
            x = block(x)
        x = self._project.down(self._project.inner(x.flatten(0, 2))).unflatten(0, x.shape[:3])
        counts = [len(picture.pixels) // side**2 for picture in pictures]
        return tiling.join_trimmed(pictures, x.split(counts), self._newline)[:, None]
