"""Of tied weights, `safetensors.torch.save_model` keeps the name that sorts first, and transformers another."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.engine import start_engine
from tests.support.models import model_folder
from tests.support.oracle import oracle
from tests.support.requests import request
from tests.support.served import Setup


@pytest.mark.parametrize(
    ("model", "usual", "kept"),
    [("qwen2", "model.embed_tokens.weight", "lm_head.weight"), ("t5", "shared.weight", "decoder.embed_tokens.weight")],
)
def test_a_checkpoint_may_keep_any_of_its_tied_weights(tmp_path, model, usual, kept):
    folder = shutil.copytree(model_folder(model), tmp_path / "model")
    weights = load_file(model_folder(model) / "model.safetensors")
    assert kept not in weights
    weights[kept] = weights.pop(usual)
    save_file(weights, folder / "model.safetensors")
    asked = request([5, 6, 7], width=2)
    with start_engine(Setup(str(folder), workers="e,pd")) as engine:
        oracle(model).check(asked, engine.generate(asked).choices)
