"""Loading logits processors, and the arguments that each form gets."""

import numpy as np
import pytest
import torch

from tercet_common.errors import StartError
from tercet_decode.processors import Processor, load_processors
from tests.support.processors import PROCESSORS

HISTORIES = np.array([[5, 6, 7], [5, 6, 8]])


def applied(bound):
    scores = torch.zeros(2, 128)
    bound(scores, HISTORIES)
    return scores


def test_every_form_changes_the_scores_alike():
    loaded = load_processors(PROCESSORS)
    first, *others = (applied(loaded[name].bind("a")) for name in ("four", "five", "Stirring"))
    assert not torch.equal(first[0], first[1])
    assert all(torch.equal(first, other) for other in others)


def test_tensorrts_form_gets_its_documented_arguments():
    calls = []
    processor = Processor(lambda req_id, logits, token_ids, stream_ptr, client_id=None: calls.append(locals()))
    for _ in range(2):
        applied(processor.bind("same"))
    assert isinstance(calls[0]["req_id"], int)
    assert calls[0]["req_id"] != calls[1]["req_id"]
    assert calls[0]["logits"].shape == (2, 1, 128)
    assert [calls[0][name] for name in ("token_ids", "stream_ptr", "client_id")] == [HISTORIES.tolist(), None, "same"]


def test_a_class_gives_each_request_its_own_instance():
    counting = load_processors(PROCESSORS)["Counting"]
    first, second = counting.bind("a"), counting.bind("b")
    assert [int(applied(bound).argmax()) for bound in (first, first, second)] == [100, 101, 100]


def test_a_result_of_the_wrong_shape_is_an_error():
    with pytest.raises(TypeError, match=r"returned \[128\]"):
        applied(Processor(lambda input_ids, scores: scores[0]).bind("a"))


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("math.sqrt", "NAME=module:attr"),
        ("no_such_module:f", "No module named"),
        ("math:missing", "no attribute"),
        ("math:pi", "cannot be called"),
        ("math:sqrt", r"it takes \(x\), but a processor takes \(req_id"),
        ("asyncio:wait_for", "async"),
        ("transformers:TemperatureLogitsWarper", "temperature"),
    ],
)
def test_a_processor_that_cannot_work_stops_the_start(path, cause):
    with pytest.raises(StartError, match=f"mine={path}: .*{cause}"):
        load_processors({"mine": path})
