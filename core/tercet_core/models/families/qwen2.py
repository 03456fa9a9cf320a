"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from tercet_core.models.decoder import Traits
from tercet_core.models.family import Family


class Qwen2(Family):
    architectures = ("Qwen2ForCausalLM",)
    traits = Traits(qkv_bias=True, windows=True)
