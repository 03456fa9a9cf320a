"""Llama, and the models that share its layout, such as SmolLM2."""

from tercet_core.models.decoder import Decoder
from tercet_core.models.family import Family
from tercet_core.models.weights import Weights


class Llama(Family):
    architectures = ("LlamaForCausalLM",)

    def decoder(self, weights: Weights) -> Decoder:
        return Decoder(self.text, weights, "model", self.config.tie_word_embeddings)
