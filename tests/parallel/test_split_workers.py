"""Workers of several ranks, as threads with gloo and NIXL between them, give transformers' answers."""

import json
import shutil
import threading

import numpy as np
import pytest

from tercet_common.errors import StartError
from tercet_core.leases import Leases
from tercet_core.runner import Runner
from tercet_core.transfer import Transfers
from tests.support.engine import start_engine
from tests.support.harm import mixed_request, outcome, retries, until
from tests.support.models import model_folder
from tests.support.oracle import oracle
from tests.support.pictures import picture
from tests.support.processors import PROCESSORS
from tests.support.requests import request
from tests.support.served import Setup, on_engine

ENDLESS = {"ignore_eos": True}
WIDE, TALL = picture(1, 112, 48), picture(2, 40, 90)


def tokens(length):
    return np.random.default_rng(length).integers(4, 500, length).tolist()


TEXTS = [
    request(tokens(17), max_tokens=18, stops=ENDLESS),
    request(tokens(70), width=4, max_tokens=10, stops=ENDLESS),
    request("say", width=3, max_tokens=6, grammar={"regex": "[a-z ]{3,12}"}),
]
IMAGES = [request(WIDE, TALL, "side by side", max_tokens=6, stops=ENDLESS), request(TALL, "alone", width=3)]

# Four ranks have two KV heads between them, and the pool is small enough to run dry.
FEATURES = {"prefill_chunk": 23, "kv_cache_tokens": 384, "logits_processor": PROCESSORS}
FOUR_TO_TWO = Setup("qwen3_vl", workers="ep:4,d:2", cuda_graphs=True, **FEATURES)
SETUPS = [
    FOUR_TO_TWO,
    Setup("qwen3_vl", workers="e,pd:2", prefill_chunk=23),
    Setup("bart", workers="ep,d:3"),
    Setup("t5", workers="ep:2,d:3", prefill_chunk=23, cuda_graphs=True),
]


@on_engine(*SETUPS)
def test_greedy_and_beam_answers_equal_transformers(engine):
    engine.assert_equals_transformers(TEXTS + IMAGES * bool(oracle(engine.model).processor))


@on_engine(FOUR_TO_TWO)
def test_requests_of_every_kind_equal_the_unsplit_ones_though_some_are_preempted(engine):
    asked = [mixed_request(seed) for seed in range(20)]
    asked += [request(tokens(9), width=3, logits_processors=["four"]), request(tokens(40), prompt_logprobs=1)]
    before = retries(engine, "preempted")
    split = engine.generate_together(asked)
    assert retries(engine, "preempted") > before
    with start_engine(Setup(engine.model, workers="epd", **FEATURES)) as unsplit:
        whole = unsplit.generate_together(asked)
    assert [outcome([response]) for response in split] == [outcome([response]) for response in whole]
    ours, theirs = ([entry.logprob for entry in last.prompt_logprobs] for last in (split[-1], whole[-1]))
    assert len(ours) == 40
    assert ours == pytest.approx(theirs, abs=1e-3)


@on_engine(FOUR_TO_TWO)
def test_an_answer_from_the_cache_moves_only_the_rest_of_each_ranks_heads(engine):
    def received():
        engine.assert_clean()
        return sum(worker["bytes_received"] for worker in engine.workers() if worker["roles"] == "d")

    asked, moved = request(tokens(100), width=2, max_tokens=4), [received()]
    for cached in (0, 96):
        response = engine.generate(asked)
        oracle(engine.model).check(asked, response.choices)
        assert response.usage.cached_tokens == cached
        moved.append(received())
    page = 2 * 3 * 16 * 2 * 32 * 4  # KV heads, layers, tokens, key and value, head size, bytes
    assert np.diff(moved).tolist() == [8 * page, 2 * page]  # the last page has the final hidden row


@on_engine(FOUR_TO_TWO)
def test_a_draft_is_more_positions_on_every_rank(engine, monkeypatch):
    steps, forward = [], Runner.forward
    monkeypatch.setattr(Runner, "forward", lambda runner, batch: steps.append(batch.size) or forward(runner, batch))
    asked = request("say", grammar={"regex": "[a-z]{2} the cat and the cat and the cat [a-z]{2}"}, max_tokens=40)
    [choice] = engine.assert_equals_transformers([asked])[0].choices
    assert len(steps) < len(choice.tokens)


@on_engine(FOUR_TO_TWO)
def test_a_read_lasts_until_its_last_rank_is_done_and_fails_if_the_lease_ran_out_for_that_one(engine, monkeypatch):
    def total(what, roles):
        return sum(worker[what] for worker in engine.workers() if worker["roles"] == roles)

    advance, waiting, go_on = Transfers._advance, threading.Event(), threading.Event()

    def stall_rank_1(transfers, place, read):
        return advance(transfers, place, read) if go_on.is_set() or not transfers._rank else waiting.set()

    monkeypatch.setattr(Transfers, "_advance", stall_rank_1)
    before, asked = retries(engine, "transfer_failed"), request(tokens(12))
    call = engine.stub.Generate.future(asked)
    assert waiting.wait(60)
    until(lambda: total("leases", "ep"))
    with monkeypatch.context() as patch:
        patch.setattr(Leases, "expire", lambda leases: [leases._drop(slot) for slot in list(leases._held)])
        until(lambda: not total("leases", "ep"))
    assert total("pages_held", "d")
    assert not call.done()
    go_on.set()
    oracle(engine.model).check(asked, call.result(60).choices)
    assert retries(engine, "transfer_failed") == before + 1


def test_every_rank_gives_up_on_a_checkpoint_that_lacks_a_weight(tmp_path):
    folder = shutil.copytree(model_folder("llama_tied"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 3}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match=r"lacks the weight model\.layers\.2"):
        start_engine(Setup(str(folder), workers="p:3,d")).__enter__()
