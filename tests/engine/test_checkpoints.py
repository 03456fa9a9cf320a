"""Checkpoints load as they are, or are refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.compose import build_worker, check_model
from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tests.support.engine import start_engine
from tests.support.models import model_folder
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup


def config_with(**changes):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def weights_with(changes):
    def change(folder):
        weights = load_file(folder / "model.safetensors") | changes
        save_file({name: w.clone() for name, w in weights.items() if w is not None}, folder / "changed")
        (folder / "changed").rename(folder / "model.safetensors")

    return change


def without(pattern):
    return lambda folder: next(folder.glob(pattern)).unlink()


def cut_short(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-100])


FAULTS = {
    "architecture": ("llama", config_with(architectures=["MambaForCausalLM"]), "MambaForCausalLM.*LlamaForCausalLM"),
    "rope kind": ("llama", config_with(rope_parameters={"rope_type": "spiral", "rope_theta": 1e4}), "spiral"),
    "quantisation": ("llama", config_with(quantization_config={"quant_method": "awq"}), "awq"),
    "no config": ("llama", without("config.json"), "config.json"),
    "broken config": ("llama", cut_short("config.json"), "config.json"),
    "no weights": ("llama", without("*.safetensors"), "model.safetensors.*--load-format dummy"),
    "broken weights": ("llama", cut_short("model.safetensors"), "model.safetensors is damaged"),
    "missing shard": ("llama_sharded", without("model-00002*"), "model-00002"),
    "missing weight": ("llama", weights_with({"model.norm.weight": None}), "lacks.*model.norm.weight"),
    "missing head": ("llama", weights_with({"lm_head.weight": None}), "lacks.*lm_head.weight"),
    "spare weight": ("llama", weights_with({"model.adapter.weight": torch.ones(2)}), "model.adapter.weight"),
    "spare tower weight": ("qwen3_vl", weights_with({"model.visual.gate": torch.ones(2)}), "model.visual.gate"),
    "wrong shape": ("llama", config_with(intermediate_size=128), r"gate_proj.*\(160, 96\).*\(128, 96\)"),
}


@pytest.mark.parametrize(("model", "damage", "message"), FAULTS.values(), ids=FAULTS)
def test_a_bad_checkpoint_is_refused_by_name(tmp_path, model, damage, message):
    folder = shutil.copytree(model_folder(model), tmp_path / "model")
    damage(folder)
    settings = Settings(model=str(folder), kv_cache_tokens=256)
    with pytest.raises(StartError, match=message):
        build_worker(settings, folder, "refused", "epd" if check_model(settings, folder) else "pd", None, 1 << 30)


def test_a_length_past_the_models_context_is_refused():
    with pytest.raises(StartError, match=r"--max-model-len 5000.*2048"):
        check_model(Settings(model="llama", max_model_len=5000), model_folder("llama"))


def test_the_sharded_checkpoint_has_several_shards():
    assert len(list(model_folder("llama_sharded").glob("*.safetensors"))) > 2


def test_dummy_weights_need_no_file_and_are_the_same_in_every_worker(tmp_path):
    folder = shutil.copytree(model_folder("qwen3_vl"), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    asked, answers = request(picture(1), "Hello", width=3, stops={"ignore_eos": True}), []
    for workers in ("epd", "e,p,d"):
        with start_engine(Setup(str(folder), workers=workers, load_format="dummy")) as engine:
            answers.append(engine.generate(asked).choices)
    whole, split = answers
    assert [len(choice.tokens) for choice in whole] == [12] * 3
    assert [choice.score for choice in split] == pytest.approx([choice.score for choice in whole], abs=1e-4)
