"""Any family's shares add up to the whole model, and any two splits of a page agree on where each head lies."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet.compose import check_model
from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tercet_core.batch import Batch, Chunk
from tercet_core.models.family import family_of
from tercet_core.models.weights import Weights
from tercet_core.parallel.shard import Shard, join_logits, share_of
from tercet_core.pieces import kv_legs
from tercet_core.runner import Runner
from tercet_proto import workers_pb2 as pb
from tests.support import hybrid_models, seq2seq_models
from tests.support.models import model_folder, random_models

_AS_WHOLE_WORKERS = {*hybrid_models.RANDOM_MODELS, *seq2seq_models.RANDOM_MODELS, "nemotron_vl"}
DECODERS = [name for name in random_models() if name not in _AS_WHOLE_WORKERS and "published" not in name]
quick = settings(derandomize=True, deadline=None, max_examples=100)


@torch.inference_mode()
def logits_of_a_prompt(folder, shard, dummy=False):
    """And the bytes of weights that it took."""
    family, count = family_of(folder), 40
    files = [] if dummy else family.files(folder)
    weights = Weights(files, family.renames, torch.float32, torch.device("cpu")).split(shard)
    model, batch, places = family.decoder(weights), Batch(), np.arange(count, dtype=np.int32)
    batch.add_chunk(Chunk(places * 7, places[None], places, places + 16, places[:0], places[:0], count))
    runner = Runner(model, torch.zeros(5, *model.page_shape), None, dtype=torch.float32, max_rows=512, padded=False)
    return runner.logits(runner.forward(batch)), weights.bytes_taken()


def on_ranks(folder, size, **options):
    """The ranks are threads, which add up in the plainest way."""
    parts, barrier = [None] * size, threading.Barrier(size, timeout=60)

    def rank(number):
        def add(x):
            parts[number] = x.clone()
            barrier.wait()
            x.copy_(sum(parts))
            barrier.wait()
            return x

        return logits_of_a_prompt(folder, Shard(number, size, add), **options)

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(rank, range(size)))


@pytest.mark.parametrize("name", DECODERS)
def test_a_language_models_shares_add_up_to_it(name):
    folder = model_folder(name)
    family = family_of(folder)
    whole, whole_bytes = logits_of_a_prompt(folder, Shard())
    most = 2 if "moe" in name else family.text.num_attention_heads  # the experts here are too small for more
    for size in {family.text.num_key_value_heads, most} - {1}:
        shares, taken = zip(*on_ranks(folder, size), strict=True)
        torch.testing.assert_close(join_logits(shares, whole.shape[1]), whole, atol=1e-3, rtol=1e-3)
        assert max(taken) < 0.85 * whole_bytes


def test_dummy_weights_are_the_same_however_they_are_split():
    whole, _ = logits_of_a_prompt(model_folder("llama"), Shard(), dummy=True)
    shares = [logits for logits, _ in on_ranks(model_folder("llama"), 2, dummy=True)]
    torch.testing.assert_close(join_logits(shares, whole.shape[1]), whole)


@st.composite
def splits(draw):
    heads = draw(st.sampled_from([1, 2, 3, 4, 6, 8]))
    sizes = st.sampled_from([size for size in range(1, 17) if not (heads % size and size % heads)])
    pages = st.lists(st.integers(0, 5), min_size=4, max_size=4, unique=True) | st.just([1, 2, 3, 4])
    return heads, draw(sizes), draw(sizes), draw(pages), draw(pages)


@quick
@given(splits())
def test_each_rank_reads_its_own_heads_and_rank_0_reads_from_rank_0(split):
    heads, owners, readers, source, into = split
    head_bytes, pages, memory = 3, 6, np.full((32, 200, 3), -1)  # a rank, a byte, and where that byte came from

    def place(first_row, size):
        shares = [Shard(number, size).kv_heads(heads) for number in range(size)]
        regions = [pb.Region(address=200 * (first_row + number)) for number in range(size)]
        return [pb.Rank(kv=kv, first_head=h.start, heads=len(h)) for kv, h in zip(regions, shares, strict=True)]

    def pool(rank):
        return memory[rank.kv.address // 200, : pages * rank.heads * head_bytes].reshape(pages, rank.heads, -1, 3)

    theirs, ours, flat = place(0, owners), place(16, readers), memory.reshape(-1, 3)
    for number, rank in enumerate(theirs):
        for page, head in np.ndindex(pages, rank.heads):
            pool(rank)[page, head] = number, page, rank.first_head + head
    for number, rank in enumerate(ours):
        for leg in kv_legs(rank, number, theirs, head_bytes):
            for (target, length, _), (origin, *_) in zip(*leg.pieces(into, source), strict=True):
                assert origin // 200 == leg.rank
                flat[target : target + length] = flat[origin : origin + length]
        read = pool(rank)[into]
        assert (read[..., 1] == np.array(source)[:, None, None]).all()
        assert (read[..., 2] == rank.first_head + np.arange(rank.heads)[:, None]).all()
        assert (memory[16 + number, :, 0] >= 0).sum() == len(into) * rank.heads * head_bytes
        if number == 0 or owners == readers:
            assert (read[:, 0, :, 0] == number).all()


@quick
@given(st.integers(16, 700), st.integers(1, 16))
def test_shares_of_logits_and_of_an_mlp_cover_any_width_once(width, size):
    whole, shards = torch.arange(width), [Shard(number, size) for number in range(size)]
    assert join_logits([share_of(whole, s.logits(width))[None] for s in shards], width)[0].equal(whole)
    assert torch.cat([share_of(whole, shard.units(width)) for shard in shards]).equal(whole)


def test_cuts_lie_end_to_end_as_in_a_merged_weight():
    shard = Shard(1, 2)
    merged = 1 + shard.cut(2, 2, "heads") + 2 * shard.units(2) + 2
    assert share_of(torch.arange(11), merged).tolist() == [0, 3, 4, 6, 8, 9, 10]
    assert int(merged) == 7


@pytest.mark.parametrize(
    ("model", "size", "message"),
    [
        ("llama", 4, "6 attention heads cannot be split among 4 ranks. Use a tensor-parallel size that divides 6"),
        ("llama", 3, "2 KV heads cannot be split among 3 ranks.*divides 2 or is a multiple"),
        ("bart", 2, "3 attention heads"),
    ],
)
def test_a_size_that_does_not_fit_is_refused_from_the_config_alone(tmp_path, model, size, message):
    shutil.copy(model_folder(model) / "config.json", tmp_path)
    with pytest.raises(StartError, match=message):
        check_model(Settings(model=model), tmp_path, [1, size])
