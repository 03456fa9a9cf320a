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


def facts_with(tmp_path, model, file, text):
    folder = shutil.copytree(model_folder(model), tmp_path / "model")
    (folder / file).write_text(text)
    vocabulary = Vocabulary(load_tokenizer(folder).backend_tokenizer)
    return model_facts(Settings(model=model), folder, family_of(folder), vocabulary, None)


def test_a_vila_ends_where_its_language_model_does(tmp_path):
    stated = json.dumps({"eos_token_id": [7, 9], "repetition_penalty": 1.05})
    facts = facts_with(tmp_path, "nvila", "llm/generation_config.json", stated)
    assert facts.eos_tokens == [7, 9] and json.loads(facts.generation_config_json)["repetition_penalty"] == 1.05


def test_a_damaged_file_is_named(tmp_path):
    with pytest.raises(StartError, match=r"generation_config\.json is not valid"):
        facts_with(tmp_path, "llama", "generation_config.json", '{"eos_token_id": [7,')
