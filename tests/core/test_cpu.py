import numba
import numpy as np
import pytest
import torch

from tercet_common.errors import StartError
from tercet_core.batch import Batch, Chunk
from tercet_core.kernels import attention_cpu
from tercet_core.kernels.attention import Heads, Reach
from tercet_core.kernels.attention_cpu import CpuAttention, dense_attention
from tercet_core.kernels.cpu import packed_product
from tercet_core.pages import PAGE


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-7, 0.02, 1e5])
def test_a_packed_product_is_as_exact_as_float32_whatever_the_checkpoint_held(stored, size):
    torch.manual_seed(0)
    weight = (torch.randn(96, 200) * size).clamp(-6e4, 6e4).to(stored).float() * (1 + (size > 1))
    x, bias = torch.randn(5, 200), torch.randn(96) * size
    wanted = x.double() @ weight.double().T + bias
    assert (packed_product(weight, bias)(x) - wanted).norm() < 1e-6 * wanted.norm()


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


def test_a_cached_kernel_is_not_taken_once_a_constant_of_another_file_has_changed(monkeypatch, tmp_path):
    build = attention_cpu.kernel.__wrapped__
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [build().cache_hits, build().cache_hits] == [0, 1]
    monkeypatch.setattr(attention_cpu, "PAGE", 2 * PAGE)
    assert build().cache_hits == 0


def test_with_no_folder_to_cache_the_kernel_in_the_error_names_the_remedy(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    with pytest.raises(StartError, match="NUMBA_CACHE_DIR"):
        attention_cpu.kernel.__wrapped__()
