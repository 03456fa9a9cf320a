"""What vision towers share. A tower pauses after each block, so that a worker can fit decode steps in between."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tercet_core.devices import upload
from tercet_core.kernels.rotary import Turn, rotate
from tercet_core.models.blocks import GeluMLP, LayerNorm, Linear


@dataclass(slots=True)
class Picture:
    """An image, cut and sized for a tower. It is scaled and normalised on the device."""

    pixels: np.ndarray  # uint8, laid out as the family likes
    text: str  # what takes the place of the image's marker in a prompt
    grid: tuple[int, ...] = ()


Encoding = Generator[float, None, Tensor]
"""Yields the operations that it has just launched, and returns [tokens, planes, hidden] of all its pictures."""


class Tower(Protocol):
    def __call__(self, pictures: Sequence[Picture]) -> Encoding: ...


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


@dataclass(slots=True)
class VisionBlock:
    heads: int
    before_attention: LayerNorm
    qkv: Linear
    out: Linear
    before_mlp: LayerNorm
    mlp: GeluMLP

    def __call__(self, x: Tensor, lengths: Sequence[int], turn: Turn | None = None) -> Generator[float, None, Tensor]:
        """`x` is [patches, hidden]: runs of `lengths` patches, each of which attends to itself."""
        qkv = self.qkv(self.before_attention(x)).view(len(x), 3 * self.heads, -1)
        qk = rotate(qkv, self.heads, turn, None, None) if turn else qkv
        heads = (qk[:, : self.heads], qk[:, self.heads : 2 * self.heads], qkv[:, 2 * self.heads :])
        attended, start = [], 0
        for length, alike in groupby(lengths):
            end = start + length * len(list(alike))
            q, k, v = (part[start:end].unflatten(0, (-1, length)).transpose(1, 2) for part in heads)
            attended.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(end - start, -1))
            start = end
        x = self.out.add_to(x, attended[0] if len(attended) == 1 else torch.cat(attended))
        x = self.mlp.down.add_to(x, self.mlp.inner(self.before_mlp(x)))
        weights = self.qkv.size + self.out.size + 2 * self.mlp.up.size
        yield 2.0 * len(x) * weights + 4.0 * x.shape[1] * sum(length**2 for length in lengths)
        return x
