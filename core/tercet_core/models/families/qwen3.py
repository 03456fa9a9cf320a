"""Qwen3: Llama with a norm on each query and key head."""

from tercet_core.models.decoder import Traits
from tercet_core.models.family import Family


class Qwen3(Family):
    architectures = ("Qwen3ForCausalLM",)
    traits = Traits(head_norms=True, windows=True)
