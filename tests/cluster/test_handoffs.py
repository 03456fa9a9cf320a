"""Hand-offs, small pools and caches, on real workers with NIXL between them. Each test must also end clean."""

import contextlib
import io
import random
import threading
import time
from collections import Counter

import grpc
import pytest
from PIL import Image

from tercet_core.leases import Leases
from tercet_core.pages import Pages
from tercet_core.transfer import Transfers
from tercet_encoder.encoder import Encoder
from tercet_proto import inference_pb2 as api
from tercet_router.ticket import Ticket
from tests.support.harm import mixed_request, outcome, retries, until
from tests.support.oracle import oracle
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup, on_engine

SPLIT = Setup("qwen3_vl", workers="e,p,d", prefill_chunk=64)
TINY = [Setup("qwen3_vl", workers=workers, kv_cache_tokens=384, prefill_chunk=37) for workers in ("epd", "e,p,d")]
ENDLESS = {"ignore_eos": True}


def prompt(seed, length):
    return random.Random(seed).choices(range(500), k=length)


def checked(engine, asked):
    response = engine.generate(asked)
    oracle(engine.model).check(asked, response.choices)
    return response


def received(engine, roles):
    engine.assert_clean()
    return sum(worker["bytes_received"] for worker in engine.workers() if worker["roles"] == roles)


def held(engine, roles, what):
    return sum(worker[what] for worker in engine.workers() if worker["roles"] == roles)


@contextlib.contextmanager
def stalled_reads(monkeypatch):
    """Reads do not begin until the block is left. Gives an event that is set once one is waiting."""
    advance, waiting = Transfers._advance, threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(Transfers, "_advance", lambda *read: advance(*read) if read[2].handle else waiting.set())
        yield waiting


@on_engine(SPLIT)
def test_streams_closed_before_their_first_token_leave_nothing(engine, monkeypatch):
    with stalled_reads(monkeypatch) as waiting:
        asked = [request(prompt(seed, 70)) if seed % 4 else request("What?", picture(seed)) for seed in range(200)]
        calls = [engine.stub.GenerateStream(one) for one in asked]
        assert waiting.wait(60)
        until(lambda: held(engine, "d", "requests") > 150 and held(engine, "p", "leases"))
        for call in calls:
            call.cancel()
        until(lambda: not any(worker["requests"] or worker["leases"] for worker in engine.workers()))
        assert held(engine, "d", "pages_held"), "Pages stay out of the pool while a read may still write to them."
    engine.assert_clean()


@on_engine(TINY[1])
def test_a_cancelled_transfer_does_not_write_into_the_next_requests_pages(engine, monkeypatch):
    with stalled_reads(monkeypatch) as waiting:
        cancelled = engine.stub.GenerateStream(request(prompt(1, 300)))
        assert waiting.wait(60)
        cancelled.cancel()
        asked = request(prompt(2, 300))
        following = engine.stub.Generate.future(asked)
        time.sleep(0.5)
    oracle(engine.model).check(asked, following.result(60).choices)


@on_engine(TINY[1])
def test_what_is_read_after_its_lease_ran_out_is_dropped_and_computed_again(engine, monkeypatch):
    before, asked = retries(engine, "transfer_failed"), request(prompt(3, 150))
    with stalled_reads(monkeypatch) as waiting:
        call = engine.stub.Generate.future(asked)
        assert waiting.wait(60)
        until(lambda: held(engine, "p", "leases") >= 4)

        def expire_all(leases):
            for slot in list(leases._held):
                leases._drop(slot)

        with monkeypatch.context() as patch:
            patch.setattr(Leases, "expire", expire_all)
            until(lambda: not held(engine, "p", "pages_held"))
    oracle(engine.model).check(asked, call.result(60).choices)
    assert retries(engine, "transfer_failed") == before + 1


@on_engine(SPLIT)
def test_an_answer_can_end_with_its_first_token(engine):
    tokens = next(
        tokens
        for seed in range(99)
        if engine.generate(request(tokens := prompt(seed, 40), max_tokens=1)).choices[0].text.isalpha()
    )
    (first,) = checked(engine, request(tokens, max_tokens=1)).choices
    assert first.finish_reason == api.LENGTH
    for stops in ({"tokens": first.tokens}, {"strings": [first.text]}):
        response = engine.generate(request(tokens, stops=stops))
        (choice,) = response.choices
        assert (choice.tokens, choice.finish_reason) == (first.tokens, api.STOP)
        assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (40, 1)
    assert choice.text == ""


@on_engine(SPLIT)
def test_four_choices_take_one_prefill_and_one_transfer(engine):
    moved = [received(engine, "d")]
    for n in (1, 4):
        assert len(checked(engine, request(prompt(10 + n, 900), n=n)).choices) == n
        moved.append(received(engine, "d"))
    assert moved[2] - moved[1] == moved[1] - moved[0] > 0


@on_engine(*TINY)
def test_what_can_never_fit_the_pool_is_refused_by_its_limit(engine):
    for asked in (request(prompt(4, 400)), request(prompt(4, 20), width=16, max_tokens=40)):
        with pytest.raises(grpc.RpcError) as refusal:
            engine.generate(asked)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "384" in refusal.value.details()
    checked(engine, request(prompt(4, 20)))


@on_engine(*TINY)
def test_preempted_requests_of_every_kind_give_their_undisturbed_answers(engine):
    before, asked = retries(engine, "preempted"), [mixed_request(seed) for seed in range(40)]
    calls = [engine.stub.GenerateStream(one, timeout=200) for one in asked]
    crowded = [outcome(call) for call in calls]
    assert retries(engine, "preempted") > before
    assert crowded == [outcome([engine.generate(one)]) for one in asked]


@on_engine(SPLIT)
@pytest.mark.parametrize("reports", [1, 2, 7])
def test_a_stream_of_any_kind_can_be_moved_after_its_first_reports(engine, monkeypatch, reports):
    asked, on_tokens, seen = [mixed_request(seed) for seed in range(5000, 5024)], Ticket.on_tokens, Counter()
    undisturbed = [outcome([response]) for response in engine.generate_together(asked)]

    def move(ticket, report):
        on_tokens(ticket, report)
        seen[ticket] += 1
        if seen[ticket] == reports and not report.finish_reason:
            ticket._retry("preempted", "")

    monkeypatch.setattr(Ticket, "on_tokens", move)
    calls = [engine.stub.GenerateStream(one, timeout=200) for one in asked]
    assert [outcome(call) for call in calls] == undisturbed
    assert not retries(engine, "strayed")


@on_engine(TINY[0])
def test_an_urgent_request_overtakes_the_queue(engine):
    crowd = [request(prompt(seed, 100), max_tokens=200, stops=ENDLESS) for seed in range(12)]
    calls = [engine.stub.Generate.future(one) for one in crowd]
    until(lambda: held(engine, "epd", "requests") > 10)
    urgent = request(prompt(20, 100), priority=-1)
    response = engine.generate(urgent)
    assert sum(call.done() for call in calls) < 6
    oracle(engine.model).check(urgent, response.choices)
    assert all(call.result(120).usage.completion_tokens == 200 for call in calls)


@on_engine(SPLIT)
def test_an_urgent_image_is_encoded_before_those_that_wait(engine, monkeypatch):
    queues = []
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "_begin", lambda encoder, room: queues.append(list(encoder._queue)))
        calls = [engine.stub.Generate.future(request(picture(seed))) for seed in range(2000, 2008)]
        until(lambda: queues and len(queues[-1]) == 8)
        calls.append(engine.stub.Generate.future(request(picture(2008), priority=-1)))
        until(lambda: len(queues[-1]) == 9)
    assert [wanted.priority for wanted in queues[-1]] == [-1] + [0] * 8
    assert all(call.result(60).choices for call in calls)


@on_engine(TINY[0])
def test_a_deadline_frees_a_request_that_is_still_queued(engine):
    crowd = [request(prompt(seed, 100), max_tokens=250, stops=ENDLESS) for seed in range(40)]
    calls = [engine.stub.Generate.future(one) for one in crowd]
    until(lambda: held(engine, "epd", "requests") > 30)
    with pytest.raises(grpc.RpcError) as late:
        engine.stub.Generate(request(prompt(21, 100)), timeout=0.1)
    assert late.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    for call in calls:
        call.cancel()


@on_engine(SPLIT)
def test_a_second_turn_reuses_the_prefix_and_decode_pulls_only_what_it_lacks(engine):
    start, first = received(engine, "d"), prompt(230, 805)
    assert checked(engine, request(first)).usage.cached_tokens == 0
    cold = received(engine, "d") - start
    assert checked(engine, request(first + prompt(31, 20))).usage.cached_tokens == 800
    assert received(engine, "d") - start - cold < cold / 10
    assert checked(engine, request(first, cache_salt="another tenant")).usage.cached_tokens == 0


@on_engine(SPLIT)
def test_an_image_that_many_want_is_encoded_once_a_tenant(engine, monkeypatch):
    publish = Pages.publish
    runs = []

    def count(pool, keys, pages):
        if pool.total == embedding_pages:
            runs.append(keys[0])
        publish(pool, keys, pages)

    embedding_pages = held(engine, "e", "pages_total")
    monkeypatch.setattr(Pages, "publish", count)
    image = picture(777, 128, 96)
    asked = [request(f"Question {number}", image, cache_salt=str(number % 2)) for number in range(12)]
    for one, response in zip(asked, engine.generate_together(asked), strict=True):
        oracle(engine.model).check(one, response.choices)
    assert len(runs) == len(set(runs)) == 2


@on_engine(SPLIT)
def test_no_cache_gives_one_pictures_answer_for_another(engine):
    pixels, images = random.Random(0).randbytes(30 * 150 * 3), [picture(1000), picture(1001)]
    for size in ((30, 150), (150, 30)):
        Image.frombytes("RGB", size, pixels).save(file := io.BytesIO(), "PNG")
        images.append(file.getvalue())
    text = "Say what this shows, in as many words as it takes to fill a page or two of the cache."
    answers = [checked(engine, request(image, text)) for image in images * 2]
    assert len({tuple(answer.choices[0].tokens) for answer in answers}) == 4
    assert all(answer.usage.cached_tokens for answer in answers[4:])
