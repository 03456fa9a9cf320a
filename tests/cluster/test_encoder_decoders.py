"""Trained BART and T5 across the split."""

import openai
import pytest

from tests.support.oracle import oracle
from tests.support.requests import request
from tests.support.seq2seq_models import BART_CNN, FLAN_T5, T5_SMALL
from tests.support.served import Setup, on_cluster, on_engine

# The OpenAI client calls completions deprecated, and transformers warns of summaries shorter than the minimum.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Unfeasible length")

SHORT = "The ferry to the island was cancelled on Monday because of high winds, and passengers slept in the terminal."
LONG = (
    "The town council voted on Tuesday to rebuild the old stone bridge, which has been closed since a flood weakened "
    "one of its arches two years ago. The work will cost four million pounds and take eighteen months. Shopkeepers on "
    "the north bank, who have lost a third of their trade, welcomed the decision. Some residents had asked for a wider "
    "steel bridge instead, but engineers found that the old foundations are sound."
)
# The summaries stop short of the checkpoint's minimum length, to save time. One test takes the whole length.
SUMMARIES = [request(prompt=text, width=width, max_tokens=14) for text, width in ((LONG, 2), (SHORT, 4), (LONG, 4))]
TASKS = [
    request(prompt="translate English to German: The house is small.", max_tokens=20),
    request(prompt=f"translate English to French: {SHORT}", width=2, max_tokens=40),
    request(prompt=f"summarize: {LONG}", width=4, max_tokens=30),
]


def _split(model, padded):
    return Setup(model, workers="e,p,d", prefill_chunk=37, kv_cache_tokens=2048, cuda_graphs=padded)


BART, FLAN = _split(BART_CNN, False), _split(FLAN_T5, True)


def _requests(served):
    return SUMMARIES if served.model == BART_CNN else TASKS


def _client(cluster):
    return openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="unused", max_retries=0)


@on_cluster(BART, FLAN)
def test_inputs_of_different_lengths_in_one_batch_equal_transformers(cluster):
    cluster.assert_equals_transformers(_requests(cluster))
    cluster.assert_clean()
    assert {worker["roles"] for worker in cluster.workers() if worker["bytes_received"]} == {"p", "d"}


@on_engine(_split(BART_CNN, True), _split(FLAN_T5, False), _split(T5_SMALL, True), _split(T5_SMALL, False))
def test_so_do_the_other_steps_and_models(engine):
    engine.assert_equals_transformers(_requests(engine))


@on_cluster(BART)
def test_a_streamed_chat_gives_the_summary_of_the_checkpoints_own_settings(cluster):
    bart = oracle(BART_CNN)
    [expected] = bart.generate(request(prompt=LONG, width=4, n=1, max_tokens=None))
    stream = _client(cluster).chat.completions.create(
        model=BART_CNN,
        messages=[{"role": "user", "content": LONG}],
        stream=True,
        extra_body={"use_beam_search": True, "best_of": 4},
    )
    pieces = [chunk.choices[0].delta.content for chunk in stream if chunk.choices and chunk.choices[0].delta.content]
    assert len(expected.tokens) >= 55
    assert "".join(pieces) == bart.tokenizer.decode(expected.tokens, skip_special_tokens=True)
    assert len(pieces) > 1


@on_cluster(FLAN)
def test_a_streamed_completion_is_transformers_text(cluster):
    [expected] = oracle(FLAN_T5).generate(TASKS[0])
    stream = _client(cluster).completions.create(
        model=FLAN_T5, prompt=TASKS[0].prompt, max_tokens=20, temperature=0, stream=True
    )
    text = "".join(chunk.choices[0].text for chunk in stream)
    assert text == oracle(FLAN_T5).tokenizer.decode(expected.tokens, skip_special_tokens=True)


@on_cluster(BART, FLAN)
def test_a_choice_grammar_holds(cluster):
    texts = ["Ferry cancelled", "Bridge rebuilt"]
    asked = [
        request(prompt=SHORT, width=width, max_tokens=20, grammar={"choice": {"texts": texts}}) for width in (None, 4)
    ]
    for response in cluster.generate_together(asked):
        chosen = [choice.text for choice in response.choices]
        assert chosen
        assert sorted(chosen) == sorted(set(chosen) & set(texts))


@on_cluster(BART, FLAN)
def test_an_input_past_the_encoders_length_is_refused_by_name_or_cut(cluster):
    complete, limit = _client(cluster).completions.create, 1024 if cluster.model == BART_CNN else 512
    with pytest.raises(openai.BadRequestError, match=f"{limit}.*truncate_prompt_tokens"):
        complete(model=cluster.model, prompt=LONG * 20)
    cut = request(prompt=LONG * 20, max_tokens=8, truncate_prompt_tokens=30)
    [response] = cluster.assert_equals_transformers([cut])
    assert response.usage.prompt_tokens == 30


@on_cluster(BART)
def test_a_token_that_the_tokenizer_has_and_the_model_lacks_harms_nobody(cluster):
    """<mask> is one past the end of this checkpoint's table."""
    bart = oracle(BART_CNN)
    assert bart.tokenizer.mask_token_id == bart.model.config.vocab_size
    complete = _client(cluster).completions.create
    for prompt in ("The ferry was <mask> on Monday.", [0, bart.tokenizer.mask_token_id, 2]):
        with pytest.raises(openai.BadRequestError, match=f"<mask>|{bart.tokenizer.mask_token_id}"):
            complete(model=BART_CNN, prompt=prompt, max_tokens=4)
    chat = cluster.generate(request("The ferry was <mask> on Monday.", max_tokens=4, echo=True))
    assert "<mask>" in bart.tokenizer.decode(list(chat.prompt_tokens), skip_special_tokens=True)


@on_engine(Setup(BART_CNN, workers="e,p,d", dtype="bfloat16", kv_cache_tokens=2048))
def test_bart_at_width_2_in_bfloat16_scores_its_tokens_as_float32_does(engine):
    asked = request(prompt=LONG, width=2, max_tokens=14, logprobs=0)
    choices = engine.generate(asked).choices
    assert len(choices) == 2
    assert choices[0].score == pytest.approx(oracle(BART_CNN).generate(asked)[0].score, rel=0.1)
    for choice in choices:
        tokens = list(choice.tokens)
        exact = oracle(BART_CNN).logprobs(asked, tokens)[range(len(tokens)), tokens].tolist()
        assert [entry.logprob for entry in choice.logprobs] == pytest.approx(exact, abs=0.15, rel=0.05)
