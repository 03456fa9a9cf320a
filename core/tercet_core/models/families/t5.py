"""T5 and Flan-T5: no positions but a bias by distance, which the first block of each stack holds for all."""

from functools import partial

import torch
import torch.nn.functional as F

from tercet_core.kernels.attention import Heads
from tercet_core.kernels.pointwise import rms_norm
from tercet_core.models.blocks import GatedMLP, Linear, check_activation
from tercet_core.models.seq2seq import Block, Function, Seq2SeqDecoder, Seq2SeqFamily, Stack, Sublayer
from tercet_core.models.weights import Weights
from tercet_core.parallel.shard import Size

_TABLES = ("shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight")


def _table(weights: Weights) -> str:
    """A checkpoint keeps any of the tied copies."""
    return next(filter(weights.has, _TABLES), _TABLES[0])


class T5(Seq2SeqFamily):
    architectures = ("T5ForConditionalGeneration", "T5WithLMHeadModel")
    tower_weights = r"encoder\."

    @property
    def context(self) -> int:
        return getattr(self.config, "n_positions", 512)

    def decoder(self, weights: Weights) -> Seq2SeqDecoder:
        config = self.config
        name = "lm_head.weight" if weights.has("lm_head.weight") else _table(weights)
        scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
        head = Linear(weights.take(name, weights.shard.logits(config.vocab_size), config.d_model) * scale)
        weights.skip("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight")
        return Seq2SeqDecoder(config, self.stack(weights, decoder=True), head)

    def stack(self, weights: Weights, decoder: bool) -> Stack:
        from transformers.models.t5.modeling_t5 import T5Attention

        config, own = self.config, weights.under("decoder" if decoder else "encoder")
        table = weights.take(_table(weights), config.vocab_size, config.d_model)
        weights.skip(*_TABLES)
        buckets, most = config.relative_attention_num_buckets, config.relative_attention_max_distance
        heads, inner, _ = weights.shard.attention(Heads(config.num_heads, config.num_heads, config.d_kv))
        columns = weights.shard.cut(config.num_heads, 1, "attention heads")
        learned = own.take("block.0.layer.0.SelfAttention.relative_attention_bias.weight", buckets, columns)
        by_distance = T5Attention._relative_position_bucket(-torch.arange(-most, most + 1), not decoder, buckets, most)
        depth = config.num_decoder_layers if decoder else config.num_layers
        return Stack(
            heads=heads,
            embed=lambda ids, _: F.embedding(ids, table),
            blocks=[self._block(own.under(f"block.{i}.layer"), decoder, inner) for i in range(depth)],
            finish=self._norm(own, "final_layer_norm"),
            scale=1.0,
            bias=learned[by_distance].T,
        )

    def _norm(self, weights: Weights, name: str) -> Function:
        weight = weights.take(f"{name}.weight", self.config.d_model)
        return partial(rms_norm, weight=weight, eps=self.config.layer_norm_epsilon)

    def _block(self, weights: Weights, decoder: bool, inner: Size) -> Block:
        hidden = self.config.d_model

        def attention(place: int, name: str, projections: str) -> Sublayer:
            own = weights.under(f"{place}.{name}")
            first, last = (
                Linear.load(own, hidden, dict.fromkeys(projections, inner)),
                Linear.load(own, inner, {"o": hidden}),
            )
            return Sublayer(first, last, self._norm(weights, f"{place}.layer_norm"), norm_first=True)

        cross = None
        if decoder:
            keys_and_values = Linear.load(weights.under("1.EncDecAttention"), hidden, dict.fromkeys("kv", inner))
            cross = (attention(1, "EncDecAttention", "q"), keys_and_values)
        return Block(attention(0, "SelfAttention", "qkv"), self._mlp(weights.under(str(1 + decoder))), cross)

    def _mlp(self, weights: Weights) -> Sublayer:
        config, own, norm = self.config, weights.under("DenseReluDense"), self._norm(weights, "layer_norm")
        inner = weights.shard.units(config.d_ff)
        up = Linear.load(
            own, config.d_model, dict.fromkeys(("wi_0", "wi_1") if config.is_gated_act else ("wi",), inner)
        )
        down = Linear.load(own, inner, {"wo": config.d_model})
        if config.is_gated_act:
            return Sublayer(partial(GatedMLP(up, down, config.dense_act_fn).inner, norm=None), down, norm, True)
        return Sublayer(partial(up.activated, activation=check_activation(config.dense_act_fn)), down, norm, True)
