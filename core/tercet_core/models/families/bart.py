"""BART, which has its norms after each sublayer, and mBART, which has them before."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from tercet_core.kernels.attention import Heads
from tercet_core.models.blocks import GeluMLP, LayerNorm, Linear
from tercet_core.models.seq2seq import Block, Function, Seq2SeqDecoder, Seq2SeqFamily, Stack, Sublayer
from tercet_core.models.weights import Weights
from tercet_core.parallel.shard import Size

_EPS = 1e-5
_FIRST_POSITION = 2
_TABLES = ("model.shared.weight", "model.decoder.embed_tokens.weight", "model.encoder.embed_tokens.weight")


class Bart(Seq2SeqFamily):
    architectures: ClassVar[tuple[str, ...]] = ("BartForConditionalGeneration", "BartModel")
    renames = ((r"^(?=(encoder|decoder|shared)\.)", "model."),)
    tower_weights = r"model\.encoder\."
    norm_first = False

    @property
    def context(self) -> int:
        return self.config.max_position_embeddings

    def decoder(self, weights: Weights) -> Seq2SeqDecoder:
        width, hidden = self.config.vocab_size, self.config.d_model
        own_head = not self.config.tie_word_embeddings or weights.has("lm_head.weight")
        rows = weights.shard.logits(width)
        head = weights.take("lm_head.weight", rows, hidden) if own_head else self._table(weights, "decoder", rows)
        bias = weights.take("final_logits_bias", 1, rows)[0] if weights.has("final_logits_bias") else None
        return Seq2SeqDecoder(self.config, self.stack(weights, decoder=True), Linear(head, bias))

    def _table(self, weights: Weights, side: str, rows: Size) -> Tensor:
        """A checkpoint keeps any one of the tied copies."""
        weights.skip(*_TABLES)
        name = next((name for name in (f"model.{side}.embed_tokens.weight", *_TABLES) if weights.has(name)), _TABLES[0])
        return weights.take(name, rows, self.config.d_model)

    def stack(self, weights: Weights, decoder: bool) -> Stack:
        config, hidden, side = self.config, self.config.d_model, "decoder" if decoder else "encoder"
        own, count = weights.under(f"model.{side}"), getattr(config, f"{side}_attention_heads")
        table, scale = self._table(weights, side, config.vocab_size), hidden**0.5 if config.scale_embedding else 1.0
        learned = own.take("embed_positions.weight", self.context + _FIRST_POSITION, hidden)[_FIRST_POSITION:]
        norm = LayerNorm(own.under("layernorm_embedding"), hidden, _EPS)
        own.skip("version")
        heads, inner, _ = weights.shard.attention(Heads(count, count, hidden // count))
        layers = [own.under(f"layers.{i}") for i in range(getattr(config, f"{side}_layers"))]
        return Stack(
            heads=heads,
            embed=lambda ids, positions: norm(
                F.embedding(positions, learned).add_(F.embedding(ids, table), alpha=scale)
            ),
            blocks=[self._block(layer, side, inner) for layer in layers],
            finish=LayerNorm(own.under("layer_norm"), hidden, _EPS) if self.norm_first else lambda x: x,
            scale=(hidden // count) ** -0.5,
        )

    def _block(self, weights: Weights, side: str, inner: Size) -> Block:
        hidden = self.config.d_model

        def project(attention: str, *names: str) -> Linear:
            return Linear.load(weights.under(attention), hidden, {f"{name}_proj": inner for name in names}, bias=True)

        def out(attention: str) -> Linear:
            return Linear.load(weights.under(attention), inner, {"out_proj": hidden}, bias=True)

        def sublayer(first: Function, last: Linear, name: str) -> Sublayer:
            return Sublayer(first, last, LayerNorm(weights.under(f"{name}_layer_norm"), hidden, _EPS), self.norm_first)

        sizes = (hidden, weights.shard.units(getattr(self.config, f"{side}_ffn_dim")), hidden)
        mlp, cross = GeluMLP(weights, ("fc1", "fc2"), sizes, self.config.activation_function), None
        if side == "decoder":
            queries = sublayer(project("encoder_attn", "q"), out("encoder_attn"), "encoder_attn")
            cross = (queries, project("encoder_attn", "k", "v"))
        attention = sublayer(project("self_attn", "q", "k", "v"), out("self_attn"), "self_attn")
        return Block(attention, sublayer(mlp.inner, mlp.down, "final"), cross)


class MBart(Bart):
    architectures = ("MBartForConditionalGeneration",)
    norm_first = True
