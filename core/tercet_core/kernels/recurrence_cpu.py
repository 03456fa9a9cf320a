"""`recurrence` on a CPU, in Numba: the equations as they stand, a token at a time, on the state where it lies.

Each line of a matrix moves on by itself, so a few lines go through all of a run's tokens while they are in the cache.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import carray
from torch import Tensor

from tercet_core.batch import Run
from tercet_core.kernels.launch import Kernel, address, arguments, shares
from tercet_core.kernels.recurrence import Rule, StatePool
from tercet_core.kernels.vectors import NARROW, copy, inner, load, pointer, spread, store, total, zeros

_LINES = 32
_FORGOTTEN = -40.0  # a logarithm; far below it, products are denormal and slow
_TOKEN, _COUNT, _FRESH, _SOURCE, _TARGET = map(int, (Run.TOKEN, Run.COUNT, Run.FRESH, Run.SOURCE, Run.TARGET))
_RUN_COLUMNS = int(Run.COLUMNS)
_CALL = arguments(
    """runs run_count table pool shares share_lines groups heads keys values tap_count delta channels input_lines lines
    layer inputs input_stride steps step_stride taps bias rates step_biases skips mixed out"""
)


class CpuRecurrence:
    def __init__(self, pool: StatePool, runs: Tensor, table: Tensor, parents: Tensor) -> None:
        listed, shape = runs.numpy(), pool.shape
        self._pool, self._table, self._runs = pool, table, listed[listed[:, Run.COUNT] > 0]
        self._runs[:, Run.SOURCE] += self._runs[:, Run.FORK] * parents.numpy()[self._runs[:, Run.TOKEN]]
        arrays = (self._runs.ctypes.data, len(self._runs), address(table, torch.int32), pool.lines.data_ptr())
        self._own = (*arrays, *pool.lines.shape[1:3], *shape, shape.channels, shape.input_lines, shape.lines)

    def __call__(self, inputs: Tensor, steps: Tensor, rule: Rule, layer: int) -> Tensor:
        shape, wide, steps = self._pool.shape, inputs.float(), steps.float()
        weights = [None if weight is None else weight.float() for weight in rule]
        mixed = wide.new_zeros(inputs.shape)
        out = wide.new_zeros(len(inputs), shape.groups * shape.heads * shape.values)
        whole = (0 if tensor is None else address(tensor, torch.float32) for tensor in (*weights, mixed, out))
        values = (*self._own, layer, wide.data_ptr(), wide.stride(0), steps.data_ptr(), steps.stride(0), *whole)
        _CONVOLVE(*values)
        F.silu(mixed, inplace=True)
        _ADVANCE(*values)
        return out.to(inputs.dtype)


@inner
def _line(call: Any, pages: int, group: int, line: int) -> Any:
    """One of a group's lines, in the state whose pages start at this place in the table."""
    groups = call.groups // call.shares
    line += (call.layer * groups + group % groups) * call.lines
    page = pointer(call.table, np.int32)[pages + line // call.share_lines]
    share = page * call.shares + group // groups
    return pointer(call.pool, np.float32) + (share * call.share_lines + line % call.share_lines) * call.keys


@inner
def _convolve_group(call: Any, run: Any, group: int) -> None:
    earlier, width, first_line = call.tap_count - 1, call.input_lines * call.keys, call.heads * call.values
    history, first, all_channels = zeros(earlier * width), group * call.channels, call.groups * call.channels
    for line in range(0 if run[_FRESH] else earlier * call.input_lines):
        copy(history + line * call.keys, _line(call, run[_SOURCE], group, first_line + line), call.keys)
    inputs = pointer(call.inputs, np.float32) + run[_TOKEN] * call.input_stride + first
    for token in range(run[_COUNT]):
        mixed = pointer(call.mixed, np.float32) + (run[_TOKEN] + token) * all_channels + first
        copy(mixed, pointer(call.bias, np.float32) + first, call.channels if call.bias else 0)
        for tap in range(call.tap_count):
            place, weights = token + tap, pointer(call.taps, np.float32) + tap * all_channels + first
            x = history + place * width if place < earlier else inputs + (place - earlier) * call.input_stride
            for channel in range(call.channels):
                mixed[channel] += weights[channel] * x[channel]
    for place in range(run[_COUNT], run[_COUNT] + earlier):
        x = history + place * width if place < earlier else inputs + (place - earlier) * call.input_stride
        copy(history + (place - run[_COUNT]) * width, x, call.channels)
    for line in range(earlier * call.input_lines):
        copy(_line(call, run[_TARGET], group, first_line + line), history + line * call.keys, call.keys)


@inner
def _dot(a: Any, b: Any, count: int) -> Any:
    sums = spread(0, NARROW)
    for place in range(0, count, NARROW):
        sums = sums + load(a + place, NARROW) * load(b + place, NARROW)
    return total(sums)


@inner
def _advance_lines(call: Any, run: Any, head: int, first: int, count: int) -> None:
    """`head` counts those of all groups, and `first` is a line of its matrix."""
    keys, group, heads = call.keys, head // call.heads, call.groups * call.heads
    lines, start, one = zeros(count * keys), head % call.heads * call.values + first, np.float32(1)
    for line in range(0 if run[_FRESH] else count):
        copy(lines + line * keys, _line(call, run[_SOURCE], group, start + line), keys)
    for token in range(run[_TOKEN], run[_TOKEN] + run[_COUNT]):
        q = pointer(call.mixed, np.float32) + (token * call.groups + group) * call.channels
        k, v, raw = q + keys, q + 2 * keys + start, pointer(call.steps, np.float32) + token * call.step_stride + head
        y = pointer(call.out, np.float32) + (token * heads + head) * call.values + first
        step = raw[0] + pointer(call.step_biases, np.float32)[head]
        step = max(step, np.float32(0)) + np.log1p(np.exp(-abs(step)))
        fade = np.float32(np.exp(max(step * pointer(call.rates, np.float32)[head], _FORGOTTEN)))
        gain, recall, scale, skip = step, np.float32(0), one, np.float32(0)
        if call.delta:  # q and k stay as they are, and their lengths go into these factors
            unit = np.float32(1 / np.sqrt(_dot(k, k, keys) + 1e-6))
            gain, recall = unit / (one + np.exp(-raw[heads])), unit * fade
            scale = np.float32(1 / np.sqrt((_dot(q, q, keys) + 1e-6) * keys))
        else:
            skip = pointer(call.skips, np.float32)[head]
        for line in range(count):  # apart from the next loop, so that no line waits for its own sum
            y[line] = gain * (v[line] - recall * _dot(lines + line * keys, k, keys) if call.delta else v[line])
        for line in range(count):
            own, u, sums = lines + line * keys, spread(y[line], NARROW), spread(0, NARROW)
            for key in range(0, keys, NARROW):
                moved = load(own + key, NARROW) * spread(fade, NARROW) + u * load(k + key, NARROW)
                store(own + key, moved)
                sums = sums + moved * load(q + key, NARROW)
            y[line] = total(sums) * scale + skip * v[line]
    for line in range(count):
        copy(_line(call, run[_TARGET], group, start + line), lines + line * keys, keys)


def _convolve(record: Any) -> None:
    call = carray(record, 1, _CALL)[0]
    for item, _ in shares(record, call.run_count * call.groups):
        _convolve_group(call, pointer(call.runs, np.int32) + item // call.groups * _RUN_COLUMNS, item % call.groups)


def _advance(record: Any) -> None:
    call = carray(record, 1, _CALL)[0]
    heads = call.groups * call.heads
    for item, _ in shares(record, call.run_count * heads):
        run = pointer(call.runs, np.int32) + item // heads * _RUN_COLUMNS
        for first in range(0, call.values, _LINES):
            _advance_lines(call, run, item % heads, first, min(call.values - first, _LINES))


_CONVOLVE, _ADVANCE = (Kernel(body, _CALL, list(Run)) for body in (_convolve, _advance))
