"""Idefics3 and SmolVLM: square tiles through a SigLIP tower, shuffled into fewer and wider tokens for a Llama."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image

from tercet_core.models.blocks import GeluMLP, LayerNorm, Linear
from tercet_core.models.decoder import Decoder
from tercet_core.models.family import VisionFamily, check_options
from tercet_core.models.vision import Encoding, Normaliser, Picture, Tower, VisionBlock
from tercet_core.models.weights import Weights


class Idefics3(VisionFamily):
    architectures = ("Idefics3ForConditionalGeneration",)
    tower_weights = r"model\.(vision_model|connector)\."

    def decoder(self, weights: Weights) -> Decoder:
        return Decoder(self.text, weights, "model.text_model", self.config.tie_word_embeddings)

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
        side = self.config.vision_config.patch_size
        patches = cut["pixel_values"][0].unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5)
        return Picture(patches.reshape(-1, 3, side * side).numpy(), processor.replace_image_token(cut, 0))


class _Tower:
    def __init__(self, config: Any, weights: Weights, image_processor: Any) -> None:
        vision, own = config.vision_config, weights.under("vision_model")
        hidden, patch, eps = vision.hidden_size, vision.patch_size, vision.layer_norm_eps
        self._side = image_processor.max_image_size["longest_edge"] // patch
        self._shuffle: int = config.scale_factor
        self._normalise = Normaliser(image_processor, weights.dtype, weights.device)
        self._embed = Linear(
            own.take("embeddings.patch_embedding.weight", hidden, 3, patch, patch).flatten(1),
            own.take("embeddings.patch_embedding.bias", hidden),
        )
        # A tile's patches take the learned positions whose share of the side they start in.
        learned = vision.image_size // patch
        starts = torch.arange(self._side) * (1.0 / torch.tensor(self._side))
        places = torch.bucketize(starts, torch.arange(1 / learned, 1.0, 1 / learned), right=True)
        table = own.take("embeddings.position_embedding.weight", learned**2, hidden)
        self._positions = table[(places[:, None] * learned + places).flatten()]
        self._blocks = [_block(vision, own.under(f"encoder.layers.{i}")) for i in range(vision.num_hidden_layers)]
        self._norm = LayerNorm(own.under("post_layernorm"), hidden, eps)
        outputs = {"connector.modality_projection.proj": config.text_config.hidden_size}
        self._project = Linear.load(weights, hidden * self._shuffle**2, outputs)

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        pixels, tile, results = self._normalise(pictures), self._side**2, []
        for part in pixels.split(tile * (32 if pixels.is_cuda else 1)):  # a CPU is fastest on what fits its cache
            tiles = len(part) // tile
            x = (self._embed(part).view(tiles, tile, -1) + self._positions).flatten(0, 1)
            for block in self._blocks:
                x = yield from block(x, [tile] * tiles)
            across = self._side // self._shuffle
            x = self._norm(x).view(tiles * across, self._shuffle, across, -1).transpose(1, 2)
            results.append(self._project(x.reshape(tiles * across**2, -1)))
        return torch.cat(results)[:, None]


def _block(config: Any, weights: Weights) -> VisionBlock:
    hidden, attention = config.hidden_size, weights.under("self_attn")
    return VisionBlock(
        config.num_attention_heads,
        LayerNorm(weights.under("layer_norm1"), hidden, config.layer_norm_eps),
        Linear.load(attention, hidden, dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden), bias=True),
        Linear.load(attention, hidden, {"out_proj": hidden}, bias=True),
        LayerNorm(weights.under("layer_norm2"), hidden, config.layer_norm_eps),
        GeluMLP(weights.under("mlp"), ("fc1", "fc2"), (hidden, config.intermediate_size, hidden), config.hidden_act),
    )
