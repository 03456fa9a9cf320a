import math

import pytest

from tercet_common.errors import InvalidRequestError, NotFoundError
from tercet_proto import inference_pb2 as api
from tests.support.chats import TOOLS, chat, message
from tests.support.front import Front, Recorder
from tests.support.models import model_folder

BART = {
    **{"forced_bos_token_id": 0, "forced_eos_token_id": 2, "max_length": 142, "min_length": 56},
    **{"no_repeat_ngram_size": 3, "num_beams": 4, "length_penalty": 2.0, "early_stopping": True},
}
SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}


def front(config=None, generation_config="neutral", **facts):
    return Front(model_folder("llama"), Recorder(config, **facts), generation_config=generation_config)


@pytest.fixture(scope="module")
def plain():
    return front(vocabulary=540)


def refusal(front, **fields):
    before = len(front.recorder.jobs)
    with pytest.raises(InvalidRequestError) as refused:
        front.job(**fields)
    assert len(front.recorder.jobs) == before and not front.recorder.tickets
    return refused.value


def test_an_empty_request_is_one_greedy_choice_to_the_end_of_the_context(plain):
    job = plain.job()
    assert (job.n, job.max_tokens, job.stops.tokens, job.skip_special_tokens) == (1, 2038, [2], True)
    assert job.sampling == api.Sampling(temperature=0, top_k=0, top_p=1, min_p=0, seed=job.sampling.seed)
    assert job.penalties == api.Penalties(repetition=1, no_repeat_ngram_size=0)
    assert not job.HasField("beams") and not job.HasField("grammar") and job.request_id
    assert plain.job().sampling.seed != job.sampling.seed
    assert plain.job(sampling={"seed": 0}).sampling.seed == 0


@pytest.mark.parametrize("sampling", [{"temperature": 1e-40, "top_k": 5}, {"temperature": 1, "top_p": 0}])
def test_sampling_with_no_room_for_chance_is_greedy(plain, sampling):
    assert plain.job(sampling=sampling).sampling.temperature == 0


def test_the_width_is_n_unless_given_and_width_one_is_greedy_with_a_score(plain):
    assert plain.job(n=3, beams={}).beams == api.Beams(width=3, length_penalty=1, early_stopping="HEURISTIC")
    job = plain.job(beams={"length_penalty": 0}, sampling={"temperature": 1, "top_p": 1})
    assert not job.HasField("beams") and job.HasField("score_length_penalty") and job.sampling.temperature == 0


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("n", {"n": 0}),
        ("n", {"n": 513}),
        ("n", {"n": 3, "beams": {"width": 2}}),
        ("best_of", {"beams": {"width": 0}}),
        ("best_of", {"beams": {"width": 513}}),
        ("length_penalty", {"beams": {"length_penalty": math.nan}}),
        ("temperature", {"beams": {"width": 2}, "sampling": {"temperature": 0.7}}),
        ("top_k", {"beams": {"width": 2}, "sampling": {"top_k": 3}}),
        ("top_p", {"beams": {"width": 2}, "sampling": {"top_p": 0.9}}),
        ("min_p", {"beams": {"width": 2}, "sampling": {"min_p": 0.1}}),
        ("temperature", {"sampling": {"temperature": math.nan}}),
        ("temperature", {"sampling": {"temperature": math.inf}}),
        ("temperature", {"sampling": {"temperature": -1}}),
        ("top_p", {"sampling": {"top_p": 1.5}}),
        ("repetition_penalty", {"penalties": {"repetition": 0}}),
        ("presence_penalty", {"penalties": {"presence": 3}}),
        ("logit_bias", {"penalties": {"logit_bias": {1: math.nan}}}),
        ("bad_words", {"penalties": {"bad_words": [""]}}),
        ("stop", {"stops": {"strings": [""]}}),
        ("stop", {"stops": {"strings": ["a"] * 65}}),
        ("min_tokens", {"max_tokens": 3, "stops": {"min_tokens": 4}}),
        ("max_tokens", {"max_tokens": 2039}),
        ("logprobs", {"logprobs": 21}),
        ("logits_processors", {"logits_processors": ["os:system"]}),
        ("request_id", {"request_id": "a\nb"}),
        ("choice", {"grammar": {"choice": {}}}),
        ("prompt", {"prompt": ""}),
        ("prompt", {"prompt_tokens": {"ids": [1] * 2048}}),
        ("prompt", {"prompt": "x" * 50_000_000}),
        ("messages", {"chat": chat()}),
        ("messages", {"chat": chat(message("robot", "Hi"))}),
        ("messages", {"chat": chat(message("user", b"a picture"))}),
        ("messages", {"chat": chat("x" * 5_000_000)}),
        ("chat_template_kwargs", {"chat": chat("Hi", variables={"chat_template": "{{ 1 }}"})}),
        ("chat_template_kwargs", {"chat": {"messages": [{"role": "user"}], "template_kwargs_json": "[" * 99_999}}),
        ("tools", {"chat": chat("Hi", tools=[{"name": 'a"b'}])}),
        ("tools", {"chat": chat("Hi", tools=[{"name": "a"}, {"name": "a"}])}),
        ("tools", {"chat": chat("Hi", tools=[{"name": "a", "parameters_json": '{"type": "string"}'}])}),
        ("tools", {"chat": chat("Hi", tools=[{"name": "a", "parameters_json": '{"title": "\\ud800"}'}])}),
        ("tools", {"chat": chat("Hi", tools=[{"name": "a", "parameters_json": '{"a":' * 70 + "1" + "}" * 70}])}),
        ("tool_choice", {"chat": chat("Hi", tools=TOOLS, tool_choice={"name": "other"})}),
        ("tool_choice", {"chat": chat("Hi", tool_choice={"mode": "REQUIRED"})}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused_by_name(plain, field, fields):
    assert refusal(plain, **fields).field == field


@pytest.mark.parametrize("token", [-1, 540, 1 << 40])
def test_a_token_outside_the_vocabulary_reaches_no_worker(plain, token):
    for field, fields in {
        "prompt": {"prompt_tokens": {"ids": [1, token]}},
        "logit_bias": {"penalties": {"logit_bias": {token: 1}}},
        "stop_token_ids": {"stops": {"tokens": [token]}},
        "suppress_tokens": {"penalties": {"suppress_tokens": [token]}},
        "allowed_token_ids": {"penalties": {"allowed_tokens": [token]}},
        "bad_words": {"penalties": {"bad_sequences": [{"ids": [1, token]}]}},
        "forced_last_token": {"penalties": {"forced_last_token": token}},
    }.items():
        assert refusal(plain, **fields).field == field


def test_a_text_with_a_token_that_the_model_lacks_is_refused():
    assert "token id" in refusal(front(vocabulary=300), prompt="a<|im_start|>").message


def test_another_models_name_is_not_found(plain):
    with pytest.raises(NotFoundError):
        plain.job(model="other")


def test_what_can_never_fit_the_pool_is_refused_and_an_omitted_length_is_what_fits():
    small = front(kv_tokens=160)
    assert small.job(n=4).max_tokens == small.job(n=4, max_tokens=32).max_tokens == 32
    assert "KV pool of 160" in refusal(small, max_tokens=33, beams={"width": 4}).message
    assert "KV pool of 160" in refusal(small, n=200).message
    assert "KV pool of 160" in refusal(small, prompt_tokens={"ids": [1] * 145}).message


def test_a_prompt_that_fills_the_context_can_still_be_scored(plain):
    assert plain.job(prompt_tokens={"ids": [1] * 2048}, max_tokens=0).max_tokens == 0


def test_the_checkpoints_lengths_bans_and_forced_tokens_apply_but_its_beams_only_if_asked():
    bart = front(BART, encoder_decoder=True)
    job = bart.job()
    assert (job.max_tokens, job.stops.min_tokens, job.HasField("beams")) == (141, 55, False)
    assert job.penalties == api.Penalties(
        repetition=1, no_repeat_ngram_size=3, forced_first_token=0, forced_last_token=2
    )
    assert bart.job(beams={"width": 2}).beams == api.Beams(width=2, length_penalty=2, early_stopping="WHEN_FULL")
    assert bart.job(max_tokens=9).stops.min_tokens == 9
    overridden = bart.job(stops={"min_tokens": 0}, penalties={"no_repeat_ngram_size": 0})
    assert overridden.stops.min_tokens == overridden.penalties.no_repeat_ngram_size == 0

    as_saved = front(BART, "model", encoder_decoder=True)
    assert as_saved.job().beams.width == 4
    assert not as_saved.job(sampling={"temperature": 0.5}).HasField("beams")


def test_under_a_grammar_only_the_checkpoints_first_token_is_forced_and_end_tokens_stay():
    job = front(BART, encoder_decoder=True).job(grammar={"regex": "a"}, stops={"ignore_eos": True})
    assert job.penalties == api.Penalties(repetition=1, no_repeat_ngram_size=0, forced_first_token=0)
    assert (job.stops.min_tokens, job.stops.tokens) == (0, [2])


def test_a_decoders_min_length_counts_its_prompt():
    assert front({"min_length": 14}).job().stops.min_tokens == 4


def test_the_checkpoints_sampling_applies_only_if_asked_and_never_to_beams():
    assert front(SAMPLED).job().sampling.temperature == 0
    as_saved = front(SAMPLED, "model")
    job = as_saved.job(sampling={"top_k": 0, "seed": 1})
    assert job.sampling == api.Sampling(temperature=0.6, top_k=0, top_p=0.9, min_p=0, seed=1)
    assert job.penalties.repetition == 1.1
    assert as_saved.job(beams={"width": 2}).sampling.top_p == 1


def test_ignore_eos_leaves_the_requests_own_stop_tokens(plain):
    assert plain.job(stops={"ignore_eos": True, "tokens": [9]}).stops.tokens == [9]


def test_a_bad_word_is_banned_with_and_without_a_space_before_it(plain):
    penalties = plain.job(penalties={"bad_words": ["cat"]}).penalties
    spelled = [plain.job(prompt=text).prompt.tokens for text in ("cat", " cat")]
    assert [sequence.ids for sequence in penalties.bad_sequences] == spelled and not penalties.bad_words
