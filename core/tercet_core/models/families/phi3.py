"""Phi-3, Phi-3.5 and Phi-4: Llama with merged projections, often with long-rope on a part of each head."""

from tercet_core.models.decoder import Traits
from tercet_core.models.family import Family


class Phi3(Family):
    architectures = ("Phi3ForCausalLM",)
    traits = Traits(merged=True, windows=True)
