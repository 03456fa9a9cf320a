"""Recurrent state crosses chunks, workers and forks, and survives whatever happens to a request."""

from collections import Counter

import grpc
import numpy as np
import pytest

from tercet_router.ticket import Ticket
from tests.support.harm import outcome, retries
from tests.support.oracle import oracle
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup, on_engine

ENDLESS = {"ignore_eos": True}
# A state of either model takes six pages.
APART = Setup("nemotron_h", workers="p,d", prefill_chunk=70, kv_cache_tokens=1280)
TOGETHER = Setup("qwen3_5_text", workers="pd", prefill_chunk=66, kv_cache_tokens=1280, cuda_graphs=True)
SPLIT = Setup("qwen3_5_published", workers="ep,d:4", cuda_graphs=True)  # twice as many ranks as KV heads


def tokens(length):
    return np.random.default_rng(length).integers(4, 500, length).tolist()


SAMPLED = {"temperature": 1.1, "seed": 1}
ASKED = [
    request(tokens(length), max_tokens=48, logprobs=1, stops={"min_tokens": 40}, **fields)
    for length, fields in enumerate([{"width": 2}, {"n": 3, "sampling": SAMPLED}, {}, {"sampling": SAMPLED}], start=9)
]
"""All are admitted together, and then outgrow the pool."""


def streamed(engine):
    return [outcome(call) for call in [engine.stub.GenerateStream(one, timeout=200) for one in ASKED]]


def alone(engine):
    return [outcome([engine.generate(one)]) for one in ASKED]


@on_engine(APART, TOGETHER)
def test_prompts_that_end_at_any_edge_of_a_chunk_block_or_convolution_equal_transformers(engine):
    asked = [request(tokens(length), max_tokens=4, stops=ENDLESS) for length in (1, 2, 3, 64, 65, 67, 71, 72, 141)]
    engine.assert_equals_transformers(asked, together=False)
    engine.assert_equals_transformers(asked)


@on_engine(APART, TOGETHER)
def test_beams_of_several_widths_in_one_batch_equal_transformers(engine):
    """Stop strings make the host choose the parents; otherwise the device may."""
    engine.assert_equals_transformers([request(tokens(9), width=2), request(tokens(5), width=2, stops=ENDLESS)])
    engine.assert_equals_transformers([request(tokens(7), width=3, stops={"strings": ["e"]}), request(tokens(20))])
    engine.assert_equals_transformers([request(tokens(4), width=4, grammar={"regex": "[a-z ]{3,12}"})])


@on_engine(APART, TOGETHER)
def test_each_sampled_choice_has_the_logprobs_of_its_own_history_while_others_end(engine):
    asked = request(tokens(12), n=5, logprobs=0, sampling={"temperature": 1, "seed": 3}, stops={"tokens": range(60)})
    choices = engine.generate(asked).choices
    assert len({len(choice.tokens) for choice in choices}) > 2
    for choice in choices:
        wanted = oracle(engine.model).logprobs(asked, list(choice.tokens))[range(len(choice.tokens)), choice.tokens]
        assert [entry.logprob for entry in choice.logprobs] == pytest.approx(wanted.tolist(), abs=1e-3)


@on_engine(APART, TOGETHER)
def test_an_answer_that_invites_drafts_equals_transformers(engine):
    engine.assert_equals_transformers([request(tokens(8) * 6, grammar={"regex": "qzqzqzqz[a-z]{9}"})])


@on_engine(APART, TOGETHER)
def test_a_prefix_hit_goes_back_to_a_snapshot_at_a_prompts_end_or_where_two_have_parted(engine):
    first, shared = tokens(330), tokens(330)[:290]
    for prompt, cached in [(first, 0), (first + tokens(9), 320), (shared + tokens(5), 0), (shared + tokens(30), 288)]:
        asked = request(prompt, width=2, max_tokens=3, stops=ENDLESS)
        response = engine.generate(asked)
        oracle(engine.model).check(asked, response.choices)
        assert response.usage.cached_tokens == cached


@on_engine(APART, TOGETHER)
def test_preempted_and_moved_requests_give_their_undisturbed_answers(engine, monkeypatch):
    undisturbed, on_tokens, seen = alone(engine), Ticket.on_tokens, Counter()
    before = retries(engine, "preempted")
    assert streamed(engine) == undisturbed
    assert retries(engine, "preempted") > before

    def move(ticket, report):
        on_tokens(ticket, report)
        seen[ticket] += 1
        if seen[ticket] in (1, 9) and ticket.attempt:
            ticket._retry("worker_lost", "")

    monkeypatch.setattr(Ticket, "on_tokens", move)
    assert streamed(engine) == undisturbed
    assert retries(engine, "worker_lost") >= len(ASKED)
    assert not retries(engine, "strayed")


@on_engine(APART)
def test_a_width_whose_states_can_never_fit_is_refused_and_an_omitted_length_is_what_fits(engine):
    for fields in ({"width": 7}, {"n": 13}):
        with pytest.raises(grpc.RpcError) as refusal:
            engine.generate(request(tokens(5), **fields))
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "beside 14 recurrent states, each as large as 96 tokens" in refusal.value.details()
    choices = engine.generate(request(tokens(5), n=11, max_tokens=None, stops=ENDLESS)).choices
    assert [len(choice.tokens) for choice in choices] == [(1280 - 32 - 12 * 96) // 11] * 11


@on_engine(Setup("nemotron_latent", workers="p:2,d"), SPLIT)
def test_state_moves_between_workers_of_different_sizes(engine):
    asked = [request(tokens(40), width=3, max_tokens=5, stops=ENDLESS), request(tokens(9), max_tokens=5)]
    engine.assert_equals_transformers(asked)


@on_engine(SPLIT)
def test_a_snapshot_inside_an_image_serves_that_image_alone(engine):
    for seed, cached in [(1, False), (1, True), (2, False)]:
        asked = request("~" * 230, picture(seed, 128, 128), max_tokens=4, stops=ENDLESS)
        response = engine.generate(asked)
        oracle("qwen3_5").check(asked, response.choices)
        assert bool(response.usage.cached_tokens) == cached


@on_engine(Setup("nemotron_h", workers="p,d", kv_cache_dtype="fp8"))
def test_state_stays_in_float32_in_a_pool_of_fp8(engine):
    asked = request(tokens(90), max_tokens=12, logprobs=0, stops=ENDLESS)
    (choice,) = engine.generate(asked).choices
    wanted = oracle(engine.model).logprobs(asked, list(choice.tokens))[range(12), choice.tokens]
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(wanted.tolist(), abs=0.15)
