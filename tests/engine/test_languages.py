"""`src_lang` and `tgt_lang` give what transformers' recipe for each kind of mBART gives."""

import shutil
import string
from types import SimpleNamespace

import pytest
import transformers as hf
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES

import tercet
from tercet_common.errors import InvalidRequestError
from tests.gateway.mock import start_gateway
from tests.support.engine import start_engine
from tests.support.front import Front, Recorder
from tests.support.models import LOGITS_WIDTH, model_folder
from tests.support.served import Setup

TEXT = "the cat sat on the mat"
TARGET_ARGUMENTS = {hf.MBartTokenizer: "decoder_start_token_id", hf.MBart50Tokenizer: "forced_bos_token_id"}


@pytest.fixture(scope="module", params=TARGET_ARGUMENTS, ids=lambda kind: kind.__name__)
def folder(request, tmp_path_factory):
    """The small mBART, with a real mBART tokenizer of as many tokens as it has logits."""
    folder = tmp_path_factory.mktemp("mbart")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(model_folder("mbart") / name, folder)
    letters = "▁" + string.ascii_lowercase
    words = [*letters, *(first + second for first in letters for second in letters[1:])]
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *words][: LOGITS_WIDTH - len(FAIRSEQ_LANGUAGE_CODES) - 1]
    request.param(vocab=[(piece, -1.0) for piece in (*pieces, *FAIRSEQ_LANGUAGE_CODES, "<mask>")]).save_pretrained(
        folder
    )
    hf.GenerationConfig(decoder_start_token_id=2, eos_token_id=2, pad_token_id=1).save_pretrained(folder)
    return folder


def translate(folder, source, target, width):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, src_lang=source)
    options = {TARGET_ARGUMENTS[type(tokenizer)]: tokenizer.lang_code_to_id[target]} if target else {}
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    [ids] = model.generate(**tokenizer(TEXT, return_tensors="pt"), num_beams=width, max_new_tokens=8, **options)
    return ids[1:].tolist(), tokenizer.decode(ids, skip_special_tokens=True)


def test_each_pair_of_languages_equals_transformers_over_grpc_and_http(folder):
    with (
        start_engine(Setup(str(folder), workers="epd")) as engine,
        start_gateway(SimpleNamespace(address=engine.grpc_address)) as gateway,
        tercet.Client(engine.grpc_address) as client,
    ):
        answers = set()
        for source, target in [(None, None), ("de_DE", None), (None, "fr_XX"), ("de_DE", "fr_XX"), ("de_DE", "ro_RO")]:
            reply = client.complete(TEXT, max_tokens=8, beams=3, src_lang=source, tgt_lang=target)
            assert (list(reply.choices[0].tokens), reply.text) == translate(folder, source, target, 3)
            answers.add(reply.choices[0].score)
        assert len(answers) == 5, "The languages do not matter."

        reply = gateway.complete(prompt=TEXT, max_tokens=8, temperature=0, src_lang="ja_XX", tgt_lang="fi_FI")
        assert reply.json["choices"][0]["text"] == translate(folder, "ja_XX", "fi_FI", 1)[1]
        reply = client.chat(TEXT, max_tokens=8, src_lang="ja_XX", tgt_lang="fi_FI")
        assert reply.text == translate(folder, "ja_XX", "fi_FI", 1)[1]
        assert client.complete(TEXT, max_tokens=8, tgt_lang="fr_XX", choices=["oui", "non"]).text in ("oui", "non")


def refusal(folder, vocabulary=LOGITS_WIDTH, chat_template=None, **fields):
    front = Front(folder, Recorder(encoder_decoder=True, vocabulary=vocabulary), chat_template=chat_template)
    with pytest.raises(InvalidRequestError) as refused:
        front.job(**fields)
    return f"{refused.value.field}: {refused.value.message}"


def test_a_language_that_cannot_be_honoured_is_refused_by_name(folder):
    assert refusal(folder, prompt=TEXT, tgt_lang="fr").startswith("tgt_lang: tgt_lang is 'fr', but")
    assert "fr_XX" in refusal(folder, prompt=TEXT, src_lang="")
    for fields in ({"prompt_tokens": {"ids": [7]}}, {"prompt": TEXT, "add_special_tokens": False}):
        assert refusal(folder, src_lang="de_DE", **fields).startswith("src_lang: src_lang needs a text prompt")
    if type(hf.AutoTokenizer.from_pretrained(folder)) is hf.MBart50Tokenizer:
        both = {"tgt_lang": "fr_XX", "penalties": {"forced_first_token": 5}}
        assert "leave out forced_bos_token_id" in refusal(folder, prompt=TEXT, **both)


@pytest.mark.parametrize("text", [TEXT, ""])
def test_src_lang_never_takes_the_place_of_a_chats_own_token(folder, tmp_path, text):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    chat = {"messages": [{"role": "user", "content": [{"text": text}]}]}
    assert refusal(folder, chat_template=str(template), chat=chat, src_lang="de_DE").startswith("src_lang: ")


def test_a_language_that_only_the_tokenizer_knows_reaches_no_worker(folder):
    code = hf.AutoTokenizer.from_pretrained(folder).lang_code_to_id["ro_RO"]
    assert refusal(folder, vocabulary=code, prompt=TEXT, tgt_lang="ro_RO").startswith("tgt_lang: ")


@pytest.mark.parametrize("field", ["src_lang", "tgt_lang"])
def test_a_model_without_languages_refuses_them(field):
    assert refusal(model_folder("bart"), prompt=TEXT, **{field: "fr_XX"}).startswith(f"{field}: {field} is for a model")
