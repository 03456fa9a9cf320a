"""Drafts save steps, and change no answer."""

import pytest

from tercet_core.runner import Runner
from tercet_decode.drafts import Drafter
from tests.support.models import SMOLLM
from tests.support.oracle import oracle
from tests.support.requests import request
from tests.support.served import Setup, on_engine

PASSAGE = "The ferry leaves the north pier at seven, calls at both islands, and is back before the fish market closes."
COPY = f"Repeat this sentence twice, word for word: {PASSAGE}"
FORM = r'\{"title": "[a-z ]{3,9}", "description of the thing": "[a-z ]{3,9}", "is it for sale here": (true|false)\}'


@pytest.fixture
def steps(monkeypatch):
    sizes, forward = [], Runner.forward
    monkeypatch.setattr(Runner, "forward", lambda runner, batch: sizes.append(batch.size) or forward(runner, batch))
    return sizes


@on_engine(*(Setup(SMOLLM, workers="pd", cuda_graphs=padded) for padded in (False, True)))
@pytest.mark.parametrize(
    "asked", [request(COPY, max_tokens=40), request("A cat", grammar={"regex": FORM}, max_tokens=40)]
)
def test_copied_and_forced_text_takes_fewer_steps_and_equals_transformers(engine, steps, asked):
    asked.logprobs = 2
    [choice] = engine.assert_equals_transformers([asked])[0].choices
    assert len(steps) < len(choice.tokens)  # without drafts, each token takes a step
    truth = oracle(SMOLLM).logprobs(asked, list(choice.tokens))
    for row, token, entry in zip(truth, choice.tokens, choice.logprobs, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [other.token for other in entry.top] == row.topk(2).indices.tolist()


@on_engine(Setup(SMOLLM, workers="pd", cuda_graphs=True))
def test_a_seed_gives_the_same_draws_with_and_without_drafts(engine, steps, monkeypatch):
    sampling = {"temperature": 0.6, "top_p": 0.9, "top_k": 30}
    asked = [request(COPY, max_tokens=40, sampling=sampling | {"seed": seed}) for seed in range(3)]
    drafted, with_drafts = [engine.generate(each).choices for each in asked], len(steps)
    monkeypatch.setattr(Drafter, "propose", lambda *_: ([], []))
    assert [response.choices for response in engine.generate_together(asked)] == drafted
    assert with_drafts < sum(len(choices[0].tokens) for choices in drafted)
