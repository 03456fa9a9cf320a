"""`rotary.rotate` on a CPU in float32, in Numba. It works in place."""

from typing import Any

import numpy as np
from numba import carray

from tercet_core.kernels.launch import Kernel, arguments, shares
from tercet_core.kernels.vectors import copy, inner, pointer, rms_norm, scratch
from tercet_core.pages import PAGE

TOKENS_AT_ONCE = 16
_CALL = arguments(
    "qkv tokens heads kv_heads size cos sin turned cache page_stride head_stride token_stride slots slot_stride norm",
    "eps",
)


@inner
def _rotate_token(call: Any, token: int, before: Any) -> None:
    size, half, first_value = call.size, call.turned // 2, call.heads - call.kv_heads
    cos, sin = pointer(call.cos, np.float32) + token * call.turned, pointer(call.sin, np.float32) + token * call.turned
    heads = pointer(call.qkv, np.float32) + token * call.heads * size
    for head in range(first_value):
        x = heads + head * size
        if call.norm:
            rms_norm(x, pointer(call.norm, np.float32) + head * size, size, call.eps)
        copy(before, x + half, half)
        copy(before + half, x, half)
        for column in range(call.turned):
            x[column] = x[column] * cos[column] + before[column] * sin[column]
    for head in range(call.kv_heads if call.cache else 0):
        slot = pointer(call.slots, np.int32)[token * call.slot_stride]
        cell = slot // PAGE * call.page_stride + head * call.head_stride + slot % PAGE * call.token_stride
        copy(pointer(call.cache, np.float32) + cell, heads + (first_value - call.kv_heads + head) * size, size)
        copy(pointer(call.cache, np.float32) + cell + size, heads + (first_value + head) * size, size)


def _rotate(record: Any) -> None:
    call = carray(record, 1, _CALL)[0]
    before = scratch(call.size)
    for item, _ in shares(record, -(-call.tokens // TOKENS_AT_ONCE)):
        for token in range(item * TOKENS_AT_ONCE, min((item + 1) * TOKENS_AT_ONCE, call.tokens)):
            _rotate_token(call, token, before)


KERNEL = Kernel(_rotate, _CALL, PAGE)
