"""The kernels for a GPU and for a CPU, against the equations taken a token at a time in float64.
test_kernels.py runs this file, on a GPU or else in Triton's interpreter."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tercet_core.batch import Batch, Carry, Chunk, Run, Token
from tercet_core.devices import runs_triton
from tercet_core.kernels.gated_norm import gated_norm, gated_norm_torch
from tercet_core.kernels.linear import Norm
from tercet_core.kernels.recurrence import Rule, StatePool, StateShape
from tercet_core.kernels.recurrence_cpu import CpuRecurrence
from tercet_core.kernels.recurrence_triton import TritonRecurrence
from tercet_core.pages import PAGE
from tests.support.interpreter import mend_interpreter
from tests.support.requests import request
from tests.support.served import Setup, on_engine

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.bfloat16]
mend_interpreter()
SHAPES = [StateShape(1, 2, 32, 40, 4, delta=False), StateShape(4, 1, 32, 16, 3, delta=True)]
if DEVICE.type == "cuda":
    SHAPES += [StateShape(2, 16, 128, 80, 4, delta=False), StateShape(4, 2, 128, 128, 4, delta=True)]
LAYERS, LAYER, PADDING = 2, 1, 3


def assert_close(got, wanted, dtype):
    tolerance = 3e-2 if dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(got.cpu().double(), wanted, rtol=tolerance, atol=tolerance * float(wanted.std()) * 2)


def mixed_batch(rng, size):
    """A batch, each token's parent, and each run's length with the pages that it reads, if any, and writes."""
    batch, parents, runs, free = Batch(), [], [], iter(1 + rng.permutation(24 * size).reshape(-1, size))
    nothing = np.zeros(0, np.int32)

    def states(count):
        return np.array([next(free) for _ in range(count)])

    lone, prompt = states(1), states(1)[[0, 0]]
    for carry, chosen in [
        (Carry(lone, lone), None),
        (Carry(states(3), states(3)), [2, 0, 2]),
        (Carry(prompt, states(2)), None),
    ]:
        rows = len(carry.sources)
        batch.add_group(np.zeros(1, np.int32), np.zeros((rows, 1), np.int32), 0, 0, forks=bool(chosen))
        batch.carry(carry)
        parents += chosen or [1] * rows  # rows that do not fork find another's leftovers there
        runs += zip([1] * rows, carry.sources[chosen or range(rows)], carry.targets, strict=True)
    for count, before in [(2, 0), (1, 0), (67 if DEVICE.type == "cuda" else 35, 5), (1, 9), (2, 1), (16, 0)]:
        places, carry = np.arange(before, before + count), Carry(*[states(1)] * 2)
        carry = carry._replace(targets=states(1)) if count == 2 else carry
        batch.add_chunk(Chunk(places, places[None], places, np.zeros(before + count, int), nothing, nothing, 1, carry))
        parents += [0] * count
        runs.append((count, carry.sources[0] if before else None, carry.targets[0]))
    return batch, torch.tensor(parents + [0] * PADDING, dtype=torch.int32), runs


def by_the_equations(shape, rule, state, inputs, steps):
    """Return the next state and y."""
    groups, heads, keys, values, taps, delta = shape
    (matrices, history), ys = state, []
    for x, raw in zip(inputs.double().view(len(inputs), groups, 1, -1), steps.double(), strict=True):
        window = torch.cat([history, x], dim=1)
        history[:] = window[:, 1:]
        x = torch.einsum("gtc,tgc->gc", window, rule.taps.double().view(taps, groups, -1))
        q, k, v = F.silu(x if delta else x + rule.bias.view(groups, -1)).split([keys, keys, heads * values], dim=1)
        v, step = v.view(groups, heads, values), F.softplus(raw[: groups * heads] + rule.step_biases)
        matrices *= (step * rule.rates).exp().view(groups, heads, 1, 1)
        if delta:
            q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            beta = raw[groups * heads :].sigmoid().view(groups, heads, 1)
            q, u = q / keys**0.5, beta * (v - torch.einsum("ghvk,gk->ghv", matrices, k))
        else:
            u = step.view(groups, heads, 1) * v
        matrices += torch.einsum("ghv,gk->ghvk", u, k)
        ys.append(torch.einsum("ghvk,gk->ghv", matrices, q) + (0 if delta else rule.skips.view(groups, heads, 1) * v))
    return state, torch.stack(ys).flatten(1)


def layer_of(pool, pages):
    """The matrices and the convolution's last inputs, read as the layout is documented."""
    shape, shares = pool.shape, pool.lines[pages].cpu().double().transpose(0, 1).flatten(1, 2)
    size, rows = shape.groups // len(shares) * shape.lines, shape.heads * shape.values
    lines = shares[:, LAYER * size : (LAYER + 1) * size].reshape(shape.groups, -1, shape.keys)
    history = lines[:, rows:].reshape(shape.groups, shape.taps - 1, -1)[..., : shape.channels]
    return [lines[:, :rows].unflatten(1, (shape.heads, -1)), history]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_rows_forks_and_chunks_in_one_step_follow_the_equations(shape, dtype):
    assert runs_triton(DEVICE)
    torch.manual_seed(0)
    page, heads, width = (2, 3, PAGE, 2, shape.keys // 2), shape.groups * shape.heads, shape.groups * shape.channels
    size = StatePool(torch.empty(9999, *page, device="meta"), shape, LAYERS).pages
    batch, parents, runs = mixed_batch(np.random.default_rng(0), size)
    before = StatePool(torch.randn(24 * size + 1, *page), shape, LAYERS)
    for _, source, target in runs:
        if source is None:
            before.lines[target] = torch.nan
    projected = torch.randn(batch.size + PADDING, width + 2 * heads).to(dtype)
    projected[12:40] = projected[12]  # keys that repeat
    taps, bias = (torch.randn(shape.taps, width) / 2).to(dtype), torch.randn(width).to(dtype)
    rates, step_biases, skips = -torch.logspace(-3, 1, heads), torch.randn(heads), torch.randn(heads)
    rule = Rule(taps, None if shape.delta else bias, rates, step_biases, None if shape.delta else skips)
    columns = [width, heads * (1 + shape.delta), heads * (not shape.delta)]

    (layout,) = batch.layouts(cross=False)
    listed, table = torch.from_numpy(layout.runs), torch.from_numpy(layout.table)
    bounds = torch.tensor([int((layout.runs[:, Run.COUNT] == 1).sum()), len(listed)], dtype=torch.int32)
    run_of = F.pad(torch.from_numpy(layout.tokens[:, Token.RUN]), (0, PADDING))
    for device, arrays, form in [
        ("cpu", (listed, table, parents), CpuRecurrence),
        (DEVICE, (listed, bounds, run_of, table, parents), TritonRecurrence),
    ]:
        # The pool's own type is of no account.
        after = StatePool(before.lines.to(device, copy=True).view(torch.uint8), shape, LAYERS)
        moved = Rule(*(None if weight is None else weight.to(device) for weight in rule))
        recurrence = form(after, *(array.to(device) for array in arrays))
        out, first = recurrence(*projected.to(device).split(columns, dim=1)[:2], moved, LAYER), 0
        for count, source, target in runs:
            state = [part.zero_() for part in layer_of(before, target)] if source is None else layer_of(before, source)
            state, y = by_the_equations(shape, rule, state, *projected[first : first + count].split(columns, dim=1)[:2])
            assert_close(out[first : first + count], y, dtype)
            for got, wanted in zip(layer_of(after, target), state, strict=True):
                assert_close(got, wanted, dtype)
            first += count
        untouched = np.setdiff1d(np.arange(len(before.lines)), [target for _, _, target in runs])
        assert after.lines[untouched].cpu().equal(before.lines[untouched])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("groups", "size", "gate_first"), [(2, 1280, True), (11, 128, False)])
def test_the_gated_norm_equals_its_torch_form(dtype, groups, size, gate_first):
    torch.manual_seed(0)
    x, wider = torch.randn(3, groups * size).to(dtype), torch.randn(3, groups * size + 16).to(dtype)
    weight = torch.randn(groups, size)
    got = gated_norm(x.to(DEVICE), wider.to(DEVICE)[:, 16:], Norm(weight.to(DEVICE), 1e-5), gate_first)
    assert_close(got, gated_norm_torch(x, wider[:, 16:], Norm(weight, 1e-5), gate_first).double(), dtype)


@on_engine(Setup("qwen3_5_text", workers="pd", cuda_graphs=True))
def test_beams_in_the_padded_step_equal_transformers(engine):
    engine.assert_equals_transformers([request([5, 6, 7], width=2, max_tokens=3)])
