"""Workers of several ranks, as threads with gloo and NIXL between them, give transformers' answers."""

import numpy as np
import pytest

from tests.support.family_models import reference
from tests.support.pictures import picture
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

SETUPS = [
    Setup("qwen3_vl", workers="e,p:2,d", prefill_chunk=23),
    Setup("qwen3_vl", workers="ep:4,d:2", prefill_chunk=23, cuda_graphs=True),
    Setup("llama_tied", workers="p,d:3", cuda_graphs=True),
    Setup("bart", workers="ep,d:3"),
    Setup("t5", workers="e,p:2,d:3", prefill_chunk=23, cuda_graphs=True),
    Setup("phi4_multimodal_published", workers="epd:2"),
]


@on_engine(*SETUPS)
def test_greedy_and_beam_answers_equal_transformers(engine):
    asked = TEXTS + IMAGES * bool(reference(engine.model).processor)
    for each, response in zip(asked, engine.generate_together(asked), strict=True):
        reference(engine.model).check(each, response.choices)
