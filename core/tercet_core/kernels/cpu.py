"""Matrix products on a CPU, through the fastest of the libraries that torch carries."""

from collections.abc import Callable

import torch
from torch import Tensor

KEYS_ROUNDED = 128  # oneDNN compiles a kernel for each shape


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


def suits_products(x: Tensor, keys: int) -> bool:
    """Whether `attend` beats torch's fused attention, given many queries."""
    return keys >= 512 and keys % KEYS_ROUNDED == 0 and x.is_cpu and x.dtype == torch.float32


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, out: Tensor, last_keys_mask: Tensor | None = None
) -> None:
    """Attention as two oneDNN products a head, in pieces that stay in the cache.

    `queries` and `out` are [tokens, KV heads, group, size], `keys` and `values` [KV heads, keys, size], and the mask
    [tokens * group, some keys].
    """
    tokens, heads, group, size = queries.shape
    step = max((1 << 20) // (keys.shape[1] * group), 128)
    for head in range(heads):
        scaled, turned = keys[head] * scale, values[head].T.contiguous()
        for start in range(0, tokens, step):
            weights = _product(queries[start : start + step, head].reshape(-1, size).contiguous(), scaled)
            if last_keys_mask is not None:
                weights[:, -last_keys_mask.shape[1] :] += last_keys_mask[start * group : (start + step) * group]
            out[start : start + step, head] = _product(torch.softmax(weights, 1, out=weights), turned).view(
                -1, group, size
            )
