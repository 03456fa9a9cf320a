"""Matrix products on a CPU, through the fastest of the libraries that torch carries."""

from collections.abc import Callable

import torch
from torch import Tensor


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
        return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
    return None
