"""Qwen2-VL: images at their own size, placed on three rotary axes of a Qwen2."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch

from tercet_core.batch import AXES
from tercet_core.models.blocks import GeluMLP, LayerNorm
from tercet_core.models.families.qwen2 import Qwen2
from tercet_core.models.qwen_video import GridFamily
from tercet_core.models.qwen_vision import Merger, Patches
from tercet_core.models.timm_blocks import timm_blocks
from tercet_core.models.vision import Encoding, Picture, Tower
from tercet_core.models.weights import Weights


class Qwen2VL(GridFamily):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen2VLForConditionalGeneration",)
    renames = ((r"^model\.(?!language_model\.|visual\.)", "model.language_model."), (r"^visual\.", "model.visual."))

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        sections = torch.tensor(self.text.rope_parameters.get("mrope_section", [16, 24, 24]))
        self.traits = replace(Qwen2.traits, axes=torch.arange(AXES).repeat_interleave(sections))

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config.vision_config, weights.under("model.visual"), processor)


class _Tower:
    def __init__(self, config: Any, weights: Weights, processor: Any) -> None:
        hidden = config.embed_dim
        sizes = (hidden, int(hidden * config.mlp_ratio), hidden)
        self._patches = Patches(config, weights, processor, hidden)
        mlp = partial(GeluMLP, names=("fc1", "fc2"), sizes=sizes, activation=config.hidden_act)
        self._blocks = timm_blocks(weights, config.depth, config.num_heads, hidden, LayerNorm, mlp)
        self._merger = Merger(config, weights.under("merger"), LayerNorm, hidden, config.hidden_size)

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        x, turn = self._patches(pictures)
        for each in self._blocks:
            x = yield from each(x, [len(picture.pixels) for picture in pictures], turn)
        return self._merger(x)[:, None]
