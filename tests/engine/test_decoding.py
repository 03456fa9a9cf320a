"""Every control with every search, mixed in one batch, against transformers."""

import json
import random

import grpc
import jsonschema
import numpy as np
import pytest
import torch
import transformers as hf

from tercet_decode.grammars.rules import to_ebnf
from tercet_decode.grammars.schemas import schema_rule
from tercet_proto import inference_pb2 as api
from tests.support.oracle import oracle
from tests.support.pictures import picture
from tests.support.processors import PROCESSORS, Counting, Stirring
from tests.support.requests import request
from tests.support.served import Setup, on_engine

SPLIT = Setup("qwen3_vl", workers="e,p,d", prefill_chunk=11, logits_processor=PROCESSORS)
PADDED = Setup("qwen3_vl", workers="epd", prefill_chunk=5, cuda_graphs=True, logits_processor=PROCESSORS)
PADDED_SPLIT = Setup("llama", workers="p,d", prefill_chunk=29, cuda_graphs=True, logits_processor=PROCESSORS)
STANDINS = {"four": Stirring, "five": Stirring, "Stirring": Stirring, "Counting": Counting}
ENDLESS = {"ignore_eos": True}
GRAMMARS = [
    {"regex": "[a-z]{2,5}( [a-z]{1,4}){0,3}"},
    {"regex": r"\d+(,\d+)*"},
    {"choice": {"texts": ["the cat", "the name", "yes", "null and true"]}},
    {"ebnf": 'root ::= "(" root ")" root | [a-f] [a-f]?'},
    {"json_schema": '{"properties": {"name": {"pattern": "^[a-z]+$"}, "on": {"type": "boolean"}}}'},
]


def check(engine, asked):
    responses = engine.generate_together(asked)
    for each, response in zip(asked, responses, strict=True):
        processors = [STANDINS[name]() for name in each.logits_processors]
        if each.grammar.json_schema:  # The oracle cannot know our limits on whitespace, so it gets the rules.
            each.grammar.ebnf = to_ebnf(schema_rule(json.loads(each.grammar.json_schema)))
        try:
            oracle(engine.model).check(each, response.choices, processors)
        except AssertionError as error:
            error.add_note(str(each))
            raise
    return responses


def random_request(draw, sees):
    def ids(count):
        return draw.sample(range(570), count)

    def some(chance, **makers):
        return {name: make() for name, make in makers.items() if draw.random() < chance}

    image = picture(draw.randrange(9), draw.randint(30, 90), draw.randint(30, 90))
    prompt = (image, "the cat") if sees and draw.random() < 0.3 else (ids(6) * draw.randint(1, 8),)
    width = draw.choice([None, None, 2, 3, 4, 7])
    fields = some(
        0.3,
        grammar=lambda: draw.choice(GRAMMARS),
        logits_processors=lambda: draw.sample(sorted(STANDINS), draw.randint(1, 2)),
        logprobs=lambda: draw.randint(0, 3),
    )
    fields["penalties"] = some(
        0.2,
        repetition=lambda: draw.choice([0.5, 1.3, 2]),
        presence=lambda: draw.uniform(-2, 2),
        frequency=lambda: draw.uniform(-2, 2),
        logit_bias=lambda: {token: draw.uniform(-8, 8) for token in ids(30)},
    )
    fields["stops"] = some(0.25, strings=lambda: draw.sample(["e", "t ", "ai", "n", "ss"], 2))
    if "grammar" not in fields:  # or they might leave no token
        fields["penalties"] |= some(
            0.15,
            no_repeat_ngram_size=lambda: draw.randint(1, 3),
            bad_sequences=lambda: [{"ids": ids(draw.randint(1, 2))} for _ in range(200)],
            suppress_tokens=lambda: ids(100),
            forced_first_token=lambda: ids(1)[0],
        )
        if "suppress_tokens" in fields["penalties"]:
            fields["penalties"].pop("forced_first_token", None)
        else:
            fields["penalties"] |= some(0.1, forced_last_token=lambda: ids(1)[0]) or some(
                0.1 * ("forced_first_token" not in fields["penalties"]), allowed_tokens=lambda: ids(60)
            )
        fields["stops"] |= some(0.25, tokens=lambda: ids(20), ignore_eos=lambda: True, min_tokens=lambda: 4)
    if width:
        modes = api.Beams.EarlyStopping.values()
        fields["beams"] = some(
            0.5, length_penalty=lambda: draw.choice([-1, 0, 0.7, 2]), early_stopping=lambda: draw.choice(modes)
        )
    return request(*prompt, width=width, n=draw.randint(1, width or 2), max_tokens=draw.randint(5, 20), **fields)


def chance_of(counts, expected):
    """The p-value of Pearson's chi-squared test."""
    halves = torch.tensor([len(counts) - 1, ((counts - expected) ** 2 / expected).sum()]) / 2
    return torch.special.gammaincc(*halves).item()


@on_engine(SPLIT, PADDED, PADDED_SPLIT)
@pytest.mark.parametrize("seed", range(3))
def test_random_mixed_batches_equal_transformers(engine, seed):
    draw = random.Random(f"{engine.model} {len(engine.workers())} {seed}")
    check(engine, [random_request(draw, bool(oracle(engine.model).processor)) for _ in range(20)])


@on_engine(SPLIT)
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1},
        {"temperature": 2.5, "top_k": 12},
        {"temperature": 1.5, "top_p": 0.6},
        {"temperature": 3, "min_p": 0.05},
        {"temperature": 5, "top_k": 40, "top_p": 0.8, "min_p": 0.15},
    ],
    ids=str,
)
def test_sampling_follows_the_distribution_that_transformers_gives(engine, sampling):
    prompt = [5, 6, 7]
    asked = [request(prompt, max_tokens=1, n=512, sampling=sampling | {"seed": seed}) for seed in range(8)]
    drawn = [choice.tokens[0] for response in engine.generate_together(asked) for choice in response.choices]
    scores = oracle(engine.model).logprobs(asked[0], [0])[:, : len(oracle(engine.model).tokenizer)]
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name, value in sampling.items():
        scores = getattr(hf, warpers[name] + "LogitsWarper")(value if name == "top_k" else float(value))(None, scores)
    expected = scores[0].double().softmax(0).numpy() * len(drawn)
    counts = np.bincount(drawn, minlength=len(expected))
    assert not counts[expected == 0].any()
    bins = np.where(expected >= 10, np.arange(len(expected)), np.flatnonzero(expected >= 10)[0])
    counts, expected = (np.bincount(bins, values)[np.unique(bins)] for values in (counts, expected))
    assert len(counts) > 2
    assert chance_of(counts, expected) > 1e-3


@on_engine(SPLIT)
def test_draws_are_independent_between_choices_and_between_places(engine):
    """At a temperature that makes two tokens equally likely, all 16 outputs of two choices are as likely."""
    fields = {"n": 512, "max_tokens": 2, "penalties": {"allowed_tokens": [10, 11]}}
    asked = [request([5], sampling={"temperature": 1e6, "seed": seed}, **fields) for seed in range(4)]
    bits = np.array([choice.tokens for response in engine.generate_together(asked) for choice in response.choices]) - 10
    counts = np.bincount(bits.reshape(-1, 4) @ [8, 4, 2, 1], minlength=16)
    assert chance_of(counts, counts.mean()) > 1e-3


_first_draws = {}


@on_engine(SPLIT, PADDED)
@pytest.mark.parametrize("controls", [{}, {"grammar": GRAMMARS[0], "penalties": {"frequency": 1}}], ids=["", "held"])
def test_a_seed_gives_the_same_draws_alone_in_a_batch_and_in_any_spec(engine, controls):
    def sampled(seed, n=3):
        sampling = {"temperature": 1.5, "top_p": 0.95, "seed": seed}
        return request(picture(1), "Draw.", n=n, max_tokens=20, sampling=sampling, **controls)

    def outputs(response):
        return [tuple(choice.tokens) for choice in response.choices]

    alone = outputs(engine.generate(sampled(7)))
    batch = engine.generate_together([request([1, 2], width=3), sampled(8), sampled(7, n=5), sampled(7), request([3])])
    assert alone == outputs(batch[3]) == outputs(batch[2])[:3] == _first_draws.setdefault(bool(controls), alone)
    assert len({*alone, *outputs(batch[1])}) == 6


@on_engine(SPLIT)
def test_each_beam_stops_at_a_stop_string_by_itself(engine):
    stops = ENDLESS | {"strings": ["e", "a"]}
    [response] = check(engine, [request("Go on.", width=6, max_tokens=30, stops=stops, beams={"length_penalty": 0})])
    assert len({len(choice.tokens) for choice in response.choices if choice.finish_reason == api.STOP}) > 1
    assert not any({"e", "a"} & set(choice.text) for choice in response.choices)


@on_engine(SPLIT, PADDED)
@pytest.mark.parametrize("power", [0, 1, 2])
def test_a_beams_logprobs_are_its_own_and_only_its_output_counts_towards_its_length(engine, power):
    asked = request(list(range(300)), width=4, max_tokens=16, logprobs=2, beams={"length_penalty": power})
    for choice in check(engine, [asked])[0].choices:
        expected = oracle(engine.model).logprobs(asked, choice.tokens)
        own = expected[range(len(expected)), list(choice.tokens)]
        best = expected[:, : len(oracle(engine.model).tokenizer)].topk(2).values
        torch.testing.assert_close(torch.tensor([one.logprob for one in choice.logprobs]), own, atol=1e-3, rtol=0)
        tops = torch.tensor([[top.logprob for top in one.top] for one in choice.logprobs])
        torch.testing.assert_close(tops, best, atol=1e-3, rtol=0)
        assert choice.score == pytest.approx(own.sum().item() / len(own) ** power, abs=1e-3)


@on_engine(SPLIT)
def test_streamed_beams_add_up_to_the_whole_answer(engine):
    asked = request("Go on.", width=3, n=2, max_tokens=60, stops=ENDLESS)
    texts = ["", ""]
    for response in engine.stub.GenerateStream(asked):
        for choice in response.choices:
            texts[choice.index] += choice.text
    assert texts == [choice.text for choice in engine.generate(asked).choices]


@on_engine(SPLIT, PADDED)
def test_four_beams_and_a_grammar_of_two_strings_give_two_results(engine):
    response = engine.generate(request("Pick.", width=4, grammar={"choice": {"texts": ["the cat", "null"]}}))
    assert sorted(choice.text for choice in response.choices) == ["null", "the cat"]


@on_engine(SPLIT, PADDED)
@pytest.mark.parametrize("name", ["four", "five", "Stirring"])
def test_a_processor_gets_its_own_rows_with_their_true_histories(engine, name):
    processed = request([9, 8, 7], width=5, max_tokens=14, stops=ENDLESS, logits_processors=[name])
    others = [request(list(range(length)), width=width) for length, width in ((3, 5), (90, 2), (200, None))]
    plain = request([9, 8, 7], width=5, max_tokens=14, stops=ENDLESS)
    first, second, *_ = check(engine, [processed, plain, *others])
    assert first.choices[0].tokens != second.choices[0].tokens


@on_engine(SPLIT, PADDED)
@pytest.mark.parametrize("width", [None, 3])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logits_processors": ["failing"]}, "failing raised KeyError"),
        ({"logits_processors": ["spoiling"]}, "No token is left"),
        ({"logits_processors": ["masking"]}, "No token is left"),
        ({"grammar": {"regex": "a"}, "penalties": {"allowed_tokens": [3]}}, "No token is left"),
        ({"grammar": {"json_schema": '{"$ref": "#"}'}}, "leads back"),
        ({"grammar": {"json_schema": '{"$ref": "#/nowhere"}'}}, "points to nothing"),
        ({"grammar": {"json_schema": '{"enum": []}'}}, "no output"),
        ({"grammar": {"json_schema": '{"pattern": "("}'}}, "pattern"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_go_on_fails_alone(engine, width, fields, cause):
    neighbours = [request([1, 2, 3], max_tokens=40, width=each, stops=ENDLESS) for each in (None, 3)]
    calls = [engine.stub.Generate.future(each) for each in (*neighbours, request([4, 5], width=width, **fields))]
    assert cause in calls[2].exception().details()
    for each, call in zip(neighbours, calls, strict=False):
        oracle(engine.model).check(each, call.result().choices)


@on_engine(SPLIT)
@pytest.mark.parametrize("sampling", [{"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-9}], ids=str)
def test_a_tiny_temperature_or_nucleus_is_greedy(engine, sampling):
    response = engine.generate(request([1, 2, 3], n=2, sampling=sampling))
    oracle(engine.model).check(request([1, 2, 3], n=2), response.choices)


@on_engine(SPLIT)
@pytest.mark.parametrize("past", [False, True])
def test_a_token_id_outside_the_vocabulary_is_refused(engine, past):
    token = len(oracle(engine.model).tokenizer) if past else -1
    bias, stop = {"logit_bias": {token: 1}}, {"tokens": [token]}
    for asked in (request([1, token]), request([1], penalties=bias), request([1], stops=stop)):
        refusal = engine.stub.Generate.future(asked).exception()
        assert (refusal.code(), f"id {token}" in refusal.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)


@on_engine(
    SPLIT,
    PADDED_SPLIT,
    Setup("qwen3", workers="p,d", prefill_chunk=23),
    Setup("idefics3", workers="e,pd", prefill_chunk=7),
)
@pytest.mark.parametrize("grammar", [None, {"regex": ".*"}], ids=["free", "held"])
def test_padding_is_never_chosen_or_listed(engine, grammar):
    common = {"max_tokens": 4, "logprobs": 20, "grammar": grammar}
    asked = [request([1], n=64, sampling={"temperature": 1000, "seed": 0}, **common), request([1], width=64, **common)]
    listed = [one for response in engine.generate_together(asked) for c in response.choices for one in c.logprobs]
    highest = max(entry.token for one in listed for entry in (one, *one.top))
    assert 550 < highest < len(oracle(engine.model).tokenizer)


def assert_valid(response, schema):
    assert response.choices
    for choice in response.choices:
        assert choice.finish_reason == api.STOP
        jsonschema.validate(json.loads(choice.text), schema)


@on_engine(SPLIT)
@pytest.mark.parametrize("width", [None, 4])
def test_an_object_closes_though_whitespace_is_favoured(engine, width):
    schema = {"properties": {"a": {"type": "boolean"}, "b": {"type": "null"}}, "required": ["a", "b"]}
    spaces = [oracle(engine.model).tokenizer.encode(text)[0] for text in (" ", "  ", "\n", "\n\n", "\t")]
    fields = {"grammar": {"json_schema": json.dumps(schema)}, "penalties": {"logit_bias": dict.fromkeys(spaces, 100)}}
    assert_valid(engine.generate(request("JSON.", width=width, max_tokens=120, **fields)), schema)


@on_engine(SPLIT)
@pytest.mark.parametrize("search", [{"width": 4}, {"n": 16, "sampling": {"temperature": 3, "seed": 0}}], ids=str)
def test_awkward_characters_in_constrained_strings_are_valid(engine, search):
    properties = {
        'a "key"\n': {"enum": ['say "hi"', "two\nlines", "😀", "中文\\"]},
        "held": {"type": "string", "pattern": '^["\\n😀中]+$', "minLength": 2, "maxLength": 4},
        "short": {"type": "string", "maxLength": 3},
        "next": {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/end"}, "maxItems": 1}]},
    }
    schema = {"properties": properties, "required": list(properties), "$defs": {"end": {"const": "é"}}}
    grammar = {"json_schema": json.dumps(schema)}
    assert_valid(engine.generate(request("JSON.", max_tokens=300, grammar=grammar, **search)), schema)
