"""Phi-4-multimodal, for images: padded tiles and an overview through SigLIP, and Phi-4 with its vision adapter."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL.Image import Image
from torch import Tensor

from tercet_core.devices import upload
from tercet_core.models import vision
from tercet_core.models.blocks import GeluMLP
from tercet_core.models.checks import check_options
from tercet_core.models.decoder import LanguageModel
from tercet_core.models.families.phi3 import Phi3
from tercet_core.models.family import Processor, VisionFamily
from tercet_core.models.vision import Encoding, Normaliser, Picture, TileEncoder, Tower
from tercet_core.models.weights import Weights

_ADAPTER = "vision-lora"  # the folder in which transformers' layout keeps it; the published one has it in the shards
_IMAGES = "model.embed_tokens_extend.image_embed"


class Phi4Multimodal(VisionFamily):
    architectures = ("Phi4MultimodalForCausalLM", "Phi4MMForCausalLM")
    renames = (
        (r"^base_model\.model\.", ""),
        (r"\.base_layer\.", "."),
        (r"(\.lora_[AB])\.vision\.", r"\1."),
        (r"\.img_projection\.0\.", ".img_projection_up."),
        (r"\.img_projection\.2\.", ".img_projection_down."),
        (r"\.glb_GN$", ".global_img_feature_extensor"),
        (r"\.sub_GN$", ".sub_img_feature_extensor"),
    )
    tower_weights = r"model\.embed_tokens_extend\.image_embed\."
    body = "model"
    traits = Phi3.traits

    @staticmethod
    def read_config(folder: Path, stated: dict[str, Any]) -> Any:
        """The published config leaves the tower's sizes to code; they are transformers' defaults."""
        if "embd_layer" in stated:
            stated.setdefault("vision_config", {"crop_size": stated["embd_layer"]["image_embd_layer"]["crop_size"]})
        if not stated.get("vision_lora") and (folder / _ADAPTER).exists():
            stated["vision_lora"] = json.loads((folder / _ADAPTER / "adapter_config.json").read_bytes())
        return transformers.Phi4MultimodalConfig.from_dict(stated | {"model_type": "phi4_multimodal"})

    def files(self, folder: Path) -> list[Path]:
        apart = "embd_layer" not in vars(self.config) and (folder / _ADAPTER).exists()
        return super().files(folder) + [folder / _ADAPTER / "adapter_model.safetensors"] * apart

    @property
    def placeholder(self) -> int:
        return self.config.vision_config.image_token_id

    def decoder(self, weights: Weights) -> LanguageModel:
        weights.skip_all(r"model\.embed_tokens_extend\.audio_embed\.|.*\.lora_[AB]\.speech\.")
        adapter = getattr(self.config, "vision_lora", None)

        def adapted(name: str, weight: Tensor) -> Tensor:
            if not adapter or not name.endswith("_proj.weight"):
                return weight
            own, rank = weights.under(name.removesuffix(".weight")), adapter["r"]
            outputs, inputs = own.shape_of("weight")
            up, down = own.take("lora_B.weight", outputs, rank), own.take("lora_A.weight", rank, inputs)
            return weight.float().addmm(up.float(), down.float(), alpha=adapter["lora_alpha"] / rank).to(weight.dtype)

        return super().decoder(weights.changed(adapted))

    def processor(self, folder: Path) -> Any:
        return Processor.load(folder, transformers.Phi4MultimodalImageProcessor)

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config, weights.under(_IMAGES), processor.image_processor)

    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        """The pixels are the whole padded image, and the grid is the rows and columns of patches that it covers."""
        images, siglip = processor.image_processor, self.config.vision_config
        options = check_options(options, {"dynamic_hd": range(1, images.dynamic_hd + 1)})
        tiles = 1 if low_detail else options.get("dynamic_hd", images.dynamic_hd)
        side = siglip.crop_size // siglip.patch_size
        pixels, covered = images.dynamic_preprocess(
            vision.channels_of(image), siglip.crop_size, siglip.patch_size, side, max_num=tiles
        )
        grid = (int(covered[:, 0].sum()), int(covered[0].sum()))
        rows, columns, overview = (-(-count // 2) for count in (*grid, side))
        count = rows * (columns + 1) + 1 + overview * (overview + 1)
        return Picture(pixels.contiguous().numpy()[None], self.placeholders(processor, count), grid)


class _Tower:
    def __init__(self, config: Any, weights: Weights, image_processor: Any) -> None:
        siglip, own, self._dtype = config.vision_config, weights.under("img_processor"), weights.dtype
        self._tile, self._patch, hidden = siglip.crop_size, siglip.patch_size, siglip.hidden_size
        self._normalise = Normaliser(image_processor, torch.float32, weights.device)
        self._encoder = TileEncoder(siglip, own, vision.blocks_run(siglip, siglip.feature_layer))
        own.skip_all(r"(head|post_layernorm)\.")
        self._row_end = weights.take("sub_img_feature_extensor", 1, 1, 1, hidden).flatten()
        self._between = weights.take("global_img_feature_extensor", 1, 1, hidden)[0]
        sizes = (hidden, config.hidden_size, config.hidden_size)
        self._project = GeluMLP(weights, ("img_projection_up", "img_projection_down"), sizes, "gelu")

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        parts, side, tile = [], self._encoder.side, self._tile
        for picture in pictures:
            height, width = picture.pixels.shape[2:]
            rows, columns = height // tile, width // tile
            whole = self._normalise([Picture(picture.pixels.reshape(1, 3, -1), "")]).view(1, 3, height, width)
            overview = F.interpolate(whole, (tile, tile), mode="bicubic")
            tiles = torch.cat([overview, vision.patches(whole, tile).view(-1, 3, tile, tile)]).to(self._dtype)
            places = upload(self._places(rows, columns, picture.grid), whole.device)
            x = self._encoder.embed(vision.patches(tiles, self._patch).flatten(1)).unflatten(0, places.shape)
            x = yield from self._encoder(x + self._encoder.positions[places.clamp(min=0)], visible=places >= 0)
            x = x.view(len(x), side // 2, 2, side // 2, 2, -1).mean((2, 4))
            down, across = (-(-count // 2) for count in picture.grid)
            grid = vision.join_tiles(x[1:], rows, columns)[:down, :across]
            parts += [vision.end_rows(grid, self._row_end), self._between, vision.end_rows(x[0], self._row_end)]
        return self._project.down(self._project.inner(torch.cat(parts)))[:, None]

    def _places(self, rows: int, columns: int, covered: tuple[int, ...]) -> np.ndarray:
        """[tiles, patches], the overview first: each patch's learned position, and -1 for padding."""
        side = self._encoder.side
        places = np.full((1 + rows * columns, side, side), -1)
        corners = [(0, 0), *np.ndindex(rows, columns)]
        for own, corner, extent in zip(places, corners, [(side, side), *[covered] * (rows * columns)], strict=True):
            sizes = np.clip(np.subtract(extent, np.multiply(corner, side)), 1, side).tolist()
            down, across = (vision.stretched_places(size, side).numpy() for size in sizes)
            own[: len(down), : len(across)] = down[:, None] * side + across
        return places.reshape(len(places), -1)
