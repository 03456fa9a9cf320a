"""Encoder-decoder models.

The text encoder is a tower, and its output the prompt's embeddings. Prefill only projects those to each layer's keys
and values, so a group's prompt pages are its cross-attention KV and its tails are its self-attention KV.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tercet_core.batch import ranks
from tercet_core.devices import upload
from tercet_core.kernels.attention import Heads, Reach
from tercet_core.kernels.rotary import Store, rotate
from tercet_core.models.blocks import Linear
from tercet_core.models.decoder import LanguageModel, Step
from tercet_core.models.family import TowerFamily
from tercet_core.models.vision import Encoding, Picture, Tower
from tercet_core.models.weights import Weights

Function = Callable[[Tensor], Tensor]


@dataclass(slots=True)
class Sublayer:
    """x + last(middle(first(x))), with a norm before or after. The middle is attention, or nothing."""

    first: Function
    last: Linear
    norm: Function
    norm_first: bool

    def enter(self, x: Tensor) -> Tensor:
        return self.first(self.norm(x) if self.norm_first else x)

    def leave(self, x: Tensor, inner: Tensor) -> Tensor:
        x = self.last.add_to(x, inner)
        return x if self.norm_first else self.norm(x)


@dataclass(slots=True)
class Block:
    attention: Sublayer  # `first` gives Q, K and V
    mlp: Sublayer
    cross: tuple[Sublayer, Linear] | None  # `first` gives Q; the projection gives the prompt's K and V


@dataclass(slots=True)
class Stack:
    heads: Heads
    embed: Callable[[Tensor, Tensor], Tensor]  # from ids and positions
    blocks: list[Block]
    finish: Function
    scale: float
    bias: Tensor | None = None
    """[heads, 2 * most + 1], by how far a key lies behind its query, from -most to most."""


class Seq2SeqFamily(TowerFamily):
    def stack(self, weights: Weights, decoder: bool) -> Stack:
        raise NotImplementedError

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _TextEncoder(self.stack(weights, decoder=False), weights.device)


class _TextEncoder:
    def __init__(self, stack: Stack, device: torch.device) -> None:
        self._stack = stack
        self._device = device

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        """Each picture's pixels are the token ids of a prompt."""
        stack, lengths = self._stack, [len(picture.pixels) for picture in pictures]
        ids = np.concatenate([picture.pixels for picture in pictures])
        x = stack.embed(*upload(np.stack([ids, ranks(np.array(lengths))]), self._device))
        bias = None
        if stack.bias is not None:
            places, most = torch.arange(max(lengths), device=self._device), stack.bias.shape[1] // 2
            bias = stack.bias.to(x.dtype)[None, :, (places[:, None] - places).clamp(-most, most) + most]
        for block in stack.blocks:
            attended = []
            for qkv in block.attention.enter(x).view(len(x), 3, 1, -1, stack.heads.size).split(lengths):
                mask = None if bias is None else bias[..., : len(qkv), : len(qkv)].contiguous()
                q, k, v = qkv.permute(1, 2, 3, 0, 4)
                heads = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=stack.scale)
                attended.append(heads[0].transpose(0, 1).flatten(1))
            x = block.attention.leave(x, torch.cat(attended))
            x = block.mlp.leave(x, block.mlp.enter(x))
            yield 2.0 * len(x) * (4 * block.attention.last.size + 2 * block.mlp.last.size)
        return stack.finish(x)[:, None]


class Seq2SeqDecoder(LanguageModel):
    cross_attends = True

    def __init__(self, config: Any, stack: Stack, head: Linear) -> None:
        self.heads, self.depth, self.hidden, self.width = (
            stack.heads,
            len(stack.blocks),
            config.d_model,
            config.vocab_size,
        )
        self._stack = stack
        self._head = head
        behind = None if stack.bias is None else stack.bias[:, stack.bias.shape[1] // 2 :].float().contiguous()
        self._reaches = (Reach(stack.scale, bias=behind), Reach(stack.scale))

    def forward(self, step: Step) -> Tensor:
        """The step's last tokens are prompt chunks, with an embedding each. They have no hidden rows."""
        stack, (_, kv_heads, size) = self._stack, self.heads
        source = None if step.embeddings is None else step.embeddings[:, 0]
        rows = len(step.ids) - (0 if source is None else len(source))
        x = stack.embed(step.ids[:rows], step.positions[0, :rows])
        for block, cache in zip(stack.blocks, step.caches, strict=True):
            assert block.cross and step.cross_attention
            step.beat()
            cross, project = block.cross
            if source is not None:
                rotate(
                    project(source).view(len(source), -1, size), kv_heads, None, None, Store(cache, step.slots[rows:])
                )
            if rows:
                qkv = block.attention.enter(x).view(rows, -1, size)
                queries = rotate(qkv, kv_heads, None, None, Store(cache, step.slots[:rows]))
                x = block.attention.leave(x, step.attention(queries, cache, self._reaches[0]))
                x = cross.leave(x, step.cross_attention(cross.enter(x).view(rows, -1, size), cache, self._reaches[1]))
                x = block.mlp.leave(x, block.mlp.enter(x))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._stack.finish(hidden))
