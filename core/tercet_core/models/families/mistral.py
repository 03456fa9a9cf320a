"""Mistral: Llama with a sliding window, where its config has one."""

from tercet_core.models.decoder import Traits
from tercet_core.models.family import Family


class Mistral(Family):
    architectures = ("MistralForCausalLM", "MinistralForCausalLM")
    traits = Traits(windows=True)
