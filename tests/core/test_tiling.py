"""A CUDA graph has room for a fixed number of tiles and partial results, and its kernels check neither."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tercet_core.batch import Batch, Chunk, Span, Token, ranks
from tercet_core.kernels.attention import Heads
from tercet_core.kernels.attention_triton import Tiling


def random_batch(rng):
    """Runs of lone rows with a common prefix, groups, and chunks. Any kind may be absent, or fill the step."""
    batch, end = Batch(), 1
    longest, most = rng.choice([200, 3000]), rng.choice([2, 3, 5, 40])

    def fresh(count):
        nonlocal end
        end += count
        return np.arange(end - count, end)

    for kind in rng.choice(rng.choice(2, 2), rng.integers(1, 12)):
        common, rows = fresh(rng.integers(1, longest)), rng.integers(1, most + 1)
        if kind:
            batch.add_group(common, fresh(rows * rng.integers(1, 300)).reshape(rows, -1), 0, 0, forks=True)
        else:
            for rest in rng.integers(longest, size=rows):
                batch.add_group(np.r_[common, fresh(rest)], fresh(1)[None], 0, [0], forks=False)
    for count in rng.integers(1, 8 * most, rng.integers(3)):
        slots = fresh(count + rng.integers(longest))
        reach = np.arange(len(slots))[-count:]
        batch.add_chunk(Chunk(reach, reach[None], reach, slots, slots[:0], slots[:0], 1))
    return batch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heads", [Heads(32, 8, 128), Heads(28, 4, 128), Heads(16, 1, 256), Heads(12, 12, 64)])
def test_any_step_fits_the_room_for_its_size_and_writes_each_partial_result_once(monkeypatch, heads, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    rng, tiling = np.random.default_rng(heads.queries), Tiling(heads, dtype, torch.device("cuda"))
    for _ in range(60):
        (layout,) = random_batch(rng).layouts(cross=False)
        (tiles, parts), (most_tiles, most_parts) = tiling.cut(layout), tiling.capacity(len(layout.tokens))
        assert all(len(some) <= most for some, most in zip(tiles, most_tiles, strict=True))
        assert parts <= most_parts

        tiles = np.concatenate(tiles)
        queries = tiles[:, Span.QUERIES]
        leader, part = np.repeat(tiles[:, [Span.QUERY, Span.PART]], queries, axis=0).T
        token, merged = leader + ranks(queries), layout.tokens[:, Token.PARTS] > 0
        by_parts = merged[leader]  # the kernel asks a tile's first token
        assert np.array_equal(np.sort(token[~by_parts]), np.flatnonzero(~merged))
        assert np.array_equal(np.sort((layout.tokens[token, Token.FIRST_PART] + part)[by_parts]), np.arange(parts))
