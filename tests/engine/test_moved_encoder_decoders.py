"""Encoder-decoder requests that are preempted, moved or lose a worker give their undisturbed answers."""

import random
import threading
from collections import Counter

import pytest

from tercet_core.transfer import Transfers
from tercet_router.dispatch import Dispatcher
from tercet_router.ticket import Ticket
from tests.support.harm import outcome, retries, until
from tests.support.requests import request
from tests.support.served import Setup, on_engine

BART = Setup("bart", workers="e,p,d", kv_cache_tokens=320, prefill_chunk=23)
T5 = Setup("t5", workers="epd", kv_cache_tokens=320, cuda_graphs=True)


def mixed(seed):
    """Greedy, sampled, several choices or beams; some under a grammar. BART forces its first and last tokens."""
    chance, sampling = random.Random(seed), {"temperature": 0.9, "top_k": 40, "seed": seed}
    fields = [{}, {"sampling": sampling}, {"sampling": sampling, "n": 3}, {"width": 3}][seed % 4]
    fields |= {"grammar": {"regex": "[a-z ]{60,99}"}} if seed % 3 == 0 else {"stops": {"min_tokens": 35}}
    return request(chance.choices(range(570), k=chance.randint(5, 70)), max_tokens=44, logprobs=1, **fields)


def streamed(engine, asked):
    calls = [engine.stub.GenerateStream(one, timeout=200) for one in asked]
    return [outcome(call) for call in calls]


ASKED = [mixed(seed) for seed in range(12)]


def alone(engine):
    return [outcome([engine.generate(one)]) for one in ASKED]


@on_engine(BART, T5)
def test_preempted_requests_give_their_undisturbed_answers(engine):
    before, crowded = retries(engine, "preempted"), streamed(engine, ASKED)
    assert retries(engine, "preempted") > before
    assert crowded == alone(engine)


@on_engine(BART, T5)
def test_a_stream_can_be_moved_again_and_again(engine, monkeypatch):
    undisturbed, on_tokens, seen = alone(engine), Ticket.on_tokens, Counter()

    def move(ticket, report):
        on_tokens(ticket, report)
        seen[ticket] += 1
        if seen[ticket] in (1, 3, 40) and ticket.attempt:
            ticket._retry("worker_lost", "")

    monkeypatch.setattr(Ticket, "on_tokens", move)
    assert streamed(engine, ASKED) == undisturbed
    assert retries(engine, "worker_lost") > len(ASKED)
    assert not retries(engine, "strayed")


@on_engine(BART)
@pytest.mark.parametrize("victim", ["e", "p", "d"])
def test_requests_go_on_when_the_stream_to_a_worker_breaks_in_mid_transfer(engine, monkeypatch, victim):
    undisturbed, before = alone(engine), retries(engine, "worker_lost")
    heard, advance, waiting, broken = Dispatcher.heard, Transfers._advance, threading.Event(), threading.Event()

    def stall(transfers, place, read):
        if broken.is_set() or read.handle or (read.pool == "embeddings") != (victim == "e"):
            return advance(transfers, place, read)
        waiting.set()

    def cut(dispatcher, link, reports):
        if waiting.is_set() and link.roles == victim and not broken.is_set():
            broken.set()
            raise EOFError
        heard(dispatcher, link, reports)

    monkeypatch.setattr(Transfers, "_advance", stall)
    monkeypatch.setattr(Dispatcher, "heard", cut)
    assert streamed(engine, ASKED) == undisturbed
    assert retries(engine, "worker_lost") > before
    until(lambda: len(engine.workers()) == 3)
