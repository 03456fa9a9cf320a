"""VILA 1.5 and NVILA: tiles through SigLIP, at one scale or several, folded into fewer tokens for a Llama or Qwen2."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL.Image import Image
from torch import Tensor

from tercet_common.errors import StartError
from tercet_common.vocabulary import load_tokenizer
from tercet_core.models import tiling, vision
from tercet_core.models.blocks import GeluMLP, LayerNorm, Linear
from tercet_core.models.checks import check_config, check_options
from tercet_core.models.family import Processor, assembled_config
from tercet_core.models.llava import Llava
from tercet_core.models.vision import Encoding, Normaliser, Picture, TileEncoder, Tower
from tercet_core.models.weights import Weights, weight_files

_PARTS = ("llm", "vision_tower", "mm_projector")
_DEFAULTS = {"min_tiles": 1, "max_tiles": 12, "mm_vision_select_layer": -2, "s2_resize_output_to_scale_idx": 0}
_SQUARES = {"mlp_downsample": 2, "mlp_downsample_2x2_fix": 2, "mlp_downsample_3x3_fix": 3}  # by the kind of projector
_EPS = 1e-5


class Vila(Llava):
    architectures = ("LlavaLlamaModel", "VILAForCausalLM")
    renames = ((r"^vision_model\.", "tower."), (r"^layers\.", "projector."))
    tower_weights = r"(tower|projector)\."
    tower_kind = "siglip_vision_model"
    body = "model"

    def __init__(self, config: Any) -> None:
        if config.text_config.bos_token_id is None:
            raise StartError("VILA's language model names no bos_token_id. Add it to llm/config.json.")
        super().__init__(config)
        scaled = bool(getattr(config, "dynamic_s2", False))
        check_config(config, "config", image_aspect_ratio=["dynamic_s2"] if scaled else ["resize", "dynamic"])
        check_config(config, "config", s2=[False, None], mm_vision_select_feature=["cls_patch"])
        check_config(config, "config", mm_projector_type=list(_SQUARES))
        scales = sorted(map(int, config.s2_scales.split(","))) if scaled else [1]
        self.scales = [scale // scales[0] for scale in scales]  # in tiles a side; the last is only a least size
        self.square = _SQUARES[config.mm_projector_type]

    @staticmethod
    def read_config(folder: Path, stated: dict[str, Any]) -> Any:
        """Each of the three parts is a model in a folder of its own."""
        if lacking := [part for part in _PARTS if not (folder / part / "config.json").exists()]:
            raise ValueError(f"a VILA also has {lacking[0]}/config.json, which is not there")
        text, tower = (transformers.AutoConfig.from_pretrained(folder / p, trust_remote_code=False) for p in _PARTS[:2])
        projector = json.loads((folder / "mm_projector" / "config.json").read_bytes())["mm_projector_type"]
        marker = load_tokenizer(folder).convert_tokens_to_ids("<image>")
        # The code that VILA 1.5 was trained with gives tokens column by column. Later code, which always writes the
        # field dynamic_s2, gives them row by row under the same name.
        stated["by_columns"] = projector == "mlp_downsample" and "dynamic_s2" not in stated
        stated = _DEFAULTS | {name: value for name, value in stated.items() if value is not None}
        return assembled_config(stated, text, vision_config=tower, mm_projector_type=projector, marker=marker)

    def files(self, folder: Path) -> list[Path]:
        return [file for part in _PARTS for file in weight_files(folder / part)]

    def generation_config(self, folder: Path) -> Any:
        return super().generation_config(folder / "llm")

    @property
    def marker(self) -> int:
        return self.config.marker

    @property
    def placeholder(self) -> int:
        """The marker will not do, since the language model has no row for it."""
        return self.text.bos_token_id

    def processor(self, folder: Path) -> Any:
        images = transformers.SiglipImageProcessor.from_pretrained(folder / "vision_tower")
        return Processor(load_tokenizer(folder), images)

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self, weights, processor)

    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        """With several scales, the grid is the rows and columns of tiles at each. Else each tile is an image."""
        config, siglip, kind = self.config, self.config.vision_config, self.config.image_aspect_ratio
        least = self.scales[-1] ** 2 if kind == "dynamic_s2" else config.min_tiles
        options = check_options(options, {} if kind == "resize" else {"max_tiles": range(least, config.max_tiles + 1)})
        tile, grids = siglip.image_size, [(1, 1)]
        tokens = math.ceil(tile // siglip.patch_size / self.square) ** 2
        text, grid = self.placeholders(processor, tokens + len(_ending(processor))), tuple[int, ...]()
        if kind != "resize" and not low_detail:
            rows, columns = tiling.closest_grid(image, tile, least, options.get("max_tiles", config.max_tiles))
            if kind == "dynamic":
                grids = [(rows, columns)] + [(1, 1)] * (rows * columns > 1)
                text = f"{text}\n" * (rows * columns + len(grids) - 1)
            else:
                grids = [(scale, scale) for scale in self.scales[:-1]] + [(rows, columns)]
                rows, columns = grids[config.s2_resize_output_to_scale_idx]
                text, grid = self.placeholders(processor, tokens * (rows * columns - 1)) + text, sum(grids, ())
        views = [vision.channels_of(image.resize((columns * tile, rows * tile))) for rows, columns in grids]
        return Picture(tiling.cut(views, tile, siglip.patch_size), text, grid)


def _ending(processor: Any) -> list[int]:
    """VILA ends an image with these tokens' embeddings. As text they would merge with a newline that follows."""
    return processor.tokenizer.encode("\n", add_special_tokens=False)


class _Tower:
    def __init__(self, family: Vila, weights: Weights, processor: Any) -> None:
        config, siglip, own = family.config, family.config.vision_config, weights.under("tower")
        self._scales, self._square, self._kept = len(family.scales), family.square, config.s2_resize_output_to_scale_idx
        self._by_columns = config.by_columns
        self._normalise = Normaliser(processor.image_processor, weights.dtype, weights.device)
        self._encoder = TileEncoder(siglip, own, vision.blocks_run(siglip, config.mm_vision_select_layer))
        own.skip_all(r"(head|post_layernorm)\.")
        own, hidden = weights.under("projector"), family.text.hidden_size
        width, first, self._narrow = siglip.hidden_size * self._scales * self._square**2, 1, None
        if self._square == 3:  # this projector starts with one more layer
            self._narrow = LayerNorm(own.under("1"), width, _EPS), Linear.load(own, width, {"2": width // 3}, bias=True)
            width, first = width // 3, 4
        self._norm = LayerNorm(own.under(str(first)), width, _EPS)
        self._mlp = GeluMLP(own, (str(first + 1), str(first + 3)), (width, hidden, hidden), "gelu")
        self._ending = weights.take("model.embed_tokens.weight", family.text.vocab_size, hidden)[_ending(processor)]

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        encoder, side = self._encoder, self._encoder.side
        x = encoder.embed(self._normalise(pictures)).unflatten(0, (-1, side**2))
        x = yield from encoder(x + encoder.positions)
        tiles = x.unflatten(1, (side, side)).split([len(picture.pixels) // side**2 for picture in pictures])
        parts = []
        for picture, own in zip(pictures, tiles, strict=True):
            images = self._folded(own, picture.grid)
            images = (images.transpose(1, 2) if self._by_columns else images).flatten(1, 2)
            x = images.flatten(0, 1)
            if self._narrow:
                x = self._narrow[1].activated(self._narrow[0](x), "gelu")
            x = self._mlp.down(self._mlp.inner(self._norm(x))).unflatten(0, images.shape[:2])
            parts.append(torch.cat([x, self._ending.expand(len(x), -1, -1)], dim=1).flatten(0, 1))
        return torch.cat(parts)[:, None]

    def _folded(self, tiles: Tensor, grid: tuple[int, ...]) -> Tensor:
        """[images, rows, columns, width]. Every scale is brought to the size of one, and their features are joined."""
        if not grid:
            return vision.fold(tiles.repeat(1, 1, 1, self._scales), self._square)
        grids, side = list(zip(grid[::2], grid[1::2], strict=True)), tiles.shape[1]
        (rows, columns), scales = grids[self._kept], []
        for shape, own in zip(grids, tiles.split([down * across for down, across in grids]), strict=True):
            whole = vision.join_tiles(own, *shape).permute(2, 0, 1).float()
            scales.append(F.adaptive_avg_pool2d(whole, (rows * side, columns * side)).to(tiles.dtype))
        joined = torch.cat(scales).view(-1, rows, side, columns, side).permute(1, 3, 2, 4, 0).flatten(0, 1)
        return vision.join_tiles(vision.fold(joined, self._square), rows, columns)[None]
