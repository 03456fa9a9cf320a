"""Long-rope takes its frequencies from the length of the whole sequence, so chunks, caches and decode must agree."""

import numpy as np
import pytest
import torch

from tests.support.family_models import SHORT_CONTEXT, reference
from tests.support.requests import request
from tests.support.served import Setup, on_engine

ENDLESS = {"ignore_eos": True}
TEXT = np.random.default_rng(0).integers(0, 570, 2 * SHORT_CONTEXT).tolist()

pytestmark = on_engine(
    Setup("phi3", workers="p,d", prefill_chunk=7), Setup("phi3", workers="pd", prefill_chunk=40, cuda_graphs=True)
)


def test_prompts_on_either_side_of_the_edge_share_a_batch(engine):
    short = [request(TEXT[:20], width=width, max_tokens=8, stops=ENDLESS) for width in (1, 3)]
    long = [request(TEXT[: SHORT_CONTEXT + more], width=3, max_tokens=8, stops=ENDLESS) for more in (1, 30)]
    engine.assert_equals_transformers([*short, *long, request(TEXT[:SHORT_CONTEXT], width=3, max_tokens=1)])


def test_the_cache_keeps_short_and_long_prompts_apart(engine):
    cached = []
    for length in (40, 100, 41, 101):
        asked = request(TEXT[:length], width=2, max_tokens=6, stops=ENDLESS, cache_salt="apart")
        response = engine.generate(asked)
        reference("phi3").check(asked, response.choices)
        cached.append(response.usage.cached_tokens)
    assert cached == [0, 0, 32, 96]


def test_an_output_that_crosses_the_edge_equals_transformers(engine):
    lengths = (SHORT_CONTEXT - 12, SHORT_CONTEXT - 1, SHORT_CONTEXT)
    asked = [request(TEXT[:length], n=n, max_tokens=24, stops=ENDLESS) for length in lengths for n in (1, 2)]
    responses = engine.assert_equals_transformers(asked)
    assert [response.usage.prompt_tokens for response in responses[::2]] == list(lengths)


def test_each_sampled_token_has_the_probability_that_its_own_length_gives(engine):
    prompt, sampling = TEXT[: SHORT_CONTEXT - 5], {"temperature": 1, "seed": 3}
    response = engine.generate(request(prompt, n=3, max_tokens=10, stops=ENDLESS, sampling=sampling, logprobs=0))
    assert len({tuple(choice.tokens) for choice in response.choices}) == 3
    for choice in response.choices:
        with torch.no_grad():
            rows = [reference("phi3").model(torch.tensor([prompt + choice.tokens[:end]])).logits for end in range(10)]
        expected = [row[0, -1].log_softmax(0)[token].item() for row, token in zip(rows, choice.tokens, strict=True)]
        assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=1e-3)


def test_a_beam_search_that_crosses_the_edge_keeps_its_beams_as_transformers_does(engine):
    """Of those with stops, some beams finish before the edge and some after it."""
    edge = TEXT[: SHORT_CONTEXT - 6]
    asked = [request(TEXT[: SHORT_CONTEXT - gap], width=3, max_tokens=14, stops=ENDLESS) for gap in (0, 1, 6)]
    asked += [
        request(edge, width=4, max_tokens=14, stops=stops, beams={"length_penalty": 1, "early_stopping": "NEVER"})
        for stops in ({"tokens": range(0, 570, 17)}, {"strings": ["e", "a"]})
    ]
    asked += [request(edge, width=4, max_tokens=14, grammar={"regex": "[a-z ]{3,40}"}, penalties={"repetition": 1.3})]
    responses = engine.assert_equals_transformers(asked)
    lengths = [len(choice.tokens) for response in responses[3:] for choice in response.choices]
    assert min(lengths) <= 7 < max(lengths)


@pytest.mark.parametrize("width", [1, 3])
def test_a_streamed_beam_that_crosses_the_edge_has_the_logprobs_and_score_that_it_was_chosen_by(engine, width):
    asked = request(TEXT[: SHORT_CONTEXT - 12], width=width, n=1, max_tokens=20, stops=ENDLESS, logprobs=1)
    pieces = [choice for response in engine.stub.GenerateStream(asked) for choice in response.choices]
    tokens = [token for piece in pieces for token in piece.tokens]
    assert tokens == reference("phi3").generate(asked)[0].tokens
    expected = reference("phi3").logprobs(asked, tokens)[range(20), tokens]
    assert [entry.logprob for piece in pieces for entry in piece.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    assert pieces[-1].score == pytest.approx(expected.mean().item(), abs=1e-3)


def test_a_prompts_logprobs_do_not_depend_on_whether_beams_later_cross_the_edge(engine):
    asked = [request(TEXT[: SHORT_CONTEXT - 2], width=3, max_tokens=most, stops=ENDLESS) for most in (1, 6)]
    for each in asked:
        each.prompt_logprobs = 0
    staying, crossing = ([entry.logprob for entry in engine.generate(each).prompt_logprobs] for each in asked)
    assert crossing == pytest.approx(staying, abs=1e-4)
