import mmap

import numba
import numpy as np
import psutil
import pytest
import torch
from transformers.activations import ACT2FN

from tercet_common.errors import StartError
from tercet_core.batch import Batch, Chunk
from tercet_core.kernels import linear_cpu, rotary, sampling, vectors
from tercet_core.kernels.attention import Heads, Reach
from tercet_core.kernels.attention_cpu import CpuAttention, dense_attention
from tercet_core.kernels.launch import Kernel, arguments
from tercet_core.kernels.linear import Norm
from tercet_core.kernels.linear_cpu import CURVES, Panels
from tercet_core.kernels.vectors import NARROW
from tercet_core.pages import PAGE
from tercet_core.pools import map_ahead
from tests.core.test_kernels import run


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-7, 0.02, 1e5])
def test_a_packed_product_is_as_exact_as_float32_whatever_the_checkpoint_held(stored, size):
    torch.manual_seed(0)
    weight = (torch.randn(96, 200) * size).clamp(-6e4, 6e4).to(stored).float() * (1 + (size > 1))
    x, bias = torch.randn(5, 200), torch.randn(96) * size
    wanted = x.double() @ weight.double().T + bias
    assert (Panels(weight, bias)(x) - wanted).norm() < 1e-6 * wanted.norm()


@pytest.mark.parametrize("outputs", [1, 33, 64, 101])
def test_experts_packed_a_slab_at_a_time_equal_their_products_and_one_inexact_slab_keeps_float32(monkeypatch, outputs):
    monkeypatch.setattr(linear_cpu, "_SLAB_FLOATS", 1)
    torch.manual_seed(0)
    weight, x = torch.randn(3, 20, outputs).half().float().mT, torch.randn(3, 4, 20)
    for error in (0, 2**-12):
        weight[-1, -1] *= 1 + error
        got = Panels(weight)(x.flatten(0, 1), counts=[4] * 3)
        torch.testing.assert_close(got, (x @ weight.mT).flatten(0, 1), atol=1e-5, rtol=0)


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
def test_a_fused_projection_of_any_shape_equals_its_steps_in_float64(threads):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for _ in range(300):
        rows, inputs, outputs = (int(rng.choice([1, 2, 16, 33, rng.integers(1, most)])) for most in (300, 3000, 200))
        halved, biased, normed, gated, added = rng.integers(2, size=5).astype(bool).tolist()
        activation = rng.choice([*CURVES, *[None] * 2 * (not gated)])
        weight = torch.randn(outputs << gated, inputs) * 3 / inputs**0.5
        weight, bias = weight.half().float() if halved else weight, torch.randn(len(weight)) if biased else None
        x, norm = torch.randn(rows, inputs + 5)[:, 2:-3], Norm(torch.randn(inputs), 0.01) if normed else None
        whole = torch.randn(rows + 2, outputs)  # the rows around the residual must stay as they are

        wanted = torch.rms_norm(x.double(), [inputs], norm.weight.double(), 0.01) if norm else x.double()
        wanted = wanted @ weight.double().T + (bias if biased else 0)
        wanted = ACT2FN[activation or "linear"](wanted[:, :outputs]) * (wanted[:, outputs:] if gated else 1)
        before = whole.clone()
        got = Panels(weight, bias)(x, norm, activation, gated, whole[1:-1] if added else None)
        torch.testing.assert_close(got.double(), wanted + added * before[1:-1], atol=2e-4, rtol=1e-4)
        assert whole[[0, -1]].equal(before[[0, -1]])


@pytest.mark.parametrize("activation", CURVES)
def test_an_activation_holds_at_the_ends_of_its_range_and_a_bad_row_harms_no_other(activation):
    x = torch.tensor([-1e9, -300, -20, -1e-30, 0, 20, 300, 1e9, torch.nan])[:, None]
    got = Panels(torch.ones(1, 1))(x, activation=activation)
    torch.testing.assert_close(got, ACT2FN[activation](x), equal_nan=True)


def test_a_rows_projection_does_not_depend_on_its_batch():
    torch.manual_seed(0)
    panels, x = Panels(torch.randn(70, 300)), torch.randn(500, 300)
    assert all(panels(x[:rows]).equal(panels(x)[:rows]) for rows in (1, 3, 9, 250))


@pytest.mark.parametrize(
    ("tokens", "size", "turned", "normed", "stored"),
    [(1, 128, 128, 1, 1), (50, 72, 72, 0, 0), (17, 32, 6, 0, 1), (5, 8, 0, 1, 1)],
)
def test_rotation_in_place_equals_its_torch_form(tokens, size, turned, normed, stored):
    torch.manual_seed(0)
    qkv, slots = torch.randn(tokens, 15 + 6, size), torch.randperm(4 * PAGE, dtype=torch.int32)[: 2 * tokens : 2]
    turn = rotary.Turn.of(torch.randn(tokens, turned // 2), 1.1) if turned else None
    norm, results = rotary.HeadNorm(torch.randn(18, size), 1e-3) if normed else None, []
    for rotate in (rotary.rotate_in_place, rotary.rotate_torch):
        pool = torch.zeros(4, 3, 2, PAGE, 2, size)
        results.append(
            (rotate(qkv.clone(), 3, turn, norm, rotary.Store(pool[:, :, 1], slots) if stored else None), pool)
        )
    torch.testing.assert_close(*results)


def test_angles_wider_than_a_head_are_refused_before_anything_is_written():
    with pytest.raises(AssertionError):
        rotary.rotate_in_place(torch.zeros(1, 3, 18), 1, rotary.Turn.of(torch.zeros(1, 10)), None, None)


def test_long_chunks_beside_beams_equal_dense_causal_attention():
    torch.manual_seed(0)
    heads, batch, nothing = Heads(6, 2, 16), Batch(), np.zeros(0, np.int32)
    pool = torch.randn(128, heads.kv, 1, PAGE, 2, heads.size)[:, :, 0]
    batch.add_group(np.arange(9), np.arange(9, 15).reshape(3, 2), 0, [0] * 3, forks=False)
    reaches = []
    chunks = [(600, 1001), (256, 512)]
    slots = [np.random.default_rng(keys).permutation(128 * PAGE)[:keys] for _, keys in chunks]
    for (count, keys), own in zip(chunks, slots, strict=True):
        reaches.append(reach := np.arange(keys - count, keys))
        reach[70:250] = reach[249]  # an image that attends both ways, across the edge of a tile
        batch.add_chunk(Chunk(reach, reach[None], reach, own, nothing, nothing, 1))
    queries = torch.randn(batch.size, heads.queries, heads.size)
    attention = CpuAttention(*batch.layouts(cross=False), torch.zeros(batch.size, dtype=torch.int32), heads)
    sizes = [3, *(count for count, _ in chunks)]
    results = attention(queries, pool, Reach(0.25)).split(sizes)
    for got, q, own, reach in zip(results[1:], queries.split(sizes)[1:], slots, reaches, strict=True):
        k, v = pool[own // PAGE, :, own % PAGE].repeat_interleave(3, dim=1).unbind(2)
        hidden = torch.from_numpy(np.arange(len(own)) > reach[:, None])
        weights = (torch.einsum("qhd,khd->hqk", q, k) * 0.25).masked_fill(hidden, -torch.inf).softmax(2)
        torch.testing.assert_close(got, torch.einsum("hqk,khd->qhd", weights, v).flatten(1))


@pytest.mark.parametrize(("runs", "length", "heads", "size"), [(1, 1, 1, 2), (3, 37, 2, 10), (2, 130, 3, 72)])
def test_dense_attention_equals_torchs_at_any_size(runs, length, heads, size):
    torch.manual_seed(0)
    q, k, v = (5 * torch.randn(runs * length, 3 * heads, size)).chunk(3, dim=1)
    apart = (part.double().unflatten(0, (runs, length)).transpose(1, 2) for part in (q, k, v))
    wanted = torch.nn.functional.scaled_dot_product_attention(*apart).transpose(1, 2).reshape(runs * length, -1)
    torch.testing.assert_close(dense_attention(q, k, v, length).double(), wanted, atol=5e-4, rtol=0)


def test_an_infinite_score_is_drawn_and_ends_the_search_for_a_nucleus():
    torch.manual_seed(0)
    scores = torch.randn(6, 1024)
    scores[:, 700] = torch.inf
    knobs = torch.tensor([[temperature, top_p, -torch.inf] for temperature in (0, 1) for top_p in (1, 0.9, 1e-9)])
    assert sampling.draw(scores, knobs, torch.zeros(6, 3, dtype=torch.int32)).tolist() == [700] * 6


def idle(record):
    pass


def build(*borrowed):
    kernel = Kernel(idle, arguments(""), *borrowed)
    Kernel.all.remove(kernel)
    return kernel.compiled


def test_kernels_for_other_constants_or_other_cpus_share_no_file_of_the_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [build(16).cache_hits, build(16).cache_hits, build(32).cache_hits] == [0, 1, 0]
    monkeypatch.setattr(vectors, "FEATURES", "+another")
    assert build(16).cache_hits == 0
    assert len(list(tmp_path.rglob("*.nbi"))) == 3


def test_with_no_folder_to_cache_the_kernel_in_the_error_names_the_remedy(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    with pytest.raises(StartError, match="NUMBA_CACHE_DIR"):
        build()


@pytest.mark.skipif(NARROW == 8, reason="this is the CPU that the other tests run on")
def test_the_kernels_also_hold_on_a_cpu_without_avx512(tmp_path):
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert " passed" in run("-m", "pytest", "-q", __file__, "-k", "equal", **older)


def test_a_projection_also_holds_on_a_cpu_that_cannot_widen_half_floats(tmp_path):
    """A virtual machine's default CPU is often such a one."""
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    code = f"import torch, {linear_cpu.__name__} as cpu; print(cpu.Panels(torch.ones(1, 3))(torch.ones(1, 3)).item())"
    assert run("-c", code, **plain) == "3.0\n"


def test_mapping_a_pool_ahead_brings_in_its_memory_and_keeps_what_it_holds():
    pool = torch.frombuffer(mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE), dtype=torch.uint8)[100:]
    pool[:5000], pool[-1] = 7, 9
    assert all(map_ahead(pool))
    own = next(m for m in psutil.Process().memory_maps(False) if _holds(m.addr, pool.data_ptr()))
    assert own.rss >= len(pool) and pool.sum() == 7 * 5000 + 9


def _holds(addresses, address):
    return address in range(*(int(end, 16) for end in addresses.split("-")))
