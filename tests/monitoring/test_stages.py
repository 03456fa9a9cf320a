"""Timings, metrics and the pools' demand, on real workers in each kind of SPEC."""

import contextlib
import secrets
import time
from collections import Counter

import grpc
import pytest

from tercet_decode.decode import Decode
from tercet_encoder.encoder import Encoder
from tercet_prefill.prefill import Prefill
from tercet_prefill.prompt import Prompt
from tercet_proto import inference_pb2 as api
from tercet_proto.inference_pb2_grpc import InferenceStub
from tercet_router import demand
from tercet_router.dispatch import Dispatcher
from tercet_router.ticket import Ticket
from tests.support.engine import start_router
from tests.support.harm import until
from tests.support.monitoring import samples
from tests.support.pictures import picture
from tests.support.processors import PROCESSORS
from tests.support.requests import request
from tests.support.served import Setup, on_engine

SPLIT = Setup("qwen3_vl", workers="e,p,d", prefill_chunk=11, logits_processor=PROCESSORS)
JOINT = Setup("qwen3_vl", workers="epd", prefill_chunk=5, cuda_graphs=True, logits_processor=PROCESSORS)
HALF = Setup("qwen3_vl", workers="ep,d", prefill_chunk=16)
T5 = Setup("t5", workers="e,pd", prefill_chunk=7, cuda_graphs=True)


def metrics(stub):
    return samples(stub.GetMetrics(api.GetMetricsRequest()).text)


def rise(stub, before):
    return Counter({key: value - before[key] for key, value in metrics(stub).items()})


def asked(*content, **fields):
    return request(
        *content, **{"cache_salt": secrets.token_hex(), "stops": {"min_tokens": 12}, "timings": True} | fields
    )


def received(engine):
    engine.assert_clean()
    return sum(worker["bytes_received"] for worker in engine.workers())


@on_engine(SPLIT, JOINT, HALF, T5)
@pytest.mark.parametrize("width", [None, 3])
def test_a_reply_and_the_metrics_agree_on_each_stage_and_its_worker(engine, width):
    content = [list(range(3, 40))] if engine.model == "t5" else ["Look:", picture(1), "and", picture(2)]
    before, bytes_before = metrics(engine.stub), received(engine)
    reply = engine.generate(asked(*content, width=width))
    risen, moved = rise(engine.stub, before), received(engine) - bytes_before

    holder = {role: worker["id"] for worker in engine.workers() for role in worker["roles"]}
    wanted = {("prepare", ""), ("queue", holder["d"]), ("encode", holder["e"]), ("decode", holder["d"])}
    wanted |= {("prefill_queue", holder["p"]), ("prefill", holder["p"])}
    wanted |= {("preprocess", holder["e"])} if engine.model != "t5" else set()
    wanted |= {("transfer", holder[reader]) for source, reader in ("ep", "pd") if holder[source] != holder[reader]}
    assert {(timing.stage, timing.worker) for timing in reply.timings} == wanted
    assert sum(timing.bytes for timing in reply.timings) == risen["tercet_transfer_bytes_total",] == moved
    for stage, _ in wanted:
        seconds = sum(timing.seconds for timing in reply.timings if timing.stage == stage)
        assert (risen["tercet_stage_seconds_count", stage], seconds > 0) == (1, True)
        assert risen["tercet_stage_seconds_sum", stage] == pytest.approx(seconds, abs=1e-9)

    first, gap = risen["tercet_time_to_first_token_seconds_sum",], risen["tercet_token_gap_seconds_sum",]
    decode = reply.timings[-1]
    assert decode.stage == "decode" and decode.start <= first + 1e-9 and gap > 0
    assert first + 11 * gap == pytest.approx(decode.start + decode.seconds, abs=1e-6)
    assert risen["tercet_prompt_tokens_total",] == reply.usage.prompt_tokens
    assert risen["tercet_completion_tokens_total",] == reply.usage.completion_tokens == 12 * (width or 1)
    assert (risen["tercet_images_total",], risen["tercet_cached_images_total",]) == (2 * (engine.model != "t5"), 0)


@on_engine(SPLIT, JOINT)
@pytest.mark.parametrize(
    ("role", "method", "stage"),
    [(Encoder, "_begin", "encode"), (Prefill, "_hand_over", "prefill"), (Decode, "_finish", "decode")],
)
def test_a_delay_shows_in_the_stage_that_had_it(engine, monkeypatch, role, method, stage):
    work, start, timelines = getattr(role, method), Ticket.start, []

    def slow(self, *arguments):
        if timelines and (role is not Encoder or self._queue):
            timeline = timelines.pop()
            until(lambda: (timeline.encoding or timeline.current or timeline.stretches[0]).stage == stage, 30)
            time.sleep(0.2)
        return work(self, *arguments)

    monkeypatch.setattr(Ticket, "start", lambda ticket, job: timelines.append(ticket.timeline) or start(ticket, job))
    monkeypatch.setattr(role, method, slow)
    reply = engine.generate(asked(picture(3), "What is this?"))
    assert not timelines and sum(timing.seconds for timing in reply.timings if timing.stage == stage) >= 0.2


@on_engine(SPLIT, JOINT)
def test_cache_hits_are_counted_for_prompts_and_for_images(engine):
    salt, words = secrets.token_hex(), "and tell me a great deal about what is in it. " * 2
    engine.generate(asked("Look", picture(4), words, cache_salt=salt))
    for content, images, hits in [
        (["Look", picture(4), words], 1, 1),
        (["Another start", picture(4), picture(5)], 2, 1),
    ]:
        before = metrics(engine.stub)
        reply = engine.generate(asked(*content, cache_salt=salt))
        risen = rise(engine.stub, before)
        assert (risen["tercet_images_total",], risen["tercet_cached_images_total",]) == (images, hits)
        assert risen["tercet_cached_tokens_total",] == reply.usage.cached_tokens
        assert reply.usage.cached_tokens or images == 2


@contextlib.contextmanager
def another_router(engine):
    with start_router(SPLIT.settings(), engine.worker_addresses) as address, grpc.insecure_channel(address) as channel:
        stub = InferenceStub(channel)
        until(lambda: len(stub.GetCluster(api.GetClusterRequest()).workers) == len(engine.worker_addresses))
        yield stub


@on_engine(SPLIT, JOINT)
def test_only_the_pool_that_stands_still_has_demand_and_two_routers_add_up_to_it(engine, monkeypatch):
    def total():
        both = metrics(engine.stub) + metrics(other)
        return [both["tercet_pool_demand", pool] for pool in ("encoder", "prefill", "decode")]

    def decode_fill():
        (worker,) = [worker for worker in engine.workers() if "d" in worker["roles"]]
        return worker["pages_held"] * 16 / SPLIT.settings().kv_cache_tokens

    monkeypatch.setattr(demand, "MEAN_SECONDS", 0)
    monkeypatch.setattr(demand, "_SAMPLE_SECONDS", 0)
    stalls = [pytest.MonkeyPatch() for _ in range(3)]
    with contextlib.ExitStack() as stack:
        other = stack.enter_context(another_router(engine))
        for stall, (role, method) in zip(
            stalls, [(Encoder, "launch"), (Prompt, "next_chunk"), (Decode, "launch")], strict=True
        ):
            stack.callback(stall.undo)
            stall.setattr(role, method, lambda *_: False)
        calls = [stub.Generate.future(asked(picture(6), "Well?")) for stub in (engine.stub, other, other)]
        until(lambda: total() == [3, 0, 0] and decode_fill())
        stalls[0].undo()
        until(lambda: total() == [0, 3, 0])
        stalls[1].undo()
        until(lambda: total() == [0, 0, pytest.approx(decode_fill())])
        assert decode_fill() > 0
        stalls[2].undo()
        assert all(call.result().choices for call in calls)
        until(lambda: total() == [0, 0, 0])


@on_engine(JOINT)
def test_a_workers_gauges_come_from_one_router_and_pass_to_another_when_that_one_leaves(engine, monkeypatch):
    def published(stub):
        return [key[2] for key in metrics(stub) if key[0] == "tercet_worker_pages"]

    def cut(dispatcher, link, reports):
        if link.published and not broken:
            broken.append(link)
            raise EOFError
        heard(dispatcher, link, reports)

    workers, heard, broken = [worker["id"] for worker in engine.workers()], Dispatcher.heard, []
    with another_router(engine) as other:
        assert (published(engine.stub), published(other)) == (workers, [])
        monkeypatch.setattr(Dispatcher, "heard", cut)
        until(lambda: published(other) == workers and engine.workers())
        assert published(engine.stub) == []
    until(lambda: published(engine.stub) == workers)
