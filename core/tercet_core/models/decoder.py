"""The language model: a stack of pre-norm layers over paged attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet_core.kernels.attention import Attention, Heads, Reach
from tercet_core.kernels.linear import Norm
from tercet_core.kernels.pointwise import rms_norm
from tercet_core.kernels.rotary import HeadNorm, Store, Turn, rotate
from tercet_core.models.blocks import GatedMLP, Linear
from tercet_core.models.rope import Rotary, ropes_of
from tercet_core.models.weights import Weights
from tercet_core.pages import PAGE


@dataclass(slots=True)
class Step:
    """A batch, on the device."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]
    slots: Tensor  # [tokens]
    attention: Attention
    caches: list[Tensor]  # one a layer
    beat: Callable[[], None]
    cross_attention: Attention | None = None  # an encoder-decoder's, over the prompt; `attention` then has the tails
    wanted: Tensor | None = None  # the tokens whose hidden rows are returned; default: all
    embedded: Tensor | None = None  # [n]: the tokens that stand for an embedding
    embeddings: Tensor | None = None  # [n, planes, hidden]: plane 0 is the input, plane i is added after i layers


class LanguageModel:
    """What the step loop needs of a model."""

    heads: Heads
    depth: int
    hidden: int
    width: int
    """Of the logits, which may be more than the tokenizer has ids."""
    cross_attends = False

    @property
    def page_shape(self) -> tuple[int, ...]:
        """A page is contiguous across layers, and so is each KV head's share of it."""
        return (self.heads.kv, self.depth, PAGE, 2, self.heads.size)

    def forward(self, step: Step) -> Tensor:
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError


def heads_of(config: Any) -> Heads:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Heads(config.num_attention_heads, config.num_key_value_heads, size)


@dataclass(frozen=True)
class Traits:
    """How a language model differs from Llama."""

    head_norms: bool = False
    qkv_bias: bool = False
    merged: bool = False  # the checkpoint has qkv_proj and gate_up_proj
    windows: bool = False  # the config's sliding_window applies: to the layers that its layer_types name, else to all
    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None  # a norm on what attention adds, and
    after_mlp: str | None = None  # one on what the MLP adds
    activation: str | None = None  # default: the config's hidden_act
    attention_scale: float | None = None
    token_scale: float | None = None  # an image's embeddings are not scaled
    axes: Tensor | None = None  # which axis of the positions each rotary frequency reads


class Layer:
    def __init__(self, config: Any, weights: Weights, traits: Traits, kind: str | None) -> None:
        self._heads = heads = heads_of(config)
        hidden, inner, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        attention, mlp = weights.under("self_attn"), weights.under("mlp")
        bias, mlp_bias = getattr(config, "attention_bias", False), getattr(config, "mlp_bias", False)
        q, kv = heads.queries * heads.size, heads.kv * heads.size
        qkv = {"qkv_proj": q + 2 * kv} if traits.merged else {"q_proj": q, "k_proj": kv, "v_proj": kv}
        up = {"gate_up_proj": 2 * inner} if traits.merged else {"gate_proj": inner, "up_proj": inner}
        window = config.sliding_window if traits.windows and kind != "full_attention" else None

        def norm(name: str | None) -> Norm | None:
            return Norm(weights.take(f"{name}.weight", hidden), eps) if name else None

        self.rope = kind if kind in ropes_of(config) else None
        self._before_attention, self._after_attention = norm("input_layernorm"), norm(traits.after_attention)
        self._qkv = Linear.load(attention, hidden, qkv, bias or traits.qkv_bias)
        self._head_norm = None
        if traits.head_norms:
            of_queries = attention.take("q_norm.weight", heads.size).expand(heads.queries, -1)
            of_keys = attention.take("k_norm.weight", heads.size).expand(heads.kv, -1)
            self._head_norm = HeadNorm(torch.cat([of_queries, of_keys]), eps)
        attention.skip("rotary_emb.inv_freq")
        self._reach = Reach(traits.attention_scale or heads.size**-0.5, window)
        self._out = Linear.load(attention, q, {"o_proj": hidden}, bias)
        self._before_mlp, self._after_mlp = norm(traits.before_mlp), norm(traits.after_mlp)
        self._mlp = GatedMLP(
            Linear.load(mlp, hidden, up, mlp_bias),
            Linear.load(mlp, inner, {"down_proj": hidden}, mlp_bias),
            traits.activation or config.hidden_act,
        )

    def attend(self, x: Tensor, step: Step, turn: Turn, cache: Tensor) -> Tensor:
        qkv = self._qkv(x, self._before_attention).view(len(x), -1, self._heads.size)
        rotated = rotate(qkv, self._heads.kv, turn, self._head_norm, Store(cache, step.slots))
        return step.attention(rotated, cache, self._reach)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        if self._after_attention and self._after_mlp:
            x = rms_norm(self._out(attended), *self._after_attention).add_(x)
            return rms_norm(self._mlp.down(self._mlp.inner(x, self._before_mlp)), *self._after_mlp).add_(x)
        x = self._out.add_to(x, attended)
        return self._mlp.down.add_to(x, self._mlp.inner(x, self._before_mlp))


class Decoder(LanguageModel):
    def __init__(self, config: Any, weights: Weights, body: str, tied: bool, traits: Traits) -> None:
        """`body` is the prefix of all weights but the head's."""
        self.heads = heads_of(config)
        self.depth, self.hidden, self.width = config.num_hidden_layers, config.hidden_size, config.vocab_size
        own, kinds = weights.under(body), getattr(config, "layer_types", None) or [None] * self.depth
        copies = [f"{body}.embed_tokens.weight", *["lm_head.weight"] * tied]
        table = next(filter(weights.has, copies), copies[0])  # a checkpoint may keep either of two tied weights
        self._table = weights.take(table, self.width, self.hidden)
        # transformers rounds the scale to the model's precision, and so did training.
        self._token_scale = traits.token_scale and torch.tensor(traits.token_scale, dtype=weights.dtype).item()
        self._rotaries = {
            kind: Rotary(config, kind, self.heads.size, weights.device, traits.axes) for kind in ropes_of(config)
        }
        self._layers = [Layer(config, own.under(f"layers.{i}"), traits, kinds[i]) for i in range(self.depth)]
        self._norm = Norm(own.take("norm.weight", self.hidden), config.rms_norm_eps)
        shared = tied and (table == "lm_head.weight" or not weights.has("lm_head.weight"))
        self._head = Linear(self._table if shared else weights.take("lm_head.weight", self.width, self.hidden))

    def forward(self, step: Step) -> Tensor:
        x = F.embedding(step.ids, self._table)
        if self._token_scale:
            x *= self._token_scale
        planes = [] if step.embeddings is None else list(step.embeddings.unbind(1))
        if planes:
            x[step.embedded] = planes.pop(0)
        turns, wanted = {kind: rotary(step.positions) for kind, rotary in self._rotaries.items()}, step.wanted
        for layer, cache in zip(self._layers, step.caches, strict=True):
            step.beat()
            attended = layer.attend(x, step, turns[layer.rope], cache)
            if layer is self._layers[-1] and wanted is not None and not planes:
                # The other tokens have left their keys and values, and nothing more is needed of them.
                return layer.finish(x[wanted], attended[wanted]) if len(wanted) else x[:0]
            x = layer.finish(x, attended)
            if planes:
                x[step.embedded] += planes.pop(0)
        return x if wanted is None else x[wanted]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden, self._norm)
