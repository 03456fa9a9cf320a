"""The experts' kernels and their torch forms against plain arithmetic. test_kernels.py runs this as it does
kernel_checks.py."""

import pytest
import torch
import torch.nn.functional as F

from tercet_core.kernels import experts, fp8
from tercet_core.kernels.experts import Routes, Stack
from tercet_core.kernels.linear_cpu import Panels
from tests.core.kernel_checks import DEVICE, DTYPES, assert_close, seeded  # noqa: F401 (a fixture)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(("count", "top"), [(128, 8), (12, 3), (5, 5)])
def test_routes_equal_their_torch_form(count, top, normalised, biased):
    logits, biases = 3 * torch.randn(3, count), torch.randn(count)
    got = experts.route(logits.to(DEVICE), top, normalised, *[biases.to(DEVICE), 2.5] * biased)
    wanted = experts.route_torch(logits, top, normalised, *[biases, 2.5] * biased)
    assert got.experts.tolist() == wanted.experts.tolist()
    assert_close(got.shares, wanted.shares)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("biases", [None, torch.zeros(12, device=DEVICE)])
def test_ties_and_rows_that_are_not_finite_still_name_different_experts(biases):
    logits = torch.tensor([0.0, torch.nan, torch.inf, -torch.inf])[:, None].repeat(1, 12)
    for row in experts.route(logits.to(DEVICE), 5, True, biases).experts.tolist():
        assert len(set(row) & set(range(12))) == 5


def widened(stack):
    scales = 1 if stack.scales is None else stack.scales.view(len(stack.weight), -1, 1)
    return stack.weight.double() * scales


def plainly(x, routes, gated, up, down):
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(up)):
        inner = x.double() @ up[expert].double().T
        inner = F.silu(inner.chunk(2, dim=1)[0]) * inner.chunk(2, dim=1)[1] if gated else inner.relu() ** 2
        shares = (routes.shares * (routes.experts == expert)).sum(1, keepdim=True)
        out += shares * (inner @ down[expert].double().T)
    return out


# Tokens, experts, and how many of them a token takes. The first has a tile a pair; on a GPU the last two take the
# larger tiles, and more pairs than one pass of the grouping holds.
SIZES = [(1, 12, 3), (5, 6, 2), (37, 5, 2), *[(300, 32, 4), (1500, 16, 4)] * (DEVICE.type == "cuda")]


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "count", "top", "in_fp8"), [(*size, i % 2) for i, size in enumerate(SIZES)])
def test_the_mixture_equals_a_sum_over_all_experts(dtype, tokens, count, top, in_fp8, gated):
    hidden, inner = (264, 136) if DEVICE.type == "cuda" else (72, 40)
    x, residual, logits = torch.randn(tokens, hidden).to(dtype), torch.randn(tokens, hidden), torch.randn(tokens, count)
    logits[:, 1], logits[:, 2] = -9, 4  # one expert is idle, and one is crowded
    routes, stacks = experts.route_torch(logits, top, True), []
    for shape in ((count, (1 + gated) * inner, hidden), (count, hidden, inner)):
        weight = torch.randn(shape).div_(shape[2] ** 0.5).to(dtype)
        codes, scales = fp8.quantise_torch(weight.flatten(0, 1))
        stacks.append(Stack(codes.view(shape), scales) if in_fp8 else Stack(weight))
    wanted = plainly(x, routes, gated, *map(widened, stacks))
    assert_close(experts.mix_torch(x, routes, *stacks), wanted)
    assert_close(experts.mix_torch(x.float(), routes, *(Panels(widened(stack).float()) for stack in stacks)), wanted)

    routes = Routes(routes.experts.to(DEVICE, torch.int32), routes.shares.to(DEVICE))
    stacks = [Stack(*(part.to(DEVICE) for part in stack if part is not None)) for stack in stacks]
    added = wanted + residual.to(dtype)
    assert_close(experts.mix(x.to(DEVICE), routes, *stacks, residual.to(DEVICE, dtype)), added)
    if tokens != 37 and gated:
        assert_close(experts.mix(x.to(DEVICE), routes, *stacks), wanted)
