"""Llama, and the models that share its layout, such as SmolLM2."""

from tercet_core.models.family import Family


class Llama(Family):
    architectures = ("LlamaForCausalLM",)
