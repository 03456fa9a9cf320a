"""Where a checkpoint's end tokens come from."""

import json
import shutil

import pytest

from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tercet_common.vocabulary import Vocabulary, load_tokenizer
from tercet_core.card import model_facts
from tercet_core.models.family import family_of
from tests.support.models import model_folder


def facts_with(tmp_path, model, file, text, eos=None):
    folder = shutil.copytree(model_folder(model), tmp_path / "model")
    (folder / file).write_text(text)
    vocabulary = Vocabulary(load_tokenizer(folder).backend_tokenizer)
    return model_facts(Settings(model=model), folder, family_of(folder), vocabulary, eos)


def test_a_vila_ends_where_its_language_model_does(tmp_path):
    stated = json.dumps({"eos_token_id": [7, 9], "repetition_penalty": 1.05})
    facts = facts_with(tmp_path, "nvila", "llm/generation_config.json", stated)
    assert facts.eos_tokens == [7, 9] and json.loads(facts.generation_config_json)["repetition_penalty"] == 1.05


@pytest.mark.parametrize(
    ("named", "eos", "ends"), [(7, 9, [7, 9]), ([9, 7], 7, [9, 7]), (None, 9, [9]), (7, 10**6, [7]), (0, None, [0])]
)
def test_the_tokenizers_end_token_ends_a_reply_too(tmp_path, named, eos, ends):
    """Qwen3.5's config names only the end of a document."""
    stated = json.dumps({"eos_token_id": named})
    assert facts_with(tmp_path, "llama", "generation_config.json", stated, eos).eos_tokens == ends


def test_a_quantisation_in_a_file_of_its_own_is_refused_by_name(tmp_path):
    with pytest.raises(StartError, match="modelopt NVFP4"):
        facts_with(tmp_path, "llama", "hf_quant_config.json", json.dumps({"quantization": {"quant_algo": "NVFP4"}}))


def test_a_damaged_file_is_named(tmp_path):
    with pytest.raises(StartError, match=r"generation_config\.json is not valid"):
        facts_with(tmp_path, "llama", "generation_config.json", '{"eos_token_id": [7,')
