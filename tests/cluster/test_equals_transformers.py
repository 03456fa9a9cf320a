"""Whole clusters of Ray actors give transformers' tokens, in float32."""

import pytest

from tests.support.models import SMOLLM, SMOLVLM
from tests.support.pictures import PHOTO, picture
from tests.support.requests import request
from tests.support.served import DEFAULT_SPLIT, SMALL_SPLIT, SPARES, Setup, on_cluster, on_engine

ONE_TILE = {"do_image_splitting": False}
STORY = "The lighthouse keeper climbed the stairs each evening, lit the lamp, and wrote the weather in his book. "
WIDE, TALL = picture(1, 112, 48), picture(2, 40, 90)

REQUESTS = {
    SMOLLM: [
        request("What is the capital of France?", max_tokens=12),
        request(prompt=STORY * 2, max_tokens=8),
        request("Name one colour.", width=4, max_tokens=10),
        request(prompt=STORY, width=7, n=3, max_tokens=6, beams={"length_penalty": 2}),
    ],
    SMOLVLM: [
        request(PHOTO, "What animal is this?", max_tokens=8, image_options=ONE_TILE),
        request(PHOTO, "Describe the photo.", width=3, max_tokens=6, image_options=ONE_TILE),
        request("Say hello.", max_tokens=4),
    ],
    "qwen3_vl": [
        request(WIDE, TALL, "Which is larger?", max_tokens=20, stops={"ignore_eos": True}),
        request("First ", TALL, " and then ", WIDE, width=4, max_tokens=20),
        request(WIDE, "One picture", width=33, n=5),
        request(PHOTO, TALL, STORY, width=2),
        request(STORY * 3, width=5),
        request(STORY, n=3),
    ],
}


def _layouts(model, chunks):
    return [
        Setup(model, workers=workers, prefill_chunk=chunk, cuda_graphs=padded)
        for workers, chunk, padded in zip(("epd", "e,pd", "e,p,d"), chunks, (False, True, False), strict=True)
    ]


*JOINT_TEXT, SPLIT_TEXT = _layouts(SMOLLM, (37, 19, 23))
*JOINT_SMALL, SPLIT_SMALL = _layouts("qwen3_vl", (7, 17, 11))


@on_cluster(SPLIT_TEXT, DEFAULT_SPLIT, *JOINT_SMALL, SMALL_SPLIT, SPARES)
@pytest.mark.parametrize("together", [False, True], ids=["alone", "mixed"])
def test_greedy_and_beam_answers_equal_transformers(cluster, together):
    cluster.assert_equals_transformers(REQUESTS[cluster.model], together)

    # Tensors came over NIXL to the workers that lack the role before theirs, and to no others.
    cluster.assert_clean()
    workers = cluster.workers()
    readers = {"p", "d", "pd"} if any(worker["roles"] == "e" for worker in workers) else {"d"}
    assert {w["roles"] for w in workers if w["bytes_received"]} == readers & {w["roles"] for w in workers}


@on_engine(*JOINT_TEXT, *_layouts(SMOLVLM, (37, 53, 29)), SPLIT_SMALL)
@pytest.mark.parametrize("together", [False, True], ids=["alone", "mixed"])
def test_so_do_the_other_layouts_and_chunks_without_ray(engine, together):
    engine.assert_equals_transformers(REQUESTS[engine.model], together)


@on_cluster(DEFAULT_SPLIT)
def test_smolvlm_sees_the_cat_in_a_photo_of_several_tiles(cluster):
    tiled = request(PHOTO, "What animal is this?", max_tokens=8, image_options={"size": {"longest_edge": 600}})
    [response] = cluster.assert_equals_transformers([tiled])
    assert response.usage.prompt_tokens > 2 * 64
    assert "cat" in response.choices[0].text.lower()


@on_cluster(SPARES)
def test_a_crowd_is_spread_over_every_worker(cluster):
    cluster.assert_equals_transformers(REQUESTS["qwen3_vl"] * 6)
    cluster.assert_clean()
    workers = cluster.workers()
    assert sorted(worker["roles"] for worker in workers) == ["d", "d", "e", "e", "p", "p"]
    assert len({worker["pid"] for worker in workers}) == 6
    assert all(worker["bytes_received"] for worker in workers if worker["roles"] != "e")
