"""HyperCLOVAX, a Llama with a multiplier at each joint, and its Vision V2, which adds Qwen2.5-VL's tower."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import transformers
from torch import Tensor

from tercet_core.models.blocks import Linear
from tercet_core.models.decoder import LanguageModel, Traits
from tercet_core.models.families.qwen2_5_vl import WindowTower
from tercet_core.models.family import Family, Processor
from tercet_core.models.qwen_vision import WholeImageFamily
from tercet_core.models.vision import Encoding, Picture, Tower
from tercet_core.models.weights import Weights


class HyperClovaX(Family):
    architectures: ClassVar[tuple[str, ...]] = ("HyperCLOVAXForCausalLM",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.traits = Traits(
            after_attention="post_norm1" if self.text.use_post_norm else None,
            after_mlp="post_norm2" if self.text.use_post_norm else None,
            attention_scale=self.text.attention_multiplier,
            token_scale=self.text.embedding_multiplier,
        )

    def decoder(self, weights: Weights) -> LanguageModel:
        """The other multipliers go into the last weights before them."""
        last = r"\.post_norm\d\." if self.text.use_post_norm else r"\.(o|down)_proj\."

        def multiplied(name: str, weight: Tensor) -> Tensor:
            if name == f"{self.body}.norm.weight":
                return weight * self.text.logits_scaling
            return weight * self.text.residual_multiplier if re.search(last, name) else weight

        return super().decoder(weights.changed(multiplied))


class HyperClovaXVision(HyperClovaX, WholeImageFamily):
    architectures = ("HyperCLOVAXVisionV2ForConditionalGeneration", "HCXVisionV2ForCausalLM")
    renames = (
        (r"^model\.language_model\.lm_head\.", "lm_head."),
        (r"^model\.language_model\.model\.", "model.language_model."),
        (r"^model\.(mm|vision)_projector\.", "model.projector."),
    )
    tower_weights = r"model\.(vision_model|projector)\."

    @staticmethod
    def read_config(folder: Path, stated: dict[str, Any]) -> Any:
        """The published config has the type "vlm", which transformers finds no class for."""
        if "img_start_id" in stated:
            stated.setdefault("image_token_id", stated["img_start_id"])
            stated["text_config"].setdefault("use_post_norm", False)  # it has none; transformers would assume them
        return transformers.HyperCLOVAXVisionV2Config.from_dict(stated | {"model_type": "hyperclovax_vision_v2"})

    def processor(self, folder: Path) -> Any:
        return Processor.load(folder, transformers.Qwen2VLImageProcessor)

    def tower(self, weights: Weights, processor: Any) -> Tower:
        config = self.config.vision_config
        tower = WindowTower(config, weights.under("model.vision_model"), processor)
        project = Linear.load(weights, config.out_hidden_size, {"model.projector": self.text.hidden_size}, bias=True)

        def encode(pictures: Sequence[Picture]) -> Encoding:
            x = yield from tower(pictures)
            return project(x[:, 0]).mul_(self.text.embedding_multiplier)[:, None]

        return encode
