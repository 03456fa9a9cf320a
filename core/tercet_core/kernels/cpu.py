"""Matrix products on a CPU, through the fastest of the libraries that torch carries."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEYS_ROUNDED = 128  # oneDNN compiles a kernel for each shape


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, so each layer would fault its activations in anew."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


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


def suits_products(queries: Tensor, keys: int) -> bool:
    """Whether `attend` beats torch's fused attention, for queries [..., count, size]."""
    large = queries.shape[-2] >= 256 and keys % _KEYS_ROUNDED == 0
    return large and queries.is_cpu and queries.dtype == torch.float32


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, last_keys_mask: Tensor | None = None) -> Tensor:
    """Attention over [heads, count, size] as two oneDNN products a head, in pieces that stay in the cache."""
    queries, keys, values = (queries * scale).contiguous(), keys.contiguous(), values.transpose(1, 2).contiguous()
    out, step = torch.empty_like(queries), max((1 << 20) // keys.shape[1], 256)
    for head in range(len(queries)):
        for start in range(0, queries.shape[1], step):
            weights = _product(queries[head, start : start + step], keys[head])
            if last_keys_mask is not None:
                weights[:, -last_keys_mask.shape[1] :] += last_keys_mask[start : start + step]
            out[head, start : start + step] = _product(torch.softmax(weights, 1, out=weights), values[head])
    return out
