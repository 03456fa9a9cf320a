"""Matrix products on a CPU, through the fastest of the libraries that torch carries."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LONG = 256


def packed_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """x @ weight.T + bias, with the weight laid out for a library's kernels. None if no library takes its type."""
    if weight.dtype == torch.float32 and "fbgemm" in torch.backends.quantized.supported_engines:
        # Most checkpoints hold 16-bit numbers. Kept at that size they take half the time to read, and FBGEMM widens
        # them as it goes: inputs, products and sums are all float32.
        error = torch.dist(weight.half().float(), weight)
        if error <= weight.norm() * 2**-24:  # less than float32's own rounding
            halves = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
            return lambda x: torch.ops.quantized.linear_dynamic_fp16.default(x, halves)
    if weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        return lambda x: _product(x, packed, bias)
    return None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def suits_products(x: Tensor) -> bool:
    """Whether `attend` can take it. With LONG queries and keys or more, it beats torch's fused attention."""
    return x.is_cpu and x.dtype == torch.float32


class Tile(NamedTuple):
    """Queries that attend together, few enough that their weights stay in the cache."""

    rows: slice
    keys: int  # the first this many
    mask: Tensor | None = None  # added to the last of them


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, tiles: Sequence[Tile] = ()) -> Tensor:
    """Attention over [heads, count, size] as two oneDNN products a tile. By default every query sees every key."""
    step = max((1 << 20) // keys.shape[1], 128)
    tiles = tiles or [Tile(slice(start, start + step), keys.shape[1]) for start in range(0, queries.shape[1], step)]
    results = []
    for q, k, v in zip((queries * scale).contiguous(), keys.contiguous(), values.contiguous(), strict=True):
        for rows, count, mask in tiles:
            weights = _product(q[rows], k[:count])
            if mask is not None:
                weights[:, count - mask.shape[1] :].add_(mask)
            results.append(_product(torch.softmax(weights, 1, out=weights), v[:count].T))
    return torch.cat(results).view(queries.shape)
