"""Checkpoints that store weights as 8-bit floats, with a scale for each tensor, row or block."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import triton
from torch import Tensor

from tercet_common.errors import StartError

SCALES = ("_scale_inv", "_scale")
"""What follows a weight's name in that of its scales. Whatever the names say, both kinds multiply."""
UNUSED = r".*\.(input_scale(_ub)?|activation_scale|output_scale|[qkv]_scale|kv_scale|prob_scale)$"
"""Scales of inputs and of the KV cache, for rounding that a widened weight has no need of."""


def stated_apart(folder: Path) -> dict[str, Any] | None:
    """NVIDIA's ModelOpt may write a file of its own in place of a `quantization_config`."""
    if not (file := folder / "hf_quant_config.json").exists():
        return None
    try:
        stated = json.loads(file.read_bytes())["quantization"]
        return stated | {"quant_method": "modelopt"} if stated["quant_algo"] else None
    except (KeyError, TypeError, ValueError) as error:
        raise StartError(f"{file} is not valid: {error!r}") from None


def check(stated: Mapping[str, Any]) -> None:
    """Refuse any other `quantization_config`."""
    method = stated.get("quant_method", "unnamed")
    groups = [group.get("weights") or {} for group in (stated.get("config_groups") or {}).values()]
    if method == "compressed-tensors":
        known = not stated.get("transform_config") and all(
            (group.get("type"), group.get("num_bits")) == ("float", 8) for group in groups
        )
    else:
        known = method in ("fp8", "fbgemm_fp8") or (method, stated.get("quant_algo")) == ("modelopt", "FP8")
    blocks = [stated.get("weight_block_size"), *(g.get("block_structure") or [g.get("group_size")] for g in groups)]
    if not known or any(side & (side - 1) for block in blocks for side in block or () if side):
        kind = " ".join(filter(None, (method, stated.get("quant_algo"))))
        raise StartError(
            f"The checkpoint's quantisation ({kind}) is not supported. Use an FP8 or unquantised checkpoint."
        )


def widen(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """In float32. A block's sides are powers of two, and the last one may be cut short."""
    scales = scales.view(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    sides = [triton.next_power_of_2(triton.cdiv(*pair)) for pair in zip(codes.shape, scales.shape, strict=False)]
    if not scales.is_floating_point() or scales.shape != tuple(map(triton.cdiv, codes.shape, sides)):
        raise StartError(f"The scales of the weight {name} ({scales.dtype}, {tuple(scales.shape)}) do not fit it.")
    scales = scales.float()
    for axis, (side, size) in enumerate(zip(sides, codes.shape, strict=True)):
        if scales.shape[axis] > 1:
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, size)
    return codes.float().mul_(scales)
