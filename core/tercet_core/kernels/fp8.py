"""Products in 8-bit floats, with one scale for each row of the weight and of the input."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.devices import runs_triton
from tercet_core.kernels.chain import await_inputs, chained

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
_LEAST_SCALE = 1e-20  # of a row of zeros


def check_device(device: torch.device) -> None:
    """Before Ada, Triton cannot so much as load this type."""
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        raise StartError(
            f"FP8 needs a GPU of compute capability 8.9 or more, and {device} has {capability[0]}.{capability[1]}. "
            "Leave out --quantization and --kv-cache-dtype; an FP8 checkpoint loads without them."
        )


def fits(weight: Tensor) -> bool:
    """The tensor cores take rows that start on 16 bytes."""
    return not any(size % 16 for size in weight.shape)


def product(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias, where `weight` and `scales` come from `quantise`."""
    codes, own_scales = quantise(x.reshape(-1, x.shape[-1]))
    if x.is_cuda and x.dtype == torch.bfloat16:
        out = torch._scaled_mm(codes, weight.T, own_scales, scales.T, bias, out_dtype=x.dtype, use_fast_accum=True)
    else:
        out = F.linear(codes.float() * own_scales, weight.float() * scales, bias if bias is None else bias.float())
    return out.to(x.dtype).view(*x.shape[:-1], len(weight))


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, width] as 8-bit floats, and the [rows, 1] scales that bring them back."""
    if not runs_triton(x.device):
        return quantise_torch(x)
    codes, scales = x.new_empty(x.shape, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
    block = triton.next_power_of_2(x.shape[1])
    options = {"num_warps": min(max(block // 512, 1), 16), **chained(x.device)}
    _quantise[(len(x),)](x.contiguous(), codes, scales, LARGEST, _LEAST_SCALE, x.shape[1], block, **options)
    return codes, scales


def quantise_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = (x.abs().amax(1, keepdim=True).float() / LARGEST).clamp_(min=_LEAST_SCALE)
    return narrow(x / scales), scales


def narrow(x: Tensor) -> Tensor:
    """Past its range the type has only NaN, where a GPU's own conversion gives the largest number."""
    return x.clamp(-LARGEST, LARGEST).to(FP8)


@triton.jit
def _quantise(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    LARGEST: tl.constexpr,
    LEAST_SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    column = tl.arange(0, BLOCK)
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(x + place, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)) / LARGEST, LEAST_SCALE)
    tl.store(scales + tl.program_id(0), scale)
    tl.store(codes + place, row / scale, column < WIDTH)
