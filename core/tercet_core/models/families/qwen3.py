"""Qwen3: Llama with a norm on each query and key head."""

from tercet_core.models.decoder import Decoder
from tercet_core.models.family import Family
from tercet_core.models.weights import Weights


class Qwen3(Family):
    architectures = ("Qwen3ForCausalLM",)

    def decoder(self, weights: Weights) -> Decoder:
        return Decoder(self.text, weights, "model", self.config.tie_word_embeddings, head_norms=True)
