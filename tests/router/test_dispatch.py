"""Placement and recovery, on toy workers."""

import asyncio
import functools
import itertools
import random

import pytest

from tercet_common.errors import InternalError, InvalidRequestError, OverloadedError, UnavailableError
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb
from tercet_router import placement, ticket
from tercet_router.journal import Journal, StrayedError
from tercet_router.links import Link
from tests.support.toy import POISON, Toy, Wired, toy_answer

LONG = list(range(2, 900))


def in_a_loop(test):
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


def expected(prompt, max_tokens=8, n=1):
    return [toy_answer(prompt, choice, max_tokens) for choice in range(n)]


@pytest.mark.parametrize("names", ["epd0", "e0 pd0", "e0 p0 d0", "ep0 d0", "ed0 p0", "epd0 epd1 e0 p0 d0"])
@in_a_loop
async def test_every_split_answers_and_ends_clean(names):
    wired = Wired(*names.split(), images=True)
    asked = [wired.ask([2, 3]), wired.ask(LONG, n=3), wired.ask([1, 4], image=b"cat")]
    await wired.run()
    assert [task.result() for task in asked] == [expected([2, 3]), expected(LONG, n=3), expected([1, 4])]
    wired.assert_clean()


def test_no_route_lets_two_workers_wait_for_each_other():
    wired = Wired("epd0", "epd1", "ep0", "pd0", "e0", "p0", "d0", images=True)
    links = list(wired.links.values())
    routes = placement.routes(links, placement.with_role(links, "e"))
    assert {route.decode.id for route in routes} == {"epd0", "epd1", "pd0", "d0"}
    for encoder, prefill, decode in routes:
        assert encoder is prefill or "e" not in prefill.roles
        assert decode is prefill or not ("p" in decode.roles and "d" in prefill.roles)


@in_a_loop
async def test_requests_spread_over_equal_workers():
    wired = Wired("p0", "p1", "d0", "d1")
    asked = [wired.ask([number] * 300) for number in range(20)]
    await wired.run()
    assert all(task.result() for task in asked)
    assert [len(wired.jobs(name)) for name in ("d0", "d1")] == [10, 10]
    assert sum(job.prefill == "p0" for job in wired.jobs("d0") + wired.jobs("d1")) == 10


@in_a_loop
async def test_a_known_prefix_draws_requests_until_load_outweighs_it():
    wired = Wired("pd0", "pd1")
    asked = [wired.ask([5] * 900), wired.ask(LONG)]
    await wired.run()
    asked.append(wired.ask([*LONG, 1]))
    await wired.run()
    assert len(wired.jobs("pd1")) == 2
    asked.append(wired.ask(LONG, salt="another tenant"))
    await wired.run()
    assert len(wired.jobs("pd0")) == 2
    asked += [wired.ask([*LONG, number]) for number in range(20)]
    await wired.run()
    assert 0 < len(wired.jobs("pd0")) - 2 < len(wired.jobs("pd1")) - 2


@in_a_loop
async def test_an_image_goes_to_the_encoder_that_has_seen_it():
    wired = Wired("e0", "e1", "pd0", images=True)
    for images in ([b"cat", b"dog"], [b"dog"], [b"cat"]):
        asked = [wired.ask([1], image=image) for image in images]
        await wired.run()
        assert all(task.result() for task in asked)
    assert [job.encoder for job in wired.jobs("pd0")] == ["e0", "e1", "e1", "e0"]


@in_a_loop
async def test_short_and_cached_prompts_skip_the_prefill_pool():
    wired = Wired("p0", "pd0")
    for prompt in ([2, 3], LONG, [*LONG, 7]):
        task = wired.ask(prompt)
        await wired.run()
        assert task.result() == expected(prompt)
    assert [job.prefill for job in wired.jobs("pd0")] == ["pd0", "p0", "pd0"]


@pytest.mark.parametrize("field", ["dtype", "page_layout", "weights"])
@pytest.mark.parametrize("first", [False, True])
@in_a_loop
async def test_workers_that_differ_are_never_paired_and_the_log_names_the_field(field, first, caplog):
    wired = Wired(*[] if first else ["p0"])
    wired.join("d9", **{field: "other"})
    if first:
        wired.join("p0")
    assert not wired.dispatcher.ready
    assert f"its {field} is" in caplog.text
    wired.join("d0")
    asked = [wired.ask([2]) for _ in range(4)]
    await wired.run()
    assert all(task.result() for task in asked)
    assert not wired.toys["d9"].heard and not wired.toys["d9"].peers
    assert {w.id: w.state for w in wired.dispatcher.cluster().workers}["d9"] == "mismatched"


@pytest.mark.parametrize("victim", ["e0", "p0", "d0"])
@pytest.mark.parametrize("n", [1, 3])
@in_a_loop
async def test_a_request_waits_for_the_replacement_of_a_worker_lost_at_any_stage(victim, n):
    for stage in range(18):
        wired = Wired("e0", "p0", "d0", images=True)
        task = wired.ask([1, 2], n=n, image=b"cat")
        await wired.run(stage)
        wired.kill(victim)
        await wired.run(3)
        wired.join(victim[0] + "1")
        await wired.run()
        assert task.result() == expected([1, 2], n=n)
        wired.assert_clean()


@in_a_loop
async def test_one_choice_resumes_from_its_prompt_and_several_are_forced():
    wired = Wired("pd0")
    asked = [wired.ask([2]), wired.ask([2], n=2)]
    await wired.run(3)
    wired.join("pd1")
    wired.kill("pd0")
    await wired.run()
    single, several = wired.jobs("pd1")
    assert (single.resumed, single.prompt.tokens) == (3, [2, *toy_answer([2], 0, 3)])
    assert [forced.ids for forced in several.forced] == expected([2], 3, 2)
    assert [task.result() for task in asked] == [expected([2]), expected([2], n=2)]


def test_a_finished_choice_is_not_delivered_again_but_its_last_flag_is():
    journal, job = Journal(), pb.Job(n=2)
    first = {"choice": 0, "tokens": [5, 6], "logprobs": [{"token": 5}, {"token": 6}], "finish_reason": api.STOP}
    assert journal.record(pb.Tokens(**first)) and journal.record(pb.Tokens(choice=1, tokens=[7]))
    journal.resume(job, pb.ModelFacts())
    overlap = pb.Tokens(choice=1, tokens=[7, 8], logprobs=[{"token": 7}, {"token": 8}])
    assert journal.record(overlap)
    assert overlap == pb.Tokens(choice=1, tokens=[8], logprobs=[{"token": 8}])
    assert not journal.record(pb.Tokens(**first))
    again = pb.Tokens(**first, last=True)
    assert journal.record(again)
    assert again == pb.Tokens(last=True)


@pytest.mark.parametrize("stray", [{"tokens": [5, 9]}, {"tokens": [5], "finish_reason": api.STOP}])
def test_a_beam_search_is_run_again_freely_and_forced_only_after_it_strays(stray):
    journal, free, forced = Journal(), pb.Job(n=1, beams={"width": 2}), pb.Job(n=1, beams={"width": 2})
    journal.record(pb.Tokens(tokens=[5, 6]))
    journal.resume(free, pb.ModelFacts())
    assert not free.forced and not free.resumed
    with pytest.raises(StrayedError):
        journal.record(pb.Tokens(**stray))
    journal.resume(forced, pb.ModelFacts())
    assert forced.forced[0].ids == [5, 6]
    assert journal.record(report := pb.Tokens(tokens=[5, 6, 7])) and report.tokens == [7]


@in_a_loop
async def test_losing_prefill_after_the_hand_off_disturbs_nothing():
    wired = Wired("p0", "d0")
    task = wired.ask([2], max_tokens=20)
    await wired.run(6)
    assert not wired.toys["p0"].holds
    wired.kill("p0")
    await wired.run()
    assert task.result() == expected([2], 20)
    assert len(wired.jobs("d0")) == 1


@in_a_loop
async def test_a_request_that_kills_workers_fails_alone():
    wired = Wired("pd0")
    innocent = [wired.ask([number]) for number in range(3)]
    poison = wired.ask([POISON])
    innocent += [wired.ask([number]) for number in range(3, 6)]
    for deaths in itertools.count():
        await wired.run()
        if wired.toys:
            break
        wired.join(f"pd{deaths + 1}")
    assert deaths == ticket.MOST_CRASHES
    with pytest.raises(InternalError, match="died while serving"):
        poison.result()
    assert [task.result() for task in innocent] == [expected([number]) for number in range(6)]
    wired.assert_clean()


@pytest.mark.parametrize(("cause", "fails"), [(pb.Failed.PREEMPTED, False), (pb.Failed.LOST, True)])
@in_a_loop
async def test_failed_transfers_are_bounded_and_preemptions_are_not(cause, fails):
    wired = Wired("pd0")
    task = wired.ask([2], max_tokens=100)
    for _ in range(2 * ticket.MOST_LOSSES):
        await wired.run(2)
        for attempt in wired.toys["pd0"].holds:
            wired.toys["pd0"].give_up(attempt, cause)
    await wired.run(120)
    if fails:
        assert isinstance(task.exception(), UnavailableError)
    else:
        assert task.result() == expected([2], 100)
    wired.assert_clean()


@in_a_loop
async def test_the_wait_for_a_replacement_has_a_deadline():
    wired = Wired("epd0", images=True, recovery_timeout=5)
    asked = [wired.ask([1], image=b"cat") for _ in range(1500)]
    await wired.run(1)
    wired.dispatcher.tick(100)
    wired.kill("epd0")
    assert not wired.dispatcher.ready
    wired.dispatcher.tick(104)
    await wired.run(2)
    assert not any(task.done() for task in asked)
    wired.dispatcher.tick(106)
    await wired.run(2)
    assert all(isinstance(task.exception(), UnavailableError) for task in asked)
    wired.assert_clean()


@in_a_loop
async def test_an_old_request_that_must_leave_a_draining_worker_gets_the_whole_wait():
    wired = Wired("pd0", recovery_timeout=5)
    task = wired.ask([2])
    await wired.run(2)
    wired.dispatcher.tick(100)
    wired.toys["pd0"].state = "draining"
    wired.toys["pd0"].give_up(*wired.toys["pd0"].holds, pb.Failed.PREEMPTED)
    await wired.run(2)
    wired.dispatcher.tick(104)
    wired.join("pd1")
    await wired.run()
    assert task.result() == expected([2])


@in_a_loop
async def test_a_draining_worker_finishes_its_requests_and_gets_no_more():
    wired = Wired("pd0", "pd1")
    first = wired.ask([2])
    await wired.run(2)
    wired.toys["pd0"].state = "draining"
    await wired.run(1)
    later = [wired.ask([3]) for _ in range(4)]
    await wired.run()
    assert first.result() == expected([2]) and all(task.result() for task in later)
    assert [len(wired.jobs(name)) for name in ("pd0", "pd1")] == [1, 4]


@in_a_loop
async def test_requests_and_images_past_the_limits_are_refused_at_once():
    wired = Wired("epd0", images=True, max_requests=20, max_request_bytes=1024)
    images = [wired.ask([1], image=b"x" * 1024) for _ in range(17)]
    texts = [wired.ask([2]) for _ in range(5)]
    await asyncio.sleep(0)
    assert [type(task.exception()) for task in images + texts if task.done()] == [OverloadedError] * 2
    await wired.run()
    assert sum(not task.exception() for task in images + texts) == 20
    wired.assert_clean()


@in_a_loop
async def test_only_so_many_images_are_decoded_before_they_have_pages():
    wired = Wired("e0", "pd0", images=True)
    asked = [wired.ask([1], image=b"cat") for _ in range(200)]
    for _ in range(5):
        await asyncio.sleep(0)
        wired.order("e0")
        wired.report("e0")
    assert 0 < len(wired.toys["e0"].holds) < 50
    await wired.run(80)
    assert all(task.result() == expected([1]) for task in asked)


@in_a_loop
async def test_urgent_images_pass_those_that_wait_to_be_decoded():
    wired = Wired("e0", "pd0", images=True)
    asked = [wired.ask([1], image=b"crowd") for _ in range(200)]
    asked += [wired.ask([1], image=b"urgent", priority=-1) for _ in range(40)]
    await asyncio.sleep(0)
    wired.order("e0")
    assert 48 < len(wired.toys["e0"].holds) <= 60
    await wired.run(80)
    assert all(task.result() == expected([1]) for task in asked)
    seen = [signal.describe.images[0].data for signal in wired.toys["e0"].heard if signal.HasField("describe")]
    assert seen == [b"crowd"] * 48 + [b"urgent"] * 40 + [b"crowd"] * 152
    wired.assert_clean()


@in_a_loop
async def test_an_image_is_refused_by_a_cluster_without_an_encoder():
    wired = Wired("pd0", images=True, workers="pd")
    assert wired.dispatcher.ready
    with pytest.raises(InvalidRequestError, match="no encoder"):
        await wired.ask([1], image=b"cat")


@in_a_loop
async def test_a_slow_reader_gives_up_its_pages_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(ticket, "MOST_UNREAD", 10)
    wired, pause = Wired("pd0"), asyncio.Event()
    slow, quick = wired.ask([2], max_tokens=50, pause=pause), wired.ask([3], max_tokens=20)
    await wired.run(30)
    assert quick.result() == expected([3], 20)
    assert not wired.toys["pd0"].holds and not slow.done()
    pause.set()
    await wired.run(60)
    assert slow.result() == expected([2], 50)
    wired.assert_clean()


@pytest.mark.parametrize("seed", range(200))
@in_a_loop
async def test_any_order_of_delays_crashes_and_hang_ups_ends_every_request_once(seed):
    chance, numbers = random.Random(seed), itertools.count(10)
    wired = Wired(*chance.choice(["epd0 epd1", "e0 pd0 p0", "e0 e1 p0 p1 d0 d1", "ep0 d0 pd0"]).split(), images=True)
    asked, missing, killed = {}, [], []
    for _ in range(400):
        roll, name = chance.random(), chance.choice([*wired.toys] or [None])
        if roll < 0.06:
            prompt, n = [1, *chance.choice([[2], LONG])], chance.choice([1, 1, 3])
            asked[wired.ask(prompt, n=n, image=chance.choice([None, b"cat"]))] = expected(prompt, n=n)
        elif roll < 0.07 and asked:
            chance.choice(list(asked)).cancel()
        elif roll < 0.12 and missing:
            wired.join(f"{missing.pop()}{next(numbers)}")
        elif name and 0.12 <= roll < 0.14 and killed.count(wired.toys[name].roles) < ticket.MOST_CRASHES - 1:
            killed.append(wired.toys[name].roles)
            missing.append(wired.toys[name].roles)
            wired.kill(name)
        elif name and 0.14 <= roll < 0.16 and wired.toys[name].holds:
            wired.toys[name].give_up(next(iter(wired.toys[name].holds)), pb.Failed.PREEMPTED)
        elif name:
            chance.choice([wired.order, wired.report])(name)
        await asyncio.sleep(0)
    for roles in missing:
        wired.join(f"{roles}{next(numbers)}")
    while not all(task.done() for task in asked):
        await wired.run(10)
    await wired.run(1)
    assert all(task.cancelled() or task.result() == answer for task, answer in asked.items())
    wired.assert_clean()


def test_a_small_pool_limits_requests_until_a_larger_worker_has_replaced_it():
    wired = Wired()

    def join(name, kv_tokens):
        toy = wired.toys[name] = Toy(name, False)
        toy.card.kv_tokens = kv_tokens
        wired.links[name] = Link(toy.card, toy.status())
        wired.dispatcher.joined(wired.links[name])

    join("p0", 4096), join("d0", 256)
    wired.kill("d0")
    assert wired.dispatcher.facts.kv_tokens == 256
    join("d1", 256), join("d2", 1024)
    assert wired.dispatcher.facts.kv_tokens == 256
    wired.kill("d1")
    assert wired.dispatcher.facts.kv_tokens == 1024
