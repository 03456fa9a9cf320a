"""Mamba-2 and the gated delta rule, in Triton. `recurrence` has the equations.

After the convolution, runs of one token and longer ones each have a launch. A program owns some rows of one head's
matrix, and takes every so-manyth run up to a bound that it reads on the device, so a CUDA graph serves any mix of runs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_core.batch import Run
from tercet_core.kernels.chain import await_inputs, chained
from tercet_core.kernels.recurrence import Rule, StatePool

_ROWS = 32  # of a matrix, in one program
_LONE_AT_ONCE, _LONG_AT_ONCE = 32, 4
_RUN_COLUMNS = tl.constexpr(int(Run.COLUMNS))
_TOKEN, _COUNT, _FRESH = tl.constexpr(int(Run.TOKEN)), tl.constexpr(int(Run.COUNT)), tl.constexpr(int(Run.FRESH))
_SOURCE, _FORK, _TARGET = tl.constexpr(int(Run.SOURCE)), tl.constexpr(int(Run.FORK)), tl.constexpr(int(Run.TARGET))
_UNSPECIALISED = {"do_not_specialize": ["layer"], "do_not_specialize_on_alignment": ["parents"]}


class TritonRecurrence:
    def __init__(
        self, pool: StatePool, runs: Tensor, bounds: Tensor, run_of: Tensor, table: Tensor, parents: Tensor
    ) -> None:
        """`run_of` has each token's run."""
        self._shape = shape = pool.shape
        self._bounds, self._run_of = bounds, run_of
        self._inputs = (pool.lines, runs, table, parents)
        self._sizes = {
            "GROUPS": shape.groups,
            "HEADS": shape.heads,
            "KEYS": shape.keys,
            "VALUES": shape.values,
            "LINES": shape.lines,
            "SHARES": pool.lines.shape[1],
            "ROOM": pool.lines.shape[2],
        } | chained(runs.device)

    def __call__(self, inputs: Tensor, steps: Tensor, rule: Rule, layer: int) -> Tensor:
        shape, tokens = self._shape, len(inputs)
        mixed, heads = inputs.new_empty(inputs.shape), shape.groups * shape.heads
        out = inputs.new_empty(tokens, heads * shape.values)
        _convolve[(tokens, shape.groups, shape.input_lines)](
            inputs,
            mixed,
            rule.taps,
            rule.bias,
            self._run_of,
            *self._inputs,
            layer,
            STRIDE=inputs.stride(0),
            RUN_STRIDE=self._run_of.stride(0),
            TAPS=shape.taps,
            WINDOW=triton.next_power_of_2(shape.taps),
            num_warps=1,
            **self._sizes,
        )
        arguments = (mixed, steps, out, rule.rates, rule.step_biases, rule.skips, self._bounds, *self._inputs, layer)
        sizes = self._sizes | {"STRIDE": steps.stride(0), "DELTA": shape.delta, "ROWS": _ROWS}
        pieces = heads * triton.cdiv(shape.values, _ROWS)
        _advance[(pieces, min(tokens, _LONE_AT_ONCE))](*arguments, BLOCK=1, LEVELS=0, PRECISION=None, **sizes)
        if tokens > 1:
            # Products in full float32 use no tensor cores, and take many registers.
            block, precision = (16, "ieee") if inputs.dtype == torch.float32 else (64, "tf32")
            grid = (pieces, min(tokens // 2, _LONG_AT_ONCE))
            _advance[grid](
                *arguments, BLOCK=block, LEVELS=block.bit_length() - 1, PRECISION=precision, num_stages=2, **sizes
            )
        return out


@triton.jit
def _lines(
    pool: tl.tensor,
    pages: tl.tensor,
    layer: int,
    group: tl.tensor,
    line: tl.tensor,
    GROUPS: tl.constexpr,
    KEYS: tl.constexpr,
    LINES: tl.constexpr,
    SHARES: tl.constexpr,
    ROOM: tl.constexpr,
) -> tl.tensor:
    """Where these lines of a group's state start."""
    OWN: tl.constexpr = GROUPS // SHARES
    place = (layer * OWN + group % OWN) * LINES + line
    page = tl.load(pages + place // ROOM).to(tl.int64)
    return pool + ((page * SHARES + group // OWN) * ROOM + place % ROOM) * KEYS


@triton.jit
def _pages(run: tl.tensor, table: tl.tensor, parents: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Those of the state that a run reads, and of the one that it writes."""
    source = tl.load(run + _SOURCE) + tl.load(run + _FORK) * tl.load(parents + tl.load(run + _TOKEN))
    return table + source, table + tl.load(run + _TARGET)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit(**_UNSPECIALISED)
def _convolve(
    inputs: tl.tensor,
    mixed: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    run_of: tl.tensor,
    pool: tl.tensor,
    runs: tl.tensor,
    table: tl.tensor,
    parents: tl.tensor,
    layer: int,
    STRIDE: tl.constexpr,
    RUN_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    LINES: tl.constexpr,
    SHARES: tl.constexpr,
    ROOM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The program of a run's first token does all that touches the state, so none reads what another has replaced."""
    await_inputs(CHAINED)
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUES
    run, group = runs + tl.load(run_of + tl.program_id(0) * RUN_STRIDE) * _RUN_COLUMNS, tl.program_id(1)
    first, count = tl.load(run + _TOKEN), tl.load(run + _COUNT)
    rank = tl.program_id(0) - first
    if (rank < 0) | (rank >= count) | ((rank > 0) & (rank < TAPS - 1)):
        return

    key = tl.arange(0, KEYS)[None, :]
    tap, channel = tl.arange(0, WINDOW)[:, None], tl.program_id(2) * KEYS + key
    column, inside = group * CHANNELS + channel, (tap < TAPS) & (channel < CHANNELS)
    weight = tl.load(taps + tap * GROUPS * CHANNELS + column, inside, 0.0).to(tl.float32)
    inputs += first.to(tl.int64) * STRIDE + column
    mixed += first.to(tl.int64) * GROUPS * CHANNELS + column
    source, target = _pages(run, table, parents)
    carried, oldest = tl.load(run + _FRESH) == 0, HEADS * VALUES + tl.program_id(2)

    # The first token's program ends with the window after the run's last, whose older part is the next state.
    turns = tl.where(rank == 0, tl.minimum(count, TAPS - 1) + 1, 1)
    for turn in range(turns):
        keeps = (rank == 0) & (turn == turns - 1)
        own = tl.where(keeps, count, rank + turn)
        place = own + tap - (TAPS - 1)
        window = tl.load(inputs + place.to(tl.int64) * STRIDE, inside & (place >= 0) & (place < count), 0.0)
        window = window.to(tl.float32)
        if rank == 0:
            line = oldest + tl.minimum(own + tap, TAPS - 2) * tl.num_programs(2)
            old = _lines(pool, source, layer, group, line, GROUPS, KEYS, LINES, SHARES, ROOM)
            window += tl.load(old + key, inside & (place < 0) & carried, 0.0)
        if keeps:
            line = oldest + tl.minimum(tap, TAPS - 2) * tl.num_programs(2)
            new = _lines(pool, target, layer, group, line, GROUPS, KEYS, LINES, SHARES, ROOM)
            tl.debug_barrier()
            tl.store(new + key, window, inside & (tap < TAPS - 1))
        else:
            x = tl.sum(window * weight, 0, keep_dims=True)
            if bias is not None:
                x += tl.load(bias + column, channel < CHANNELS, 0.0)
            tl.store(mixed + own.to(tl.int64) * GROUPS * CHANNELS, x * tl.sigmoid(x), channel < CHANNELS)


@triton.jit
def _unit_inverse(lower: tl.tensor, BLOCK: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Of one plus the part of `lower` below its diagonal. The diagonal blocks that are done double at each level,
    which is as stable as substitution; a series of powers is not, when keys repeat."""
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where((i > j) & ((i ^ j) >> level == 1), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit(**_UNSPECIALISED)
def _advance(
    mixed: tl.tensor,
    steps: tl.tensor,
    out: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    bounds: tl.tensor,
    pool: tl.tensor,
    runs: tl.tensor,
    table: tl.tensor,
    parents: tl.tensor,
    layer: int,
    BLOCK: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
    STRIDE: tl.constexpr,
    DELTA: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    LINES: tl.constexpr,
    SHARES: tl.constexpr,
    ROOM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A BLOCK of one takes the runs of one token. A larger one takes the others by matrix products, with the state
    transposed. Either reads and writes a state once, so a fork costs nothing."""
    await_inputs(CHAINED)
    PIECES: tl.constexpr = (VALUES + ROWS - 1) // ROWS
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUES
    head, row = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * ROWS + tl.arange(0, ROWS)
    group, key, real = head // HEADS, tl.arange(0, KEYS), row < VALUES
    line, value = head % HEADS * VALUES + tl.minimum(row, VALUES - 1), 2 * KEYS + head % HEADS * VALUES + row
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)
    KEY_AXIS: tl.constexpr = 1 if BLOCK == 1 else 0
    keys, kept = tl.expand_dims(key, 1 - KEY_AXIS), tl.expand_dims(real, KEY_AXIS)
    if BLOCK == 1:
        first_run, end_run = 0, tl.load(bounds)
    else:
        first_run, end_run = tl.load(bounds), tl.load(bounds + 1)
    narrow: tl.constexpr = mixed.dtype.element_ty

    for index in range(first_run + tl.program_id(1), end_run, tl.num_programs(1)):
        run = runs + index * _RUN_COLUMNS
        source, target = _pages(run, table, parents)
        old = _lines(pool, source, layer, group, line, GROUPS, KEYS, LINES, SHARES, ROOM)
        state = tl.load(tl.expand_dims(old, KEY_AXIS) + keys, kept & (tl.load(run + _FRESH) == 0), 0.0)
        token = tl.load(run + _TOKEN).to(tl.int64)
        its_inputs, its_step = mixed + (token * GROUPS + group) * CHANNELS, steps + token * STRIDE + head
        its_out = out + (token * GROUPS * HEADS + head) * VALUES
        if BLOCK == 1:
            q, k = tl.load(its_inputs + key).to(tl.float32), tl.load(its_inputs + KEYS + key).to(tl.float32)
            v = tl.load(its_inputs + value, real, 0.0).to(tl.float32)
            step = _softplus(tl.load(its_step).to(tl.float32) + step_bias)
            state *= tl.exp(rate * step)
            if DELTA:
                q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEYS)
                k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
                beta = tl.sigmoid(tl.load(its_step + GROUPS * HEADS).to(tl.float32))
                u = beta * (v - tl.sum(state * k[None, :], 1))
            else:
                u = step * v
            state += u[:, None] * k[None, :]
            y = tl.sum(state * q[None, :], 1)
            if skips is not None:
                y += tl.load(skips + head) * v
            tl.store(its_out + row, y, real)
        else:
            count, place = tl.load(run + _COUNT), tl.arange(0, BLOCK)
            for start in range(0, count, BLOCK):
                later, present = (start + place).to(tl.int64), start + place < count
                own = (its_inputs + later * GROUPS * CHANNELS)[:, None]
                q = tl.load(own + key[None, :], present[:, None], 0.0)
                k = tl.load(own + KEYS + key[None, :], present[:, None], 0.0)
                v = tl.load(own + value[None, :], present[:, None] & kept, 0.0)
                step = _softplus(tl.load(its_step + later * STRIDE, present, 0.0).to(tl.float32) + step_bias)
                faded = tl.where(present, rate * step, 0.0)
                decay, whole = tl.cumsum(faded, 0), tl.sum(faded)
                between = tl.where(place[:, None] >= place[None, :], decay[:, None] - decay[None, :], -float("inf"))
                between, before = tl.exp(between), state.to(narrow)
                from_start, to_end = tl.exp(decay)[:, None], tl.exp(whole - decay)[:, None]
                if DELTA:
                    wide_q, wide_k = q.to(tl.float32), k.to(tl.float32)
                    q = (wide_q * tl.rsqrt((tl.sum(wide_q * wide_q, 1) + 1e-6) * KEYS)[:, None]).to(narrow)
                    k = (wide_k * tl.rsqrt(tl.sum(wide_k * wide_k, 1) + 1e-6)[:, None]).to(narrow)
                    beta = tl.load(its_step + later * STRIDE + GROUPS * HEADS, present, 0.0)
                    beta = tl.sigmoid(beta.to(tl.float32))[:, None]
                    overlaps = beta * between * tl.dot(k, tl.trans(k), input_precision=PRECISION)
                    u = beta * (v - from_start * tl.dot(k, before, input_precision=PRECISION))
                    u = tl.dot(_unit_inverse(overlaps, BLOCK, LEVELS, PRECISION), u, input_precision=PRECISION)
                else:
                    u = step[:, None] * v
                weights = between * tl.dot(q, tl.trans(k), input_precision=PRECISION)
                y = from_start * tl.dot(q, before, input_precision=PRECISION)
                y = tl.dot(weights.to(narrow), u.to(narrow), y, input_precision=PRECISION)
                if skips is not None:
                    y += tl.load(skips + head) * v
                tl.store(
                    (its_out + later * GROUPS * HEADS * VALUES)[:, None] + row[None, :], y, present[:, None] & kept
                )
                state = tl.dot(tl.trans(k), (u * to_end).to(narrow), state * tl.exp(whole), input_precision=PRECISION)
        new = _lines(pool, target, layer, group, line, GROUPS, KEYS, LINES, SHARES, ROOM)
        tl.store(tl.expand_dims(new, KEY_AXIS) + keys, state, kept)
