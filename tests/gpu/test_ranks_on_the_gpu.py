"""Tensor parallelism, as far as one GPU can show it, and with NCCL between two where there are two."""

import secrets

import numpy as np
import pytest
import torch

from tercet_common.rank import Rank
from tercet_core.parallel.collectives import Collectives
from tercet_core.parallel.ranks import Ranks
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup, on_cluster, on_engine

LONG = np.random.default_rng(0).integers(0, 570, 300).tolist()
ASKED = [
    request(LONG[:17], max_tokens=40, stops={"ignore_eos": True}),
    request(LONG, width=4, max_tokens=30),
    request(picture(1, 112, 48), "say", width=3, grammar={"regex": "[a-z ]{3,12}"}),
]


@on_engine(Setup("qwen3_vl", workers="ep:4,d:2", prefill_chunk=37))
def test_ranks_that_share_a_gpu_and_talk_over_gloo_equal_transformers(engine):
    engine.assert_equals_transformers(ASKED)


@torch.inference_mode()
def test_nccl_starts_for_a_lone_rank_and_a_graph_holds_its_sum():
    ranks, x = Ranks(Rank(secrets.token_hex(8), 0, 1)), torch.ones(4, 96, dtype=torch.bfloat16, device="cuda:0")
    together, graph = Collectives(ranks, x.device), torch.cuda.CUDAGraph()
    assert together.nccl
    together.fence()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        doubled = together.sum(x * 2)
    together.spread(x.fill_(3))
    graph.replay()
    assert [share.unique().tolist() for share in together.gather(doubled)] == [[6]]
    ranks.close()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank.")
@on_cluster(Setup("qwen3_vl", workers="ep:2,d", prefill_chunk=37), Setup("qwen3_vl", workers="ep,d:2"))
def test_ranks_on_two_gpus_equal_transformers(cluster):
    cluster.assert_equals_transformers(ASKED)
    assert sorted(worker["ranks"] for worker in cluster.workers()) == [1, 2]
