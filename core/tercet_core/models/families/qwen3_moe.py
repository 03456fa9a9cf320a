"""Qwen3-MoE and Qwen3-VL-MoE: Qwen3 and Qwen3-VL with experts in place of their MLPs."""

from dataclasses import replace
from typing import Any

from tercet_core.models.experts import experts_or_dense
from tercet_core.models.families.qwen3 import Qwen3
from tercet_core.models.families.qwen3_vl import Qwen3VL
from tercet_core.models.family import Family


class Qwen3Moe(Family):
    architectures = ("Qwen3MoeForCausalLM",)
    traits = replace(Qwen3.traits, mlp=experts_or_dense)


class Qwen3VLMoe(Qwen3VL):
    architectures = ("Qwen3VLMoeForConditionalGeneration",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.text.norm_topk_prob = True  # this model does so whatever its config says
        self.traits = replace(self.traits, mlp=experts_or_dense)
