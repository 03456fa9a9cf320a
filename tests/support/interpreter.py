"""Triton's interpreter keeps bfloat16 as 16-bit integers, and would multiply those. It also gives a comparison the
type of its operands, and then refuses it as a mask. Here it learns better."""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

_TYPES = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}


def _widened(value):
    if value.dtype.scalar not in _TYPES:
        return value
    with torch._C.DisableTorchFunction():
        data = torch.from_numpy(np.array(value.data)).view(_TYPES[value.dtype.scalar][0]).float().numpy()
    return TensorHandle(data, tl.float32)


def _rounded(value, kind):
    """To the nearest number. Like a GPU's conversion, that to 8 bits stops at the largest."""
    floats, bits = _TYPES[kind]
    most = torch.finfo(floats).max if floats.itemsize == 1 else np.inf
    with torch._C.DisableTorchFunction():
        data = torch.from_numpy(np.array(value.data, np.float32)).clamp(-most, most).to(floats).view(bits).numpy()
    return TensorHandle(data, kind)


@functools.cache
def mend_interpreter():
    cast, combine, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def convert(builder, value, kind, rounding=None):
        value = _widened(value)
        return _rounded(value, kind.scalar) if kind.scalar in _TYPES else cast(builder, value, kind)

    def binary(builder, a, b, operation):
        result = combine(builder, _widened(a), _widened(b), operation)
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return _rounded(result, a.dtype.scalar) if a.dtype.scalar in _TYPES else result

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.binary_op = binary
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, _widened(a), _widened(b), *rest)
    # A quarter of its time would go to overflow checks, whose results it reads only in debug mode.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
