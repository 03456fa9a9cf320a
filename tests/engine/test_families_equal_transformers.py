"""Every family, rope kind, chunk size and width gives transformers' tokens, and the check notices when it does not."""

import numpy as np
import pytest

from tercet_core.models.decoder import Decoder
from tercet_core.models.families.qwen3_vl import Qwen3VL
from tercet_core.models.family import Family
from tercet_core.post import Post
from tercet_proto import inference_pb2 as api
from tests.support.oracle import oracle
from tests.support.pictures import PHOTO, picture
from tests.support.requests import request
from tests.support.served import Setup, on_engine

ENDLESS = {"ignore_eos": True}
WIDE, TALL = picture(1, 112, 48), picture(2, 40, 90)


def tokens(length):
    return np.random.default_rng(length).integers(0, 570, length).tolist()


# Prompts end before, on and after the edges of pages, and outputs cross them.
TEXTS = [
    *(request(tokens(length), max_tokens=20, stops=ENDLESS) for length in (1, 15, 16, 17, 64, 150)),
    *(request(tokens(length), width=width, max_tokens=24) for length, width in ((2, 2), (32, 3), (33, 8), (97, 4))),
    request(tokens(31), width=4, max_tokens=70, stops=ENDLESS),
    request(tokens(40), max_tokens=1),
    request(tokens(41), width=5, max_tokens=1),
    request("A question, as a chat.", n=3),
]
IMAGES = [
    request(WIDE, TALL, "side by side", max_tokens=20, stops=ENDLESS),
    request(TALL, WIDE, "side by side", width=4, max_tokens=20),
    request("Before ", PHOTO, " between ", TALL, " after.", width=3),
    request(WIDE, WIDE, max_tokens=8, stops=ENDLESS),
    request(picture(3, 30, 150), width=2),
]

LLAMA = Setup("llama", workers="p,d", prefill_chunk=7)
PADDED_LLAMA = Setup("llama", workers="pd", prefill_chunk=64, cuda_graphs=True)
QWEN3_VL = Setup("qwen3_vl", workers="e,p,d", prefill_chunk=7, cuda_graphs=True)
TEXT_SETUPS = [
    LLAMA,
    PADDED_LLAMA,
    Setup("llama_tied", workers="pd", prefill_chunk=1),
    Setup("llama_sharded", workers="pd"),
    Setup("llama_llama3", workers="pd", prefill_chunk=33),
    Setup("llama_yarn", workers="p,d", prefill_chunk=16, cuda_graphs=True),
    Setup("qwen3", workers="p,d", prefill_chunk=23),
]
VISION_SETUPS = [
    QWEN3_VL,
    Setup("qwen3_vl", workers="epd", prefill_chunk=1),
    Setup("qwen3_vl", workers="ep,d", prefill_chunk=16),
    Setup("idefics3", workers="e,pd", prefill_chunk=7),
    Setup("idefics3", workers="epd", prefill_chunk=64, cuda_graphs=True),
]


@on_engine(*TEXT_SETUPS, *VISION_SETUPS)
@pytest.mark.parametrize("together", [False, True], ids=["alone", "mixed"])
def test_greedy_and_beam_answers_equal_transformers(engine, together):
    engine.assert_equals_transformers(IMAGES + TEXTS[::3] if oracle(engine.model).processor else TEXTS, together)


@on_engine(LLAMA, PADDED_LLAMA, *VISION_SETUPS)
def test_answers_from_the_cache_equal_transformers(engine):
    asked = IMAGES if oracle(engine.model).processor else TEXTS
    engine.generate_together(asked)
    responses = engine.generate_together(asked)
    for each, response in zip(asked, responses, strict=True):
        oracle(engine.model).check(each, response.choices)
    assert any(response.usage.cached_tokens for response in responses)


@on_engine(LLAMA, PADDED_LLAMA, QWEN3_VL)
def test_widths_up_to_512_share_a_batch(engine):
    prompt = (WIDE, "wide") if oracle(engine.model).processor else (tokens(21),)
    widths = (1, 2, 5, 31, 64, 129, 512)
    responses = engine.assert_equals_transformers([request(*prompt, width=width, max_tokens=6) for width in widths])
    assert tuple(len(response.choices) for response in responses) == widths


@on_engine(LLAMA)
def test_beams_that_finish_early_are_ranked_by_transformers_rules(engine):
    responses = engine.assert_equals_transformers(
        [
            request(tokens(length), width=4, max_tokens=30, beams={"length_penalty": power, "early_stopping": mode})
            for length in (9, 50)
            for power in (-1, 0, 1, 2)
            for mode in api.Beams.EarlyStopping.values()
        ]
    )
    assert {choice.finish_reason for response in responses for choice in response.choices} == {api.STOP, api.LENGTH}


@on_engine(LLAMA, QWEN3_VL)
def test_beams_under_a_grammar_equal_transformers(engine):
    prompt = (TALL, "say") if oracle(engine.model).processor else ("say",)
    grammars = [{"regex": "[a-z ]{3,12}"}, {"regex": "(the|cat|and){2}"}, {"choice": {"texts": ["yes", "true"]}}]
    engine.assert_equals_transformers(
        [request(*prompt, width=width, max_tokens=16, grammar=grammar) for grammar in grammars for width in (1, 4, 9)]
    )


def one_axis_for_images(monkeypatch):
    monkeypatch.setattr(Qwen3VL, "positions", lambda *args: Family.positions(*args).repeat(3, axis=0))


def rows_swapped_with_columns(monkeypatch):
    positions = Qwen3VL.positions
    monkeypatch.setattr(Qwen3VL, "positions", lambda *args: positions(*args)[[0, 2, 1]])


def extra_planes_dropped(monkeypatch):
    forward = Decoder.forward

    def without_planes(decoder, step):
        if step.embeddings is not None:
            step.embeddings = step.embeddings[:, :1]
        return forward(decoder, step)

    monkeypatch.setattr(Decoder, "forward", without_planes)


def images_reversed(monkeypatch):
    handle = Post._handle

    def reversing(post, signal):
        if signal.HasField("describe"):
            signal.describe.images.reverse()
        handle(post, signal)

    monkeypatch.setattr(Post, "_handle", reversing)


@on_engine(Setup("qwen3_vl", workers="ep,d", prefill_chunk=16))
@pytest.mark.parametrize("asked", IMAGES[:2], ids=["greedy", "beams"])
@pytest.mark.parametrize(
    "corrupt", [one_axis_for_images, rows_swapped_with_columns, extra_planes_dropped, images_reversed]
)
def test_the_check_fails_on_a_corrupted_engine(engine, asked, corrupt):
    engine.assert_equals_transformers([asked])
    with pytest.MonkeyPatch.context() as monkeypatch:
        corrupt(monkeypatch)
        with pytest.raises(AssertionError, match="No near tie explains"):
            engine.assert_equals_transformers([asked])
