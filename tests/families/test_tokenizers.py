"""A checkpoint's text is split as its tokenizer.json says, whatever class it names."""

import json
import shutil

import pytest
import tokenizers

from tercet_common.vocabulary import load_tokenizer
from tests.support.models import model_folder


@pytest.mark.parametrize("layout", ["", "_published"])
@pytest.mark.parametrize("family", ["phi4_multimodal", "hyperclovax_vision"])
def test_a_tokenizer_that_is_named_gpt2_keeps_its_own_pattern(tmp_path, family, layout):
    folder, steps = shutil.copytree(model_folder(family + layout), tmp_path / "model"), tokenizers.pre_tokenizers
    trained = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    trained.pre_tokenizer = steps.Sequence([steps.Split(tokenizers.Regex("."), "isolated"), trained.pre_tokenizer])
    trained.save(str(folder / "tokenizer.json"))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    assert load_tokenizer(folder).encode("the cat") == trained.encode("the cat").ids
