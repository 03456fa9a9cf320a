"""An encoder keeps only so many bytes of pixels, and every request is answered all the same."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from tercet_common.errors import InternalError
from tercet_core.models.vision import Picture
from tercet_encoder import pixels
from tercet_encoder.pixels import File, Pixels
from tercet_proto import workers_pb2 as pb
from tests.simulation import test_orderings as simulation
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup, on_engine

LARGEST_REQUEST = 2 * 20 * 8  # in the simulation: two images of twenty 64-bit numbers


@pytest.fixture
def prepared_again(monkeypatch):
    files, prepare = [], Pixels.prepare
    monkeypatch.setattr(
        Pixels, "prepare", lambda self, file: (files.extend([file] * bool(file.size)), prepare(self, file))
    )
    return files


@pytest.mark.parametrize("room", [0, 200])
def test_under_any_ordering_the_room_is_exceeded_by_one_request_at_most(monkeypatch, prepared_again, room):
    files, most, step, prepare = {}, [], simulation.Host.step, Pixels.prepare

    def watched_prepare(store, file):
        files.setdefault(store, set()).add(file)
        prepare(store, file)

    def watched_step(host):
        step(host)
        for role in host.worker._roles:
            if store := getattr(role, "_pixels", None):
                most.append(sum(file.picture.pixels.nbytes for file in files.get(store, ()) if file.picture))
                assert most[-1] <= store.bytes <= room + LARGEST_REQUEST
                assert store.bytes == 0 or host.post.router_of, "pixels outlive their requests"

    monkeypatch.setattr(pixels, "ROOM", room)
    monkeypatch.setattr(Pixels, "prepare", watched_prepare)
    monkeypatch.setattr(simulation.Host, "step", watched_step)
    asyncio.run(simulation.simulate_all(range(80)))
    assert len(prepared_again) > 30 and max(most) > room


@on_engine(Setup("qwen3_vl", workers="ep,d", prefill_chunk=7))
@pytest.mark.parametrize(("room", "again"), [(pixels.ROOM, 0), (0, 6)])
def test_images_that_find_no_room_are_prepared_again_and_give_the_same_answers(
    engine, monkeypatch, prepared_again, room, again
):
    monkeypatch.setattr(pixels, "ROOM", room)
    seeds = range(900 + again, 903 + again)
    engine.assert_equals_transformers([request(picture(seed), "and", picture(seed, 40, 90)) for seed in seeds])
    assert len(prepared_again) == again


def test_a_file_that_gives_other_pixels_the_second_time_fails(monkeypatch):
    def submit(*_, **__):
        (call := Future()).set_result((pb.ImageLayout(hash=hashes.pop()).SerializeToString(), Picture(np.ones(9), "")))
        return call

    monkeypatch.setattr(pixels, "ROOM", 0)
    hashes, store, file = [b"a", b"b"], Pixels(SimpleNamespace(submit=submit)), File()
    store.prepare(file)
    assert (file.ready.result(), file.picture, store.bytes) == (None, None, 0)
    store.prepare(file)
    assert isinstance(file.ready.exception(), InternalError) and file.picture is None
