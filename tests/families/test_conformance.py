"""Every registered family passes the same checks, across the split. A new family needs one line in SETUPS."""

import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from tercet_core.models.families.gemma3 import Gemma3
from tercet_core.models.family import Family, family_of, registered
from tercet_proto import inference_pb2 as api
from tests.support.family_models import WINDOW, reference
from tests.support.models import model_folder
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup, on_engine

ENDLESS = {"ignore_eos": True}
WIDE, TALL, OTHER_WIDE = picture(1, 112, 48), picture(2, 40, 90), picture(3, 112, 48)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "yes": {"type": "boolean"}},
    "required": ["name", "yes"],
    "additionalProperties": False,
}


def split(model, workers="e,p,d", chunk=7, **fields):
    """A chunk is shorter than any image, and does not divide a page."""
    return Setup(model, workers=workers, prefill_chunk=chunk, **fields)


SETUPS = [
    split("llama", "p,d"),
    split("qwen2", "p,d", cuda_graphs=True),
    split("qwen3_windows", "p,d"),
    split("mistral", "p,d"),
    split("gemma3_text", "pd", cuda_graphs=True),
    split("phi3_windows", "p,d"),
    split("hyperclovax", "p,d"),
    split("idefics3", "e,pd", chunk=3),
    split("qwen3_vl", "ep,d"),
    split("qwen2_vl_published"),
    split("qwen2_5_vl_published", cuda_graphs=True),
    split("llava_next_published"),
    split("gemma3_published", cuda_graphs=True),
    split("mistral3_published"),
    split("phi4_multimodal_published", chunk=101),
    split("hyperclovax_vision_published", "epd"),
    split("qwen3_moe_published", "p:2,d", cuda_graphs=True),
    split("qwen3_vl_moe_published", "e,pd"),
    split("nvila", chunk=23),
    split("hyperclovax_seed", "ep,d"),
    split("nemotron_h_published", "p,d", chunk=19),
    split("nemotron_moe_published", "p:2,d", chunk=19, cuda_graphs=True),
    split("qwen3_5_text", "p,d", chunk=19),
    split("qwen3_5_moe_published", "e,pd", chunk=19, cuda_graphs=True),
    split("nemotron_vl", chunk=19),
    split("bart"),
    split("mbart", "epd"),
    split("t5"),
]


def tokens(length):
    return np.random.default_rng(length).integers(4, 500, length).tolist()


def requests_for(model):
    """Prompts and outputs both grow past the window."""
    asked = [
        request(tokens(3), max_tokens=WINDOW + 6, stops=ENDLESS),
        request(tokens(2 * WINDOW + 1), max_tokens=8, stops=ENDLESS),
        request(tokens(WINDOW - 4), width=3, max_tokens=WINDOW + 6, stops=ENDLESS),
        request("A question, as a chat.", width=4),
    ]
    if model.startswith(("nemotron", "qwen3_5")):  # a shorter prompt leaves no snapshot of its recurrent state
        asked.append(request(tokens(270), max_tokens=3, stops=ENDLESS))
    if reference(model).processor:
        asked += [
            request(WIDE, TALL, "side by side", max_tokens=10, stops=ENDLESS),
            request("Before\n", TALL, "\nbetween ", WIDE, " after.", width=3, max_tokens=8),
            request(picture(4, 64, 64), width=2, max_tokens=6),
        ]
    return asked


def test_every_registered_family_is_checked():
    checked = {type(family_of(model_folder(setup.model))) for setup in SETUPS}
    assert checked == set(registered().values())


def test_the_docs_list_every_architecture():
    listed = re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs" / "models.md").read_text())
    assert not registered().keys() - set(listed)


@on_engine(*SETUPS)
def test_greedy_and_beam_answers_equal_transformers_cold_and_cached(engine):
    asked = requests_for(engine.model)
    for _ in range(2):
        responses = engine.generate_together(asked)
        for each, response in zip(asked, responses, strict=True):
            reference(engine.model).check(each, response.choices)
    assert any(response.usage.cached_tokens for response in responses) or reference(engine.model).encodes_text


@on_engine(*SETUPS)
def test_the_answer_depends_on_the_image_or_else_the_start_of_the_text(engine):
    starts = (WIDE, OTHER_WIDE) if reference(engine.model).processor else ("yes", "the cat")
    first, second = engine.generate_together([request(start, "?", width=3, stops=ENDLESS) for start in starts])
    assert [choice.tokens for choice in first.choices] != [choice.tokens for choice in second.choices]


@on_engine(*SETUPS)
def test_json_is_valid_though_the_logits_are_wider_than_the_tokenizer(engine):
    oracle = reference(engine.model)
    assert oracle.model.config.get_text_config().vocab_size > len(oracle.tokenizer)
    prompt = (TALL, "as JSON") if oracle.processor else ("as JSON",)
    ways = [{}, {"width": 3}, {"n": 3, "sampling": api.Sampling(temperature=2, seed=1)}]
    grammar = {"json_schema": json.dumps(SCHEMA)}
    for response in engine.generate_together([request(*prompt, max_tokens=90, grammar=grammar, **way) for way in ways]):
        assert response.choices
        for choice in response.choices:
            assert max(choice.tokens) < len(oracle.tokenizer)
            jsonschema.validate(json.loads(choice.text), SCHEMA)


@on_engine(Setup("ministral", workers="pd"))
def test_mistral_layers_with_and_without_a_window_equal_transformers(engine):
    engine.assert_equals_transformers(requests_for(engine.model))


@on_engine(Setup("vila", workers="epd"), Setup("nvila_lite", workers="epd"))
def test_vila_needs_no_row_for_its_marker_and_keeps_the_newlines_between_tiles_apart(engine):
    asked = request("Before\n", TALL, "\nbetween", WIDE, width=2, max_tokens=6)
    reference(engine.model).check(asked, engine.generate(asked).choices)
    typed = engine.generate(request("<image>", max_tokens=1)).usage.prompt_tokens
    assert typed > engine.generate(request("x", max_tokens=1)).usage.prompt_tokens


@on_engine(split("gemma3_published", cuda_graphs=True))
def test_an_image_token_without_an_image_is_only_text(engine):
    """transformers lets tokens attend both ways only where its processor has marked an image."""
    image_token = reference(engine.model).model.config.image_token_id
    asked = request([5, *[image_token] * 20, 6], width=2)
    reference(engine.model).check(asked, engine.generate(asked).choices)


@on_engine(split("gemma3_published", cuda_graphs=True))
def test_the_check_fails_if_gemma_sees_an_image_one_way(engine, monkeypatch):
    monkeypatch.setattr(Gemma3, "reach", Family.reach)
    asked = request(WIDE, "one way", width=2, cache_salt="one way")
    with pytest.raises(AssertionError, match=r"No near tie|Wrong scores"):
        reference(engine.model).check(asked, engine.generate(asked).choices)
