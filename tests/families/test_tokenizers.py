"""A checkpoint's text is split as its tokenizer.json says, whatever class it names."""

import json
import shutil

import pytest
import tokenizers

from tercet_common.vocabulary import load_tokenizer
from tests.support.models import model_folder

_NAMED_GPT2 = ["phi4_multimodal", "hyperclovax_vision"]


@pytest.mark.parametrize(
    ("model", "named"),
    [
        *((family + layout, "GPT2Tokenizer") for family in _NAMED_GPT2 for layout in ("", "_published")),
        ("qwen3_5_text", "Qwen2Tokenizer"),
    ],
)
def test_a_tokenizer_that_is_named_after_another_keeps_its_own_pattern(tmp_path, model, named):
    folder, steps = shutil.copytree(model_folder(model), tmp_path / "model"), tokenizers.pre_tokenizers
    trained = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    trained.pre_tokenizer = steps.Sequence([steps.Split(tokenizers.Regex("."), "isolated"), trained.pre_tokenizer])
    trained.save(str(folder / "tokenizer.json"))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": named}))
    assert load_tokenizer(folder).encode("the cat") == trained.encode("the cat").ids
