import copy
import json
from fractions import Fraction

import grpc
import numpy as np
import pytest

from tercet_common.errors import InvalidRequestError
from tercet_common.settings import Settings
from tercet_core.models.family import family_of
from tercet_core.models.qwen_video import GridFamily
from tercet_encoder import towers
from tercet_encoder.preparer import Preparer
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb
from tests.support.family_models import reference
from tests.support.models import model_folder
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup, on_engine
from tests.support.video_files import film, scenes

ENDLESS = {"ignore_eos": True}
SMALL = {"size": {"shortest_edge": 32**2, "longest_edge": 128**2}}
# Those of other tests, so that they start once.
SETUPS = [
    Setup("qwen3_vl", workers="ep,d", prefill_chunk=7),
    Setup("qwen2_vl_published", workers="e,p,d", prefill_chunk=7),
    Setup("qwen2_5_vl_published", workers="e,p,d", prefill_chunk=7, cuda_graphs=True),
]
BUILT_ON_THEM = [
    Setup("qwen3_vl_moe_published", workers="e,pd", prefill_chunk=7),
    Setup("qwen3_5_moe_published", workers="e,pd", prefill_chunk=19, cuda_graphs=True),
    Setup("qwen3_vl", workers="e,pd:2", prefill_chunk=23),
]
MODELS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]


def video(seed, count=36, size=(48, 32), fps=10, low_detail=False):
    return api.Part(video={"data": film(scenes(seed, count, *size), fps=fps), "low_detail": low_detail})


def ask(*content, options=None, **fields):
    return request(*content, image_options={"videos_kwargs": SMALL} | (options or {}), **{"max_tokens": 6} | fields)


def check(engine, asked):
    responses = engine.generate_together(asked)
    for each, response in zip(asked, responses, strict=True):
        reference(engine.model).check(each, response.choices)
    return responses


@on_engine(*SETUPS, *BUILT_ON_THEM)
def test_answers_about_videos_equal_transformers_cold_and_cached(engine):
    long, tall = video(1), video(2, 45, (30, 70), Fraction(30000, 1001))
    asked = [
        ask(long, "What happens?", stops=ENDLESS, echo=True),
        ask("a ", picture(1), tall, " and ", long, picture(2, 40, 90), width=3, options={"fps": 3.5}, echo=True),
        ask(tall, width=2, options={"num_frames": 5}, grammar={"regex": "(yes|no|the cat)+"}, echo=True),
    ]
    for _ in range(2):
        responses = check(engine, asked)
    for each, response in zip(asked, responses, strict=True):
        assert response.prompt_tokens == reference(engine.model).inputs(each)["input_ids"][0].tolist()
        if "qwen3_5" not in engine.model:  # recurrent state is not cached
            assert response.usage.cached_tokens > response.usage.prompt_tokens - 17


@on_engine(*SETUPS[::2])
def test_the_same_frames_at_another_speed_are_another_prompt(engine):
    fast, slow = (ask(video(3, 8, fps=fps), "?", width=2, options={"num_frames": 8}) for fps in (8, 1))
    (first,), (second,) = check(engine, [fast]), check(engine, [slow])
    assert first.choices[0].score != second.choices[0].score


@on_engine(SETUPS[2])
def test_frames_that_go_through_the_tower_together_give_the_same_answer(engine, monkeypatch):
    runs = towers._runs
    monkeypatch.setattr(towers, "_runs", lambda pictures, _: runs(pictures, 60))
    check(engine, [ask(video(4), picture(5), video(5), width=2)])


@on_engine(SETUPS[2])
def test_the_check_fails_without_the_time_axis(engine, monkeypatch):
    positions = GridFamily.positions

    def untimed(family, length, images):
        (image,) = copy.deepcopy(images)
        image.frame_times[:] = range(len(image.frame_times))
        return positions(family, length, [image])

    monkeypatch.setattr(GridFamily, "positions", untimed)
    with pytest.raises(AssertionError, match=r"No near tie|Wrong scores"):
        check(engine, [ask(video(6), width=2)])


@on_engine(SETUPS[0])
def test_a_bad_video_is_refused_by_its_number_and_harms_no_other_request(engine):
    good = video(7)
    cut = api.Part(video={"data": good.video.data[:2000]})
    for content, cause in (([good, picture(1), cut], "Video 2 of 2: .*truncated"), ([good] * 5, "--max-videos")):
        with pytest.raises(grpc.RpcError, match=cause) as refusal:
            engine.generate(ask(*content))
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    check(engine, [ask(good)])
    assert engine.stub.GetModel(api.GetModelRequest()).takes_videos


def prepared(preparer, part, **options):
    layout, clip = preparer(part.video.data, True, part.video.low_detail, json.dumps(options), "")
    return pb.ImageLayout.FromString(layout), clip


def preparer_of(model, **fields):
    return Preparer(model_folder(model), Settings(model=model, **fields))


@pytest.mark.parametrize("model", MODELS)
def test_frames_tokens_and_positions_equal_those_of_transformers(model):
    oracle, family, draw = reference(model), family_of(model_folder(model)), np.random.default_rng(0)
    preparer, scales = preparer_of(model, max_video_tokens=1 << 20), oracle.processor.video_processor
    for seed in range(10):
        count, size = int(draw.integers(4, 60)), (2 * draw.integers(4, 60, 2)).tolist()
        part = video(seed, count, size, [3, 10, 25, Fraction(30000, 1001)][seed % 4])
        options = [{}, {"fps": float(draw.uniform(0.5, 9))}, {"num_frames": int(draw.integers(2, count))}][seed % 3]
        options |= {"videos_kwargs": SMALL} if seed else {}
        layout, clip = prepared(preparer, part, **options)
        theirs = oracle.inputs(request(part, image_options=options))
        mean, std = (np.reshape(each, (3, 1)) for each in (scales.image_mean, scales.image_std))
        ours = ((clip.pixels / 255 - mean) / std).reshape(len(clip.pixels), -1)
        np.testing.assert_allclose(ours, theirs["pixel_values_videos"], atol=1e-5)

        tokens = theirs["input_ids"][0].tolist()
        layout.start = tokens.index(layout.placeholder) - layout.tokens[:].index(layout.placeholder)
        assert tokens[layout.start :][: len(layout.tokens)] == layout.tokens
        positions, _ = oracle.model.model.get_rope_index(**theirs)
        np.testing.assert_array_equal(family.positions(len(tokens), [layout]), positions[:, 0])


@pytest.mark.parametrize("model", MODELS[1:])
def test_a_video_is_thinned_out_and_scaled_down_to_the_limits(model):
    preparer, long = preparer_of(model, max_video_frames=6, max_video_tokens=300), video(8, 40, (320, 240), fps=1)
    layout, _ = prepared(preparer, long)
    assert layout.grid[0] == 3 and 200 < layout.embeddings <= 300
    assert layout.grid[2] / layout.grid[1] == pytest.approx(4 / 3, abs=0.15)
    long.video.low_detail = True
    assert prepared(preparer, long)[0].embeddings <= 3 * 64
    assert prepared(preparer, video(9, 1))[0].grid[0] == 1
    assert prepared(preparer, video(9, 3), num_frames=6)[0].grid[0] == 1
    for options, cause in [
        ({"num_frames": 7}, "from 2 to 6"),
        ({"num_frames": 4, "fps": 1}, "not both"),
        *(({"fps": fps}, "'fps' must") for fps in (0, -1, "2", True, [1], 1e300)),
        ({"videos_kwargs": 3}, "JSON object"),
        ({"videos_kwargs": {"size": {"longest_edge": 1 << 40}}}, "video option 'size.longest_edge' must"),
        ({"do_resize": False}, "video option 'do_resize' is not known; this model takes fps, num_frames, .*max_pixels"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            prepared(preparer, long, **options)
    with pytest.raises(InvalidRequestError, match="from 2 to 2"):  # they would have less than a token each
        prepared(preparer_of(model, max_video_tokens=32), video(9, 70), num_frames=68)
    with pytest.raises(InvalidRequestError, match=r"4000x16 video.*aspect ratio"):
        prepared(preparer, video(9, 2, (4000, 16)))
