"""Programmatic dependent launch: from Hopper on, a kernel can start while the one before it ends.

A decode step is hundreds of short kernels, so the gaps between them count. A kernel launched with `chained(device)`
calls `await_inputs` before it touches anything that an earlier kernel wrote or reads.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def chained(device: torch.device) -> dict[str, bool]:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
