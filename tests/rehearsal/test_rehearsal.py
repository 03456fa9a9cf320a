"""The engine as a GPU runs it gives transformers' answers, and no step waits for the device."""

import contextlib
import re

import pytest
import torch

from tercet_core.batch import Batch
from tests.engine.test_videos import ask, video
from tests.families.test_conformance import SETUPS
from tests.gpu.test_on_the_gpu import assert_as_close_as_transformers
from tests.rehearsal import pretend_gpu
from tests.rehearsal.pretend_gpu import DEVICE
from tests.support.engine import start_engine
from tests.support.family_models import reference
from tests.support.interpreter import mend_interpreter
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # of lanes that are masked out later
mend_interpreter()


@contextlib.contextmanager
def rehearsing(model, workers="epd", **fields):
    with pretend_gpu.pretending(), start_engine(Setup(model, workers=workers, **fields), gpu=0) as engine:
        assert all(worker["device"] == str(DEVICE) for worker in engine.workers())
        pretend_gpu.waits.clear()
        yield engine
        engine.assert_clean()
    assert not pretend_gpu.waits


def check(engine, asked):
    for each, response in zip(asked, engine.generate_together(asked), strict=True):
        reference(engine.model).check(each, response.choices)


def test_a_mixed_batch_equals_transformers_and_draws_as_it_does_alone(monkeypatch):
    drafts, add_draft = [], Batch.add_draft
    monkeypatch.setattr(Batch, "add_draft", lambda *arguments: drafts.append(1) or add_draft(*arguments))
    edits = {"repetition": 1.3, "logit_bias": {9: 1.5}, "no_repeat_ngram_size": 2, "suppress_tokens": [11]}
    asked = [
        request([5, 6, 7], max_tokens=4, logprobs=1, prompt_logprobs=1, penalties=edits),
        request(list(range(19)), width=3, max_tokens=4),
        request([8], grammar={"regex": "qzqzqzqz"}, max_tokens=5),
        request(picture(1, 32, 32), max_tokens=3),
    ]
    sampling = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 1}
    drawn = request([5, 6], n=2, max_tokens=3, sampling=sampling, grammar={"regex": "[a-z]+"})
    with rehearsing("qwen3_vl") as engine:
        check(engine, asked)
        alone, beside = engine.generate(drawn), engine.generate_together([asked[1], drawn])[1]
    assert drafts
    assert alone.choices == beside.choices and all(re.fullmatch("[a-z]+", choice.text) for choice in alone.choices)


@pytest.mark.parametrize("model", [setup.model for setup in SETUPS])
def test_a_family_equals_transformers_across_the_split(model):
    asked = [request([5, 6, 7], max_tokens=4), request(list(range(4, 23)), width=2, max_tokens=3)]
    if reference(model).processor:
        asked.append(request(picture(1, 48, 32), max_tokens=2))
    if model.startswith("qwen") and reference(model).processor:
        asked.append(ask(video(1, 8), max_tokens=2))
    with rehearsing(model, "e,p,d") as engine:
        check(engine, asked)


@pytest.mark.parametrize("model", ["qwen3_vl", "bart", "t5", "qwen3_moe", "nemotron_h", "qwen3_5"])
def test_a_family_in_bfloat16_is_about_as_close_to_float32_as_in_transformers(model):
    with rehearsing(model, dtype="bfloat16") as engine:
        first = (picture(1, 48, 32),) if reference(model).processor else ("Hello",)
        assert_as_close_as_transformers(engine, [first, (list(range(4, 43)),)], 6)


def _captured(action):
    pretend_gpu.Graph().capture_begin(None, "")
    try:
        action()
    finally:
        pretend_gpu.Graph().capture_end()


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.numpy(),
        lambda x: torch.ones(3)[x.long()],
        lambda x: _captured(x.tolist),
        lambda x: _captured(lambda: x[x > 0]),
        lambda x: _captured(lambda: torch.ones(3).to(DEVICE, non_blocking=True)),
    ],
)
def test_the_pretence_refuses_what_a_gpu_does(fault):
    with pretend_gpu.Device():
        x = torch.ones(3, device=DEVICE) * 2
        with pytest.raises(AssertionError):
            fault(x)


def test_a_download_arrives_only_once_the_host_has_waited():
    with pretend_gpu.Device():
        x, event = torch.ones(1, device=DEVICE).to("cpu", non_blocking=True), pretend_gpu.Event()
        event.record()
        assert x.isnan()
        event.synchronize()
        assert x == 1
