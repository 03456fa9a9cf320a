"""What holds for every timeline, over the simulation's orderings, crashes, preemptions and hang-ups."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb
from tercet_router import demand
from tercet_router.dispatch import Dispatcher
from tercet_router.links import Link
from tercet_router.placement import Route
from tercet_router.timeline import Stage, Timeline
from tests.simulation.test_orderings import simulate_all

WAY = [Stage.PREPROCESS, Stage.PREPARE, Stage.QUEUE, Stage.PREFILL_QUEUE, Stage.PREFILL, Stage.DECODE]


def check(timeline):
    for kinds in (WAY, [Stage.ENCODE], [Stage.TRANSFER]):
        stretches = [each for each in timeline.stretches if each.stage in kinds]
        times = [0, *(time for each in stretches for time in (each.start, each.end)), timeline.seconds]
        assert times == sorted(times), "a moment is counted twice"
    for number, attempt in enumerate(timeline.attempts, 1):
        own = [each for each in timeline.stretches if each.attempt == number]
        assert all(attempt.start <= each.start and each.end <= attempt.end for each in own)
        assert all(each.service[0] in each.worker for each in own if each.worker)
        way = [stage for stage, _ in itertools.groupby(each.stage for each in own if each.stage in WAY)]
        assert way == sorted(set(way), key=WAY.index)
        if Stage.DECODE in way:
            where = {each.stage: each.worker for each in own}
            moved = any(each.bytes for each in own if each.service == "decode")
            assert way[-4:] == WAY[-4:] and moved == (where[Stage.PREFILL] != where[Stage.DECODE])
    assert 0 <= timeline.cached_images <= timeline.images and timeline.cached_tokens <= timeline.prompt_tokens


def test_stages_follow_each_other_within_their_attempt_on_a_worker_of_their_role(monkeypatch):
    close, timelines = Dispatcher.close, []

    def keep(dispatcher, ticket):
        close(dispatcher, ticket)
        ticket.timeline.close()
        timelines.append(ticket.timeline)

    monkeypatch.setattr(Dispatcher, "close", keep)
    asyncio.run(simulate_all(range(80)))
    for timeline in timelines:
        check(timeline)
    causes = {attempt.given_up for timeline in timelines for attempt in timeline.attempts}
    assert causes >= {"preempted", "worker_lost", "transfer_failed"}
    assert {each.stage for timeline in timelines for each in timeline.stretches} == set(Stage)


@pytest.mark.parametrize(
    ("stages", "rows", "waited", "filled"),
    [
        ([Stage.DECODE] * 4, 1, 0, 0.6),
        ([Stage.DECODE, *[Stage.PREFILL_QUEUE] * 3], 1, 0, 0.15),
        ([Stage.DECODE, *[Stage.QUEUE] * 30], 1, 0, 0.6),
        ([Stage.DECODE, *[Stage.QUEUE] * 30], 1, 5, 1),
        ([Stage.PREFILL, *[Stage.QUEUE] * 30], 1, 5, 0),
        ([Stage.DECODE] * 2, 400, 0, 0.8),
    ],
)
def test_decode_is_as_full_as_its_decoding_requests_make_it(monkeypatch, stages, rows, waited, filled):
    link = Link(pb.Card(page_tokens=16, kv_tokens=1600), api.WorkerStatus(requests=len(stages), pages_held=60))
    link.load, attempt, tickets = len(stages), SimpleNamespace(route=Route(None, link, link)), []
    monkeypatch.setattr(Timeline, "now", lambda _: 0)
    for stage in stages:
        tickets.append(SimpleNamespace(timeline=Timeline("test"), attempt=attempt, rows=rows))
        tickets[-1].timeline.enter(stage)
    monkeypatch.setattr(Timeline, "now", lambda _: waited)
    assert demand.sample(tickets, max_rows=1000).decode == pytest.approx(filled)


def test_demand_is_a_mean_over_half_a_minute():
    waiting, signal = SimpleNamespace(timeline=Timeline("test"), attempt=None), demand.Demand(1000)
    waiting.timeline.enter(Stage.PREFILL_QUEUE)
    for tenth in range(1000):
        signal.tick(tenth / 10, [waiting] * (6 if tenth < 800 else 0))
    assert signal.mean() == pytest.approx((0, 2, 0), abs=0.1)
