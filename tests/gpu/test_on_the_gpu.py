"""The kernels, CUDA graphs and VRAM transfers give the answers of transformers on the CPU. Needs no network."""

import json

import jsonschema
import numpy as np
import pytest
import torch

from tests.support.models import model_folder
from tests.support.oracle import Oracle, oracle
from tests.support.pictures import PHOTO, picture
from tests.support.requests import request
from tests.support.served import SMALL_SPLIT, Setup, on_cluster, on_engine

ENDLESS = {"ignore_eos": True}
WIDE, TALL = picture(1, 112, 48), picture(2, 40, 90)
LONG = np.random.default_rng(0).integers(0, 570, 700).tolist()

TEXTS = [
    request(LONG[:17], max_tokens=40, stops=ENDLESS),
    request(LONG, max_tokens=8, stops=ENDLESS),
    request(LONG[:32], n=3, penalties={"repetition": 1.3, "frequency": 0.5}),
    request(LONG[:300], width=4, max_tokens=70, stops=ENDLESS),
    request(LONG[:33], width=7, max_tokens=24),
    request(LONG[:21], width=130, max_tokens=5),
    request("say", grammar={"regex": "[a-z ]{3,12}"}, max_tokens=16),
    request("say", width=4, grammar={"regex": "[a-z ]{3,12}"}, max_tokens=16),
]
IMAGES = [
    request(WIDE, TALL, "side by side", max_tokens=20, stops=ENDLESS),
    request("Before ", PHOTO, " between ", TALL, width=4, max_tokens=20),
    request(TALL, "say", width=4, grammar={"regex": "(the|cat|and){2}"}, max_tokens=16),
]
SOURCES = [
    request(LONG[:17], max_tokens=20),
    request(LONG[:300], width=2, max_tokens=40, beams={"length_penalty": 1}, stops={"min_tokens": 30}),
    request(LONG[:33], width=4, max_tokens=20),
    request("say", width=2, grammar={"choice": {"texts": ["yes", "the cat"]}}),
]
SCHEMA = {
    "type": "object",
    "properties": {"cat": {"type": "boolean"}, "name": {"enum": ["yes", "no"]}},
    "required": ["cat", "name"],
    "additionalProperties": False,
}


def _requests(served):
    if oracle(served.model).encodes_text:
        return SOURCES
    return IMAGES + TEXTS[:4] if oracle(served.model).processor else TEXTS


@on_engine(
    *(Setup("llama", workers="pd", prefill_chunk=203, cuda_graphs=graphs) for graphs in (False, True)),
    *(Setup("qwen3_vl", workers="epd", prefill_chunk=37, cuda_graphs=graphs) for graphs in (False, True)),
    Setup("idefics3", workers="epd", cuda_graphs=False),
    *(Setup("bart", workers="epd", prefill_chunk=37, cuda_graphs=graphs) for graphs in (False, True)),
    Setup("t5", workers="epd", cuda_graphs=True),
    Setup("nemotron_h", workers="pd", prefill_chunk=203, kv_cache_tokens=65536, cuda_graphs=True),
    Setup("qwen3_5", workers="epd", prefill_chunk=203, cuda_graphs=True),
)
@pytest.mark.parametrize("together", [False, True], ids=["alone", "mixed"])
def test_float32_equals_transformers(engine, together):
    engine.assert_equals_transformers(_requests(engine), together)


@on_engine(
    *(
        Setup(model, workers="epd", dtype="bfloat16", cuda_graphs=True)
        for model in ("qwen3_vl", "bart", "nemotron_h", "qwen3_5")
    )
)
def test_bfloat16_is_about_as_close_to_float32_as_transformers_own(engine):
    exact = oracle(engine.model)
    prompts = [(WIDE, TALL, "side by side") if exact.processor else ("Hello",), (LONG[:500],), (LONG[:20],)]
    assert_as_close_as_transformers(engine, prompts, 24)


def assert_as_close_as_transformers(engine, prompts, tokens):
    exact, rounded = oracle(engine.model), Oracle(model_folder(engine.model), torch.bfloat16)
    asked = [request(*p, width=w, max_tokens=tokens, stops=ENDLESS, logprobs=0) for p in prompts for w in (None, 2)]
    ours, theirs = [], []
    for each, response in zip(asked, engine.generate_together(asked), strict=True):
        choice = response.choices[-1]
        tokens, places = list(choice.tokens), range(len(choice.tokens))
        truth = exact.logprobs(each, tokens)[places, tokens]
        ours.append(torch.tensor([entry.logprob for entry in choice.logprobs]) - truth)
        theirs.append(rounded.logprobs(each, tokens)[places, tokens] - truth)
    assert torch.cat(ours).abs().mean() < 1.5 * torch.cat(theirs).abs().mean()


@on_cluster(SMALL_SPLIT)
def test_three_processes_pass_tensors_from_vram_to_vram(cluster):
    cluster.assert_equals_transformers(_requests(cluster))
    beams = cluster.generate(request(PHOTO, width=4, max_tokens=200, grammar={"json_schema": json.dumps(SCHEMA)}))
    assert len(beams.choices) == 4
    for choice in beams.choices:
        jsonschema.validate(json.loads(choice.text), SCHEMA)
    cluster.assert_clean()
    workers = cluster.workers()
    assert {worker["roles"] for worker in workers if worker["bytes_received"]} == {"p", "d"}
    assert all(worker["device"].startswith("cuda") for worker in workers)
