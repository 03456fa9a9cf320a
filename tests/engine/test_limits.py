"""Requests at the edges of what is allowed get their answers, or fail alone."""

import grpc
import numpy as np
import pytest
import torch

from tercet_core.models.decoder import Decoder
from tercet_core.models.vision import Normaliser
from tercet_decode import selection
from tercet_decode.grammars import matchers
from tercet_decode.search import StopStrings
from tests.support.oracle import oracle
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup, on_engine

pytestmark = on_engine(Setup("qwen3_vl", workers="epd", cuda_graphs=True, max_rows=512))
ENDLESS = {"ignore_eos": True}
DOUBLING = "\n".join(["root ::= r0", *(f"r{i} ::= r{i + 1} r{i + 1}" for i in range(12)), 'r12 ::= "a"'])


def ids(count, seed=0):
    return np.random.default_rng(seed).permutation(570)[:count].tolist()


@pytest.mark.parametrize("ebnf", ['root ::= "a" root', DOUBLING], ids=["endless", "doubling"])
def test_a_grammar_that_forces_text_without_end_runs_to_max_tokens(engine, ebnf):
    [choice] = engine.generate(request("Go.", grammar={"ebnf": ebnf}, max_tokens=40)).choices
    assert (len(choice.tokens), set(choice.text)) == (40, {"a"})


def test_a_group_that_fills_the_step_leaves_room_for_a_draft(engine):
    drafting = request([7] * 20, grammar={"ebnf": 'root ::= "a" root'}, max_tokens=1800)
    stream = engine.stub.GenerateStream(drafting)
    next(stream)
    for _ in range(3):
        assert len(engine.generate(request([1, 2], n=511, max_tokens=1)).choices) == 511
    stream.cancel()


@pytest.mark.parametrize("top_p", [1e-40, 1e-300])
def test_a_nucleus_too_small_for_float32_is_greedy(engine, top_p):
    response = engine.generate(request([1, 2, 3], n=2, sampling={"temperature": 1, "top_p": top_p}))
    oracle(engine.model).check(request([1, 2, 3], n=2), response.choices)


def test_a_large_top_k_is_found_apart_and_gives_the_same_draws(engine, monkeypatch):
    asked = [request([5], n=9, sampling={"temperature": 9, "top_k": k, "seed": 0}) for k in (3, 0, 40, 2, 300)]
    together = [response.choices for response in engine.generate_together(asked)]
    monkeypatch.setattr(selection, "_MOST_SORTED", 2)
    assert [response.choices for response in engine.generate_together(asked)] == together


def test_long_lists_of_tokens_on_many_rows_equal_transformers(engine):
    penalties = [
        {"repetition": 1.7},
        {"logit_bias": {token: token % 7 - 3 for token in ids(500)}},
        {"allowed_tokens": ids(450), "suppress_tokens": ids(420, 1)},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "bad_sequences": [{"ids": ids(2, seed)} for seed in range(4000)]},
    ]
    engine.assert_equals_transformers([request(ids(430), width=40, max_tokens=4, penalties=p) for p in penalties])


def test_many_stop_tokens_do_not_multiply_the_search_for_stop_strings(engine, monkeypatch):
    spelled, advance = [], StopStrings.advance
    monkeypatch.setattr(StopStrings, "advance", lambda *arguments: spelled.append(1) or advance(*arguments))
    stops = {"tokens": ids(100), "strings": ["e", "t"]}
    engine.assert_equals_transformers([request([1, 2], width=8, max_tokens=6, stops=stops)])
    assert len(spelled) < 6 * 8 * 16


@pytest.mark.parametrize(
    "fields",
    [{}, {"width": 3}, {"sampling": {"temperature": 1, "top_p": 0.5, "top_k": 9}}, {"grammar": {"regex": "a+"}}],
    ids=str,
)
def test_a_request_whose_logits_are_not_numbers_fails_alone(engine, monkeypatch, fields):
    forward = Decoder.forward

    def spoil_token_569(model, step):
        kept, model._table = model._table, model._table.clone()
        model._table[569] = torch.nan
        try:
            return forward(model, step)
        finally:
            model._table = kept

    if torch.cuda.is_available():
        pytest.skip("a captured graph cannot be patched")
    monkeypatch.setattr(Decoder, "forward", spoil_token_569)
    neighbours = [request([1, 2, 3], max_tokens=30, width=width, stops=ENDLESS) for width in (None, 3)]
    for each in neighbours:
        each.penalties.suppress_tokens.append(569)
    calls = [engine.stub.Generate.future(each) for each in (*neighbours, request([4, 569, 5], **fields))]
    failure = calls[2].exception()
    assert (failure.code(), "not numbers" in failure.details()) == (grpc.StatusCode.INTERNAL, True)
    for each, call in zip(neighbours, calls, strict=False):
        oracle(engine.model).check(each, call.result().choices)


def test_an_image_that_the_tower_has_no_memory_for_fails_alone_and_is_not_cached(engine, monkeypatch):
    normalise = Normaliser.__call__

    def refuse_tall(normaliser, pictures):
        if any(each.grid[1] > each.grid[2] for each in pictures):
            raise torch.OutOfMemoryError("on purpose")
        return normalise(normaliser, pictures)

    wide, tall = request(picture(1, 112, 48), "wide"), request(picture(2, 40, 90), "tall")
    with monkeypatch.context() as patch:
        patch.setattr(Normaliser, "__call__", refuse_tall)
        calls = [engine.stub.Generate.future(each) for each in (tall, wide)]
        assert "OutOfMemoryError" in calls[0].exception().details()
        oracle(engine.model).check(wide, calls[1].result().choices)
    oracle(engine.model).check(tall, engine.generate(tall).choices)


@pytest.mark.parametrize(("limit", "cause"), [("MAX_MASK_SECONDS", "a token"), ("_MOST_STEP_SECONDS", "a step")])
def test_ebnf_that_turns_slow_after_the_compilers_trial_fails_alone(engine, monkeypatch, limit, cause):
    monkeypatch.setattr(matchers, limit, -1)
    neighbour = request([1, 2], width=3, max_tokens=30, grammar={"regex": "[a-z]{99}"})
    slow = request([5], width=4, grammar={"ebnf": "root ::= [a-z]{99}"})
    calls = [engine.stub.Generate.future(each) for each in (neighbour, slow)]
    refusal = calls[1].exception()
    assert (refusal.code(), f" s {cause}" in refusal.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)
    oracle(engine.model).check(neighbour, calls[0].result().choices)


def test_the_error_for_a_broken_image_says_which_one_it_is(engine):
    with pytest.raises(grpc.RpcError) as refusal:
        engine.generate(request(picture(1), picture(2)[:60], picture(3)))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.details().startswith("Image 2 of 3: the image is")
