"""The language model: a stack of pre-norm layers, each with a mixer, an MLP or both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.devices import runs_triton
from tercet_core.kernels.attention import Attention, Heads, Reach
from tercet_core.kernels.linear import Norm
from tercet_core.kernels.pointwise import rms_norm
from tercet_core.kernels.recurrence import Recurrence, StateShape
from tercet_core.kernels.rotary import HeadNorm, Store, Turn, rotate
from tercet_core.models.blocks import GatedMLP, Linear
from tercet_core.models.rope import Rotary, ropes_of
from tercet_core.models.weights import Weights
from tercet_core.pages import PAGE
from tercet_core.parallel.shard import share_of


@dataclass(slots=True)
class Step:
    """A batch, on the device."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]
    slots: Tensor  # [tokens]
    attention: Attention
    caches: list[Tensor]  # one an attention layer
    beat: Callable[[], None]
    cross_attention: Attention | None = None  # an encoder-decoder's, over the prompt; `attention` then has the tails
    recurrence: Recurrence | None = None
    wanted: Tensor | None = None  # the tokens whose hidden rows are returned; default: all
    embedded: Tensor | None = None  # [n]: the tokens that stand for an embedding
    embeddings: Tensor | None = None  # [n, planes, hidden]: plane 0 is the input, plane i is added after i layers


class LanguageModel:
    """What the step loop needs of a model."""

    heads: Heads
    """This rank's."""
    depth: int
    """How many layers keep keys and values."""
    hidden: int
    width: int
    """Of the logits, which may be more than the tokenizer has ids."""
    cross_attends = False
    state: StateShape | None = None
    """What each layer keeps that is recurrent, on this rank."""
    state_depth = 0

    @property
    def page_shape(self) -> tuple[int, ...]:
        """A page is contiguous across layers, and so is each KV head's share of it."""
        return (self.heads.kv, self.depth, PAGE, 2, self.heads.size)

    def forward(self, step: Step) -> Tensor:
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        """This rank's columns."""
        raise NotImplementedError


def heads_of(config: Any) -> Heads:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Heads(config.num_attention_heads, config.num_key_value_heads, size)


Turns = dict[str | None, Turn]
"""A step's rotary angles, by the keys of `ropes_of`."""


class Mixer(Protocol):
    """The part of a layer that looks across tokens, with its norms."""

    state: StateShape | None
    """None if it keeps keys and values."""
    place: int
    """Among the layers that keep the same kind of cache. The decoder sets it."""

    def mix(self, x: Tensor, step: Step, turns: Turns) -> Tensor:
        """Runs on all of a step's tokens, and leaves what later ones need in the cache."""

    def add_to(self, x: Tensor, mixed: Tensor) -> Tensor:
        """May change `x` in place."""


class MLP(Protocol):
    """The part of a layer that takes each token alone, with its norms."""

    def add_to(self, x: Tensor) -> Tensor:
        """`x` plus the MLP of `x`. May change `x` in place."""


@dataclass(frozen=True)
class Traits:
    """How a language model differs from Llama."""

    # These two make a layer's parts from the config, the layer's weights, these traits and the layer's number.
    mixer: Callable[[Any, Weights, "Traits", int], Mixer | None] | None = None  # default: SelfAttention
    mlp: Callable[[Any, Weights, "Traits", int], MLP | None] | None = None  # default: DenseMLP
    head_norms: bool = False
    qkv_bias: bool = False
    gated_attention: bool = False  # q_proj gives each head a query and then a gate for what it attends to
    merged: bool = False  # the checkpoint has qkv_proj and gate_up_proj
    windows: bool = False  # the config's sliding_window applies: to the layers that its layer_types name, else to all
    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None  # a norm on what attention adds, and
    after_mlp: str | None = None  # one on what the MLP adds
    activation: str | None = None  # default: the config's hidden_act
    attention_scale: float | None = None
    token_scale: float | None = None  # an image's embeddings are not scaled
    axes: Tensor | None = None  # which axis of the positions each rotary frequency reads


def load_norm(config: Any, weights: Weights, name: str) -> Norm:
    return Norm(weights.take(f"{name}.weight", config.hidden_size), config.rms_norm_eps)


def whole_norms(name: str, weight: Tensor) -> Tensor:
    """Where a norm's weight is stored less one. The kernels take the sum in float32, which loses nothing."""
    if not name.endswith("norm.weight"):
        return weight
    return (weight.float() if runs_triton(weight.device) else weight) + 1


class SelfAttention:
    state: StateShape | None = None
    place = 0

    def __init__(self, config: Any, weights: Weights, traits: Traits, index: int) -> None:
        heads, q, kv = weights.shard.attention(heads_of(config))
        self._heads = heads
        own, hidden, bias = weights.under("self_attn"), config.hidden_size, getattr(config, "attention_bias", False)
        kind = config.layer_types[index] if getattr(config, "layer_types", None) else None
        qkv = {"qkv_proj": q + 2 * kv} if traits.merged else {"q_proj": q, "k_proj": kv, "v_proj": kv}
        self._gated = traits.gated_attention
        if self._gated:
            qkv["q_proj"] = weights.shard.cut(config.num_attention_heads, 2 * heads.size, "attention heads")
        window = config.sliding_window if traits.windows and kind != "full_attention" else None
        self._rope = kind if kind in ropes_of(config) else None
        self._before = load_norm(config, weights, "input_layernorm")
        self._after = load_norm(config, weights, traits.after_attention) if traits.after_attention else None
        self._qkv = Linear.load(own, hidden, qkv, bias or traits.qkv_bias)
        self._head_norm = None
        if traits.head_norms:
            of_queries = own.take("q_norm.weight", heads.size).expand(heads.queries, -1)
            of_keys = own.take("k_norm.weight", heads.size).expand(heads.kv, -1)
            self._head_norm = HeadNorm(torch.cat([of_queries, of_keys]), config.rms_norm_eps)
        own.skip("rotary_emb.inv_freq")
        self._reach = Reach(traits.attention_scale or heads.size**-0.5, window)
        self._out = Linear.load(own, q, {"o_proj": hidden}, bias)

    def mix(self, x: Tensor, step: Step, turns: Turns) -> Tensor:
        qkv, cache = self._qkv(x, self._before).view(len(x), -1, self._heads.size), step.caches[self.place]
        if self._gated:
            pairs = 2 * self._heads.queries
            gates, qkv = qkv[:, 1:pairs:2], torch.cat([qkv[:, :pairs:2], qkv[:, pairs:]], dim=1)
        rotated = rotate(qkv, self._heads.kv, turns.get(self._rope), self._head_norm, Store(cache, step.slots))
        attended = step.attention(rotated, cache, self._reach)
        return attended.mul_(gates.sigmoid().flatten(1)) if self._gated else attended

    def add_to(self, x: Tensor, mixed: Tensor) -> Tensor:
        return rms_norm(self._out(mixed), *self._after).add_(x) if self._after else self._out.add_to(x, mixed)


class DenseMLP:
    def __init__(self, config: Any, weights: Weights, traits: Traits, index: int) -> None:
        own, bias = weights.under("mlp"), getattr(config, "mlp_bias", False)
        hidden, inner = config.hidden_size, weights.shard.units(config.intermediate_size)
        up = {"gate_up_proj": 2 * inner} if traits.merged else {"gate_proj": inner, "up_proj": inner}
        self._before = load_norm(config, weights, traits.before_mlp)
        self._after = load_norm(config, weights, traits.after_mlp) if traits.after_mlp else None
        self._mlp = GatedMLP(
            Linear.load(own, hidden, up, bias),
            Linear.load(own, inner, {"down_proj": hidden}, bias),
            traits.activation or config.hidden_act,
        )

    def add_to(self, x: Tensor) -> Tensor:
        inner, down = self._mlp.inner(x, self._before), self._mlp.down
        return rms_norm(down(inner), *self._after).add_(x) if self._after else down.add_to(x, inner)


class Decoder(LanguageModel):
    def __init__(self, config: Any, weights: Weights, body: str, tied: bool, traits: Traits) -> None:
        """`body` is the prefix of all weights but the head's."""
        self.heads = weights.shard.attention(heads_of(config))[0]
        self.hidden, self.width, own = config.hidden_size, config.vocab_size, weights.under(body)
        copies = [f"{body}.embed_tokens.weight", *["lm_head.weight"] * tied]
        table = next(filter(weights.has, copies), copies[0])  # a checkpoint may keep either of two tied weights
        self._table = weights.take(table, self.width, self.hidden)
        # transformers rounds the scale to the model's precision, and so did training.
        self._token_scale = traits.token_scale and torch.tensor(traits.token_scale, dtype=weights.dtype).item()
        self._rotaries = {
            kind: Rotary(config, kind, self.heads.size, weights.device, traits.axes) for kind in ropes_of(config)
        }
        layers = [(config, own.under(f"layers.{i}"), traits, i) for i in range(config.num_hidden_layers)]
        self._layers = [((traits.mixer or SelfAttention)(*of), (traits.mlp or DenseMLP)(*of)) for of in layers]
        self.depth = 0
        for mixer in filter(None, (mixer for mixer, _ in self._layers)):
            if mixer.state:
                mixer.place, self.state, self.state_depth = self.state_depth, mixer.state, self.state_depth + 1
            else:
                mixer.place, self.depth = self.depth, self.depth + 1
            self._last_mixer = mixer
        if not self.depth:
            raise StartError("A model without an attention layer is not supported. Use a hybrid one.")
        self._norm = load_norm(config, own, "norm")
        shared = tied and (table == "lm_head.weight" or not weights.has("lm_head.weight"))
        rows = weights.shard.logits(self.width)
        head = share_of(self._table, rows) if shared else weights.take("lm_head.weight", rows, self.hidden)
        self._head = Linear(head)

    def forward(self, step: Step) -> Tensor:
        x = F.embedding(step.ids, self._table)
        if self._token_scale:
            x *= self._token_scale
        planes = [] if step.embeddings is None else list(step.embeddings.unbind(1))
        if planes:
            x[step.embedded] = planes.pop(0)
        turns, wanted = {kind: rotary(step.positions) for kind, rotary in self._rotaries.items()}, step.wanted
        for mixer, mlp in self._layers:
            step.beat()
            if mixer:
                mixed = mixer.mix(x, step, turns)
                if mixer is self._last_mixer and wanted is not None and not planes:
                    # The other tokens have left their mark in the cache, and nothing more is needed of them.
                    if not len(wanted):
                        return x[:0]
                    x, mixed, wanted = x[wanted], mixed[wanted], None
                x = mixer.add_to(x, mixed)
            if mlp:
                x = mlp.add_to(x)
            if planes:
                x[step.embedded] += planes.pop(0)
        return x if wanted is None else x[wanted]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden, self._norm)
