"""Each Triton kernel against its CPU form, and that against plain arithmetic. test_kernels.py runs this file, on a
GPU or else in Triton's interpreter, which has to be chosen before the kernels are imported."""

import numpy as np
import pytest
import torch

from tercet_core.batch import Batch, Chunk, Span, Token
from tercet_core.devices import runs_triton
from tercet_core.kernels import fp8, linear, pointwise, rotary, sampling, scores
from tercet_core.kernels.attention import Heads, Reach
from tercet_core.kernels.attention_cpu import CpuAttention
from tercet_core.kernels.attention_triton import Tiling, TritonAttention
from tercet_core.pages import PAGE
from tests.support.interpreter import mend_interpreter

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.bfloat16]
mend_interpreter()


@pytest.fixture(autouse=True)
def seeded():
    assert runs_triton(DEVICE)
    torch.manual_seed(0)


def assert_close(got, wanted):
    tolerance = 3e-2 if got.dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(got.cpu().double(), wanted.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
def test_norm_and_gate_equal_their_torch_forms(dtype):
    x, weight = torch.randn(3, 2200).to(dtype), torch.randn(2200).to(dtype)
    assert_close(pointwise.rms_norm(x.to(DEVICE), weight.to(DEVICE), 1e-5), pointwise.rms_norm_torch(x, weight, 1e-5))
    for gelu in (False, True):
        assert_close(pointwise.gate(x.to(DEVICE), gelu), pointwise.gate_torch(x, gelu))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "turned", "normed", "stored"), [(128, 128, 1, 1), (72, 72, 0, 0), (32, 24, 0, 1)])
def test_rotation_and_cache_write_equal_their_torch_form(dtype, size, turned, normed, stored):
    qkv, angles, weight = torch.randn(5, 15 + 6, size).to(dtype), torch.randn(5, turned // 2), torch.randn(18, size)
    results = []
    for device, rotate in ((DEVICE, rotary.rotate), ("cpu", rotary.rotate_torch)):
        pool = torch.zeros(4, 3, 2, PAGE, 2, size, dtype=dtype, device=device)
        slots = torch.tensor([[3, 0], [17, 0], [63, 0], [40, 0], [41, 0]], dtype=torch.int32, device=device)[:, 0]
        norm = rotary.HeadNorm(weight.to(device, dtype) / 2, 1e-6) if normed else None
        store = rotary.Store(pool[:, :, 1], slots) if stored else None
        results.append((rotate(qkv.to(device), 3, rotary.Turn.of(angles.to(device), 1.1), norm, store), pool))
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1024, 64), (19, 600, 100)])
def test_a_thin_projection_equals_its_unfused_form(rows, inputs, outputs):
    x, weight = torch.randn(rows, inputs).to(DTYPES[-1]), (torch.randn(outputs, inputs) / 40).to(DTYPES[-1])
    scale, residual = torch.randn(inputs).to(x.dtype), torch.randn(rows, outputs).to(x.dtype)
    normed = pointwise.rms_norm_torch(x.double(), scale.double(), 1e-5) @ weight.double().T
    added = residual + x.double() @ weight.double().T
    x, weight, norm = x.to(DEVICE), weight.to(DEVICE), linear.Norm(scale.to(DEVICE), 1e-5)
    assert_close(linear.thin_linear(x, weight, None, norm), normed)
    assert_close(linear.thin_linear(x, weight, None, norm, gelu=False), pointwise.gate_torch(normed, gelu=False))
    assert_close(linear.thin_linear(x, weight, residual=residual.to(DEVICE)), added)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_in_fp8_equal_those_of_the_rounded_numbers(dtype):
    x, weight, bias = torch.randn(40, 608).to(dtype), (torch.randn(96, 608) / 40).to(dtype), torch.randn(96).to(dtype)
    x[3] = 0
    (codes, scales), (own_codes, own_scales) = fp8.quantise(weight.to(DEVICE)), fp8.quantise(x.to(DEVICE))
    rounded, rounded_x = (codes.double() * scales).cpu(), (own_codes.double() * own_scales).cpu()
    assert_close(scales, fp8.quantise_torch(weight)[1])
    assert fp8.quantise(weight.T.contiguous().T.to(DEVICE))[0].float().equal(codes.float())
    torch.testing.assert_close(rounded, weight.double(), rtol=2**-4, atol=1e-6)
    assert_close(fp8.product(x.to(DEVICE), codes, scales, bias.to(DEVICE)), rounded_x @ rounded.T + bias)
    few = x[:5].to(DTYPES[-1])
    wanted = pointwise.gate_torch(few.double() @ rounded.T, gelu=False)
    assert_close(linear.thin_linear(few.to(DEVICE), codes, scales, gelu=False), wanted)


def mixed_batch(rng, slots):
    """A batch, each token's parent, and the slots that each token should see."""
    batch, parents, seen = Batch(), [], []

    def take(*shape):
        return rng.choice(np.arange(PAGE, slots, dtype=np.int32), shape, replace=False)

    for rows, prompt, length, forks in [(1, 300, 4, 0), (4, 37, 3, 1), (3, 5, 150, 1), (35, 290, 2, 1), (2, 1, 1, 0)]:
        prompt, tails, chosen = take(prompt), take(rows, length), rng.integers(rows, size=rows)
        batch.add_group(prompt, tails, 0, 0 if forks else [0] * rows, True)
        parents += chosen.tolist()
        for row in range(rows):
            seen.append(np.r_[prompt, tails[chosen[row] if forks else row, :-1], tails[row, -1]])
    common = take(200)
    for shared, rest in [(200, 90), (150, 1), (160, 0), (200, 3), (170, 40), (100, 70), (200, 2), (200, 0)]:
        prompt, tails = np.r_[common[:shared], take(rest)], take(1, 2)
        batch.add_group(prompt, tails, 0, [0], False)
        parents.append(0)
        seen.append(np.r_[prompt, tails[0]])
    for count, keys in [(1, 1), (7, 200), (140, 170)]:
        prompt, reach, nothing = take(keys), np.arange(keys - count, keys), np.zeros(0, np.int32)
        reach[2:6] = reach[2:6][-1:]  # a span that attends both ways
        batch.add_chunk(Chunk(reach * 0, reach[None], reach, prompt, nothing, nothing, 1))
        parents += [0] * count
        seen += [prompt[: last + 1] for last in reach]
    return batch, torch.tensor(parents, dtype=torch.int32), seen


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "window", "biased", "stored"),
    [
        (Heads(8, 2, 128), None, 0, None),
        (Heads(3, 1, 24), 20, 0, None),
        (Heads(2, 2, 16), None, 1, None),
        (Heads(2, 1, 48), None, 0, fp8.FP8),
        (Heads(40, 1, 16), None, 0, torch.bfloat16),
    ],
)
def test_group_attention_equals_dense_attention_over_each_rows_true_history(dtype, heads, window, biased, stored):
    batch, parents, seen = mixed_batch(np.random.default_rng(0), 64 * PAGE)
    pool = torch.randn(64, heads.kv, 2, PAGE, 2, heads.size).to(stored or dtype)
    pool[0] = torch.nan
    rotated = torch.randn(batch.size, heads.queries + heads.kv, heads.size).to(dtype)
    reach = Reach(heads.size**-0.5, window, torch.randn(heads.queries, 9) if biased else None)
    (layout,) = batch.layouts(cross=False)

    assert layout.spans[layout.spans[:, Span.KEYS] == 150, Span.QUERIES].max() == 5  # lone rows with a common start
    wanted, exact = [], pool.double()
    for token, slots in enumerate(seen):
        pairs = exact[slots // PAGE, :, 1, slots % PAGE].repeat_interleave(heads.queries // heads.kv, dim=1)
        weights = torch.einsum("hd,khd->hk", rotated[token, : heads.queries].double(), pairs[:, :, 0]) * reach.scale
        distance = layout.tokens[token, Token.INDEX] - torch.arange(len(slots))
        weights += reach.bias[:, distance.clamp(0, 8)] if biased else 0
        weights[:, distance >= (window or 1 << 30)] = -torch.inf
        wanted.append(torch.einsum("hk,khd->hd", weights.softmax(1), pairs[:, :, 1]).flatten())
    wanted = torch.stack(wanted)
    assert_close(CpuAttention(layout, parents, heads)(rotated, pool[:, :, 1], reach), wanted)

    tiling = Tiling(heads, dtype, DEVICE)
    tiles, parts = tiling.cut(layout)
    tokens, table, *tiles = (torch.from_numpy(array).to(DEVICE) for array in (layout.tokens, layout.table, *tiles))
    attention = TritonAttention(tiling, tokens, tiles, table, parents.to(DEVICE), parts)
    reach = reach._replace(bias=reach.bias.to(DEVICE) if biased else None)
    assert_close(attention(rotated.to(DEVICE), pool.to(DEVICE)[:, :, 1], reach), wanted)


@pytest.mark.parametrize("dtype", DTYPES)
def test_scores_and_masks_equal_their_cpu_forms(dtype):
    logits, sources = (4 * torch.randn(3, 9000)).to(dtype), torch.tensor([2, 0, 0, 1])
    got = scores.score(logits.to(DEVICE), sources.to(DEVICE), 2, 8990)
    wanted = scores.score_on_cpu(logits, sources, 2, 8990)
    assert_close(wanted[0][3, :8990], logits[1].double().log_softmax(0)[:8990])
    assert_close(got[1], wanted[1])
    rows, bits = torch.tensor([3, 1]), torch.randint(-(2**31), 2**31, (2, 282), dtype=torch.int32)
    scores.mask(got[0], rows.to(DEVICE), bits.to(DEVICE))
    scores.mask_on_cpu(wanted[0], rows, bits)
    assert_close(got[0], wanted[0])
    allowed = [bool(bits[0, token // 32].item() >> token % 32 & 1) for token in range(8990)]
    assert wanted[0][3, :8990].isfinite().tolist() == allowed


def test_the_best_candidates_are_those_of_a_full_sort():
    values, offsets = torch.randn(2, 5, 1024, device=DEVICE), torch.randn(2, 5, device=DEVICE)
    got, rows, tokens = scores.best(values, offsets, 10)
    wanted = (values + offsets[:, :, None]).flatten(1).topk(10)
    assert got.equal(wanted.values)
    assert (rows * 1024 + tokens).equal(wanted.indices)


def test_a_draw_equals_its_cpu_form_and_stays_in_the_nucleus():
    cases = [(0, 1, -np.inf), (1, 1, -np.inf), (0.7, 0.5, -np.inf), (2, 0.9, 3), (1, 1e-9, -np.inf), (1e-5, 1, 0)] * 4
    values, knobs = 3 * torch.randn(len(cases), 70 * scores.BLOCK), torch.tensor(cases, dtype=torch.float32)
    values[:, 200:700] = -torch.inf
    values[:2, 8500] = values[:2, 900] = 14.0  # greedy takes the first of a tie
    keys = torch.randint(-(2**31), 2**31, (len(cases), 3), dtype=torch.int32)
    wanted = sampling.draw_on_cpu(values, knobs, keys)
    assert sampling.draw(values.to(DEVICE), knobs.to(DEVICE), keys.to(DEVICE)).tolist() == wanted.tolist()
    for row, token, (temperature, top_p, floor) in zip(values, wanted, cases, strict=True):
        assert row[token] > floor
        if temperature:
            assert (row.where(row > floor, -torch.inf) / temperature).softmax(0)[row > row[token]].sum() < top_p
        else:
            assert token == row.argmax()


def test_a_draw_from_nothing_ends_with_a_score_that_is_not_finite():
    values = torch.tensor([[-torch.inf], [torch.nan]]).repeat(2, 256)
    knobs, keys = torch.tensor([[t, 0.5, -np.inf] for t in (0, 0, 1, 1)]), torch.zeros(4, 3, dtype=torch.int32)
    for tokens in (
        sampling.draw_on_cpu(values, knobs, keys),
        sampling.draw(*(t.to(DEVICE) for t in (values, knobs, keys))),
    ):
        assert not values[range(4), tokens.cpu()].isfinite().any()
