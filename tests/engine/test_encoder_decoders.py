"""Small random BART, mBART and T5 give transformers' tokens, under their checkpoints' generation settings."""

import grpc
import numpy as np
import pytest

from tercet_proto import inference_pb2 as api
from tests.support.oracle import oracle
from tests.support.requests import request
from tests.support.seq2seq_models import ENCODER_LENGTH
from tests.support.served import Setup, on_engine

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length")  # max_tokens below the checkpoint's minimum

# What switches off each generation setting of the small BART, or changes it.
PLAIN = {"penalties": {"no_repeat_ngram_size": 0}, "stops": {"min_tokens": 0}}
PLAIN_BEAMS = {"length_penalty": 1, "early_stopping": api.Beams.HEURISTIC}


def tokens(length):
    return np.random.default_rng(length).integers(0, 570, length).tolist()


INPUTS = [
    *(request(tokens(length), max_tokens=20) for length in (1, 15, 16, 17, 150, ENCODER_LENGTH)),
    *(request(tokens(length), width=width, max_tokens=20) for length, width in ((3, 2), (32, 4), (97, 33))),
    *(request(tokens(length), width=4, max_tokens=20, beams=PLAIN_BEAMS, **PLAIN) for length in (20, 65)),
    request(tokens(31), width=3, max_tokens=50, stops={"min_tokens": 45}, beams=PLAIN_BEAMS),
    request(tokens(40), width=2, penalties={"repetition": 1.5}, beams=PLAIN_BEAMS),
    request(tokens(41), max_tokens=1),
    request(tokens(42), max_tokens=2, width=2),
    request(prompt="A text that the router tokenizes.", n=2),
    request("The same, as a chat.", width=2),
]

BART = Setup("bart", workers="e,p,d", prefill_chunk=23)
T5 = Setup("t5", workers="e,pd", prefill_chunk=7, cuda_graphs=True)
EVERY = [
    BART,
    T5,
    Setup("mbart", workers="epd", cuda_graphs=True),
    Setup("flan_t5", workers="ep,d", prefill_chunk=16),
]


@on_engine(*EVERY)
@pytest.mark.parametrize("together", [False, True], ids=["alone", "mixed"])
def test_greedy_and_beam_answers_equal_transformers(engine, together):
    responses = engine.assert_equals_transformers(INPUTS, together)
    assert len({tuple(response.choices[0].tokens) for response in responses[:6]}) == 6, "The input does not matter."


@on_engine(*EVERY)
def test_inputs_that_begin_alike_share_no_cached_work(engine):
    """An encoder looks both ways, so an input's first page depends on its last token."""
    first, second = ([*tokens(48), last] for last in (1, 2))
    for ids in (first, second, first[:32], first):
        asked = request(ids, width=2, beams=PLAIN_BEAMS)
        oracle(engine.model).check(asked, engine.generate(asked).choices)


@on_engine(BART, T5)
def test_a_choice_grammar_holds(engine):
    texts = ["yes", "no", "the cat sat on the mat"]
    asked = [request(tokens(30), width=w, max_tokens=30, grammar={"choice": {"texts": texts}}) for w in (None, 2, 8)]
    responses = engine.assert_equals_transformers(asked)
    assert all(choice.text in texts for response in responses for choice in response.choices)
    assert sorted(choice.text for choice in responses[-1].choices) == sorted(texts)


@on_engine(BART)
def test_the_checkpoints_lengths_are_the_defaults(engine):
    asked = request(tokens(30), width=2, max_tokens=None)
    [response] = engine.assert_equals_transformers([asked])
    assert all(6 - 1 <= len(choice.tokens) <= 30 - 1 for choice in response.choices)


@on_engine(BART, T5)
def test_an_input_past_the_encoders_length_is_refused_by_name_or_cut(engine):
    text = "0123456789" * 60
    with pytest.raises(grpc.RpcError) as refusal:
        engine.generate(request(prompt=text))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert str(ENCODER_LENGTH) in refusal.value.details()
    assert "truncate_prompt_tokens" in refusal.value.details()

    lengths = [ENCODER_LENGTH, 40]
    cut = [request(prompt=text, width=2, beams=PLAIN_BEAMS, truncate_prompt_tokens=length) for length in lengths]
    assert [response.usage.prompt_tokens for response in engine.assert_equals_transformers(cut)] == lengths
