"""A tower's blocks under timm's names, as Qwen's towers and RADIO have them."""

from collections.abc import Callable

from torch import Tensor

from tercet_core.models.blocks import GeluMLP, Linear
from tercet_core.models.vision import GatedVisionMLP, VisionBlock
from tercet_core.models.weights import Weights

EPS = 1e-6

Norms = Callable[[Weights, int, float], Callable[[Tensor], Tensor]]
MLPs = Callable[[Weights], GeluMLP | GatedVisionMLP]


def timm_blocks(weights: Weights, depth: int, heads: int, hidden: int, norm: Norms, mlp: MLPs) -> list[VisionBlock]:
    return [
        VisionBlock(
            heads,
            norm(own.under("norm1"), hidden, EPS),
            Linear.load(own, hidden, {"attn.qkv": 3 * hidden}, bias=True),
            Linear.load(own, hidden, {"attn.proj": hidden}, bias=True),
            norm(own.under("norm2"), hidden, EPS),
            mlp(own.under("mlp")),
        )
        for own in (weights.under(f"blocks.{i}") for i in range(depth))
    ]
