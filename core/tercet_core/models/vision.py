"""What vision towers share. A tower pauses after each block, so that a worker can fit decode steps in between."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.devices import upload
from tercet_core.kernels.attention_cpu import dense_attention
from tercet_core.kernels.pointwise import rms_norm
from tercet_core.kernels.rotary import Turn, rotate
from tercet_core.models.blocks import GeluMLP, LayerNorm, Linear, check_activation
from tercet_core.models.weights import Weights

_PATCHES_AT_ONCE = 32768


@dataclass(slots=True)
class Picture:
    """An image, cut and sized for a tower. It is scaled and normalised on the device."""

    pixels: np.ndarray  # from 0 to 255, as a rule uint8, laid out as the family likes
    text: str  # what takes the place of the image's marker in a prompt
    grid: tuple[int, ...] = ()


Encoding = Generator[float, None, Tensor]
"""Yields the operations that it has just launched, and returns [tokens, planes, hidden] of all its pictures."""


class Tower(Protocol):
    def __call__(self, pictures: Sequence[Picture]) -> Encoding: ...


def channels_of(image: Image) -> Tensor:
    """[channels, height, width], in bytes."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def patches(tiles: Tensor, side: int) -> Tensor:
    """[tiles, channels, height, width] to [patches, channels, values], tile by tile and row by row."""
    return tiles.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).reshape(-1, 3, side * side)


def fold(tiles: Tensor, square: int) -> Tensor:
    """Joins each square of neighbours in [tiles, side, side, hidden] into one token. Zeros fill the last squares."""
    if spare := -tiles.shape[1] % square:
        tiles = F.pad(tiles, (0, 0, 0, spare, 0, spare))
    return tiles.unflatten(2, (-1, square)).unflatten(1, (-1, square)).transpose(2, 3).flatten(3)


def end_rows(grid: Tensor, end: Tensor) -> Tensor:
    """[rows, columns, hidden] to [tokens, hidden], with `end` after each row."""
    return torch.cat([grid, end.expand(len(grid), 1, -1)], dim=1).flatten(0, 1)


def join_tiles(tiles: Tensor, rows: int, columns: int) -> Tensor:
    """[rows * columns, side, side, hidden] to [rows * side, columns * side, hidden]."""
    return tiles.unflatten(0, (rows, columns)).transpose(1, 2).flatten(2, 3).flatten(0, 1)


def blocks_run(config: Any, feature_layer: int | list[int]) -> int:
    """How many of a tower's blocks come before the features that its model takes."""
    if not isinstance(feature_layer, int):
        raise StartError(
            f"The vision_feature_layer {feature_layer} is not supported. Use a model that takes one layer."
        )
    return feature_layer % (config.num_hidden_layers + 1)


class Normaliser:
    def __init__(self, image_processor: Any, dtype: torch.dtype, device: torch.device) -> None:
        scale = image_processor.rescale_factor if image_processor.do_rescale else 1.0
        mean, std = (image_processor.image_mean, image_processor.image_std) if image_processor.do_normalize else (0, 1)
        self._mean = (torch.tensor(mean, device=device) / scale).view(-1, 1)
        self._std = (torch.tensor(std, device=device) / scale).view(-1, 1)
        self._dtype = dtype

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        """Joins pixels that are [patches, channels, values], and returns [patches, channels * values]."""
        pixels = torch.cat([upload(picture.pixels, self._mean.device) for picture in pictures])
        return ((pixels - self._mean) / self._std).to(self._dtype).flatten(1)


class RMSNorm:
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        self._arguments = (weights.take("weight", size), eps)

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, *self._arguments)


class GatedVisionMLP:
    def __init__(self, weights: Weights, hidden: int, inner: int, activation: str, bias: bool) -> None:
        spare = -inner % 8  # filled with zeros: cuBLAS's fast kernels need rows that start on 16 bytes

        def both(kind: str, *rest: int) -> Tensor:
            parts = (weights.take(f"{name}_proj.{kind}", inner, *rest) for name in ("gate", "up"))
            return torch.cat([torch.cat([part, part.new_zeros(spare, *rest)]) for part in parts])

        self.up = Linear(both("weight", hidden), both("bias") if bias else None)
        down = F.pad(weights.take("down_proj.weight", hidden, inner), (0, spare))
        self.down = Linear(down, weights.take("down_proj.bias", hidden) if bias else None)
        if check_activation(activation) not in ("silu", "gelu"):
            raise StartError(f"The activation {activation} is not supported in this tower; silu and gelu are.")
        self._silu = activation == "silu"

    def inner(self, x: Tensor) -> Tensor:
        if self._silu:
            return self.up.gated(x, None, gelu=False)
        gates, values = self.up(x).chunk(2, dim=1)
        return F.gelu(gates).mul_(values)


class Projector:
    """The two layers between a tower and a language model, as LLaVA has them."""

    def __init__(self, config: Any, weights: Weights) -> None:
        hidden, bias = config.text_config.hidden_size, config.multimodal_projector_bias
        self._up = Linear.load(weights, config.vision_config.hidden_size, {"linear_1": hidden}, bias)
        self._down = Linear.load(weights, hidden, {"linear_2": hidden}, bias)
        self._activation = check_activation(config.projector_hidden_act)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._up.activated(x, self._activation))


@dataclass(slots=True)
class VisionBlock:
    heads: int
    before_attention: Callable[[Tensor], Tensor]
    qkv: Linear
    out: Linear
    before_mlp: Callable[[Tensor], Tensor]
    mlp: GeluMLP | GatedVisionMLP

    def __call__(
        self, x: Tensor, lengths: Sequence[int], turn: Turn | None = None, visible: Tensor | None = None
    ) -> Generator[float, None, Tensor]:
        """`x` is [patches, hidden]: runs of `lengths` patches, each of which attends to itself, or to those of its
        patches that are `visible`."""
        qkv = self.qkv(self.before_attention(x)).view(len(x), 3 * self.heads, -1)
        qk = rotate(qkv, self.heads, turn, None, None) if turn else qkv
        heads = (qk[:, : self.heads], qk[:, self.heads : 2 * self.heads], qkv[:, 2 * self.heads :])
        attended, start = [], 0
        for length, alike in groupby(lengths):
            end = start + length * len(list(alike))
            q, k, v = (part[start:end] for part in heads)
            if visible is None and x.is_cpu and x.dtype == torch.float32:
                attended.append(dense_attention(q, k, v, length))
            else:
                q, k, v = (part.unflatten(0, (-1, length)).transpose(1, 2) for part in (q, k, v))
                mask = None if visible is None else visible[start:end].view(-1, 1, 1, length)
                attended.append(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(end - start, -1))
            start = end
        x = self.out.add_to(x, attended[0] if len(attended) == 1 else torch.cat(attended))
        x = self.mlp.down.add_to(x, self.mlp.inner(self.before_mlp(x)))
        weights = self.qkv.size + self.out.size + self.mlp.up.size + self.mlp.down.size
        yield 2.0 * len(x) * weights + 4.0 * x.shape[1] * sum(length**2 for length in lengths)
        return x


class TileEncoder:
    """The patch embedding and the blocks of CLIP or SigLIP, which see square tiles one by one."""

    def __init__(self, config: Any, weights: Weights, depth: int, class_token: bool = False) -> None:
        """Only the first `depth` blocks are run."""
        hidden, patch, own = config.hidden_size, config.patch_size, weights.under("embeddings")
        self.side: int = config.image_size // patch
        self.positions = own.take("position_embedding.weight", self.side**2 + class_token, hidden)
        kernel = own.take("patch_embedding.weight", hidden, 3, patch, patch)
        self.embed = Linear(kernel.flatten(1), None if class_token else own.take("patch_embedding.bias", hidden))
        own.skip("position_ids")
        self._blocks = first_blocks(config, weights.under("encoder.layers"), depth, _tile_block)

    def __call__(self, tiles: Tensor, visible: Tensor | None = None) -> Generator[float, None, Tensor]:
        return run_tiles(self._blocks, tiles, visible)


def run_tiles(
    blocks: Sequence[VisionBlock], tiles: Tensor, visible: Tensor | None = None
) -> Generator[float, None, Tensor]:
    """`tiles` is [tiles, patches, hidden], as is the result. `visible` is [tiles, patches]."""
    length, results = tiles.shape[1], []
    count = max(_PATCHES_AT_ONCE // length, 1) if tiles.is_cuda else 1  # a CPU is fastest on what fits its cache
    for start in range(0, len(tiles), count):
        x = tiles[start : start + count].flatten(0, 1)
        seen = None if visible is None else visible[start : start + count].flatten()
        for block in blocks:
            x = yield from block(x, [length] * (len(x) // length), visible=seen)
        results.append(x)
    return (results[0] if len(results) == 1 else torch.cat(results)).view_as(tiles)


def first_blocks(
    config: Any, weights: Weights, depth: int, load: Callable[[Any, Weights], VisionBlock]
) -> list[VisionBlock]:
    """The later ones' weights go unread."""
    for unused in range(depth, config.num_hidden_layers):
        weights.skip_all(rf"{unused}\.")
    return [load(config, weights.under(str(i))) for i in range(depth)]


def _tile_block(config: Any, weights: Weights) -> VisionBlock:
    hidden, attention = config.hidden_size, weights.under("self_attn")
    return VisionBlock(
        config.num_attention_heads,
        LayerNorm(weights.under("layer_norm1"), hidden, config.layer_norm_eps),
        Linear.load(attention, hidden, dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden), bias=True),
        Linear.load(attention, hidden, {"out_proj": hidden}, bias=True),
        LayerNorm(weights.under("layer_norm2"), hidden, config.layer_norm_eps),
        GeluMLP(weights.under("mlp"), ("fc1", "fc2"), (hidden, config.intermediate_size, hidden), config.hidden_act),
    )


def stretched_places(count: int, learned: int) -> Tensor:
    """Each of `count` patches along a side takes the learned position whose share of the side it starts in."""
    starts = torch.arange(count) * (1.0 / torch.tensor(count))
    return torch.bucketize(starts, torch.arange(1 / learned, 1.0, 1 / learned), right=True)
