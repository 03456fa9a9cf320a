"""Experts and the towers that are put together from parts, on the GPU. Needs no network."""

import pytest
import torch

from tercet_core.kernels.experts import Routes, Stack, mix, mix_torch, route
from tests.support.family_models import reference
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup, on_engine


@pytest.mark.parametrize("tokens", [1, 16, 256, 1024])
def test_a_graph_of_qwen3_30b_experts_follows_routes_that_it_was_not_captured_with(tokens):
    """A capture fails if the host waits for the device."""
    torch.manual_seed(0)
    on_gpu = {"device": "cuda", "dtype": torch.bfloat16}
    up, down = (Stack(torch.randn(128, *shape, **on_gpu) / shape[1] ** 0.5) for shape in ((1536, 2048), (2048, 768)))
    x, logits = torch.zeros(tokens, 2048, **on_gpu), torch.zeros(tokens, 128, **on_gpu)
    mix(x, route(logits, 8, True), up, down)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        routes = route(logits, 8, True)
        out = mix(x, routes, up, down)
    x.normal_()
    logits.normal_()
    graph.replay()
    shares = logits.float().topk(8).values.softmax(1)
    torch.testing.assert_close(routes.shares, shares)
    torch.testing.assert_close(logits.gather(1, routes.experts.long()).float().softmax(1), shares)
    exact = [Stack(stack.weight.cpu().float()) for stack in (up, down)]
    wanted = mix_torch(x.cpu().float(), Routes(routes.experts.cpu(), routes.shares.cpu()), *exact)
    torch.testing.assert_close(out.cpu().float(), wanted, atol=1e-2, rtol=2e-2)


@on_engine(
    Setup("qwen3_moe_published", workers="pd", prefill_chunk=203, cuda_graphs=True),
    Setup("qwen3_vl_moe_published", workers="epd", prefill_chunk=37, cuda_graphs=False),
    Setup("nemotron_moe_published", workers="pd", prefill_chunk=203, kv_cache_tokens=65536, cuda_graphs=True),
    Setup("nvila", workers="epd", cuda_graphs=False),
    Setup("hyperclovax_seed", workers="epd", cuda_graphs=False),
)
def test_float32_equals_transformers(engine):
    asked = [request([5, 6, 7], max_tokens=20), request(list(range(300)), width=4, max_tokens=12)]
    if reference(engine.model).processor:
        asked.append(request(picture(1, 112, 48), picture(2, 40, 90), "side by side", width=2, max_tokens=8))
    for each, response in zip(asked, engine.generate_together(asked), strict=True):
        reference(engine.model).check(each, response.choices)
