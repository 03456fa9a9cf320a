"""What is fetched from a hub, and what the CUDA driver is asked. Both are stand-ins here."""

import ctypes
import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from tercet.cluster import memory
from tercet.cluster.download import edition_of, fetch_model
from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tercet_core.models.family import family_of
from tests.support.models import model_folder


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Fetches a small model, to which these files have been added, and gives the folder."""

    def fetch(model, files):
        hub, local = shutil.copytree(model_folder(model), tmp_path / "hub"), tmp_path / "local"
        for name, text in files.items():
            (hub / name).parent.mkdir(exist_ok=True)
            (hub / name).write_text(text)

        def snapshot(name, revision=None, **patterns):
            listed = [str(path.relative_to(hub)) for path in hub.rglob("*") if path.is_file()]
            for file in filter_repo_objects(listed, **patterns):
                (local / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(hub / file, local / file)
            return local

        monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
        return fetch_model(Settings(model="someone/model"), print)

    return fetch


def test_the_vision_adapter_in_phis_own_folder_is_fetched(fetch):
    folder = fetch("phi4_multimodal_adapter", {"speech-lora/adapter_config.json": "{}"})
    assert [file.name for file in family_of(folder).files(folder)] == ["model.safetensors", "adapter_model.safetensors"]
    assert all(file.exists() for file in family_of(folder).files(folder))
    assert not (folder / "speech-lora").exists()


def test_named_templates_are_fetched_and_other_copies_of_the_weights_are_not(fetch):
    others = ["consolidated.safetensors", "onnx/config.json", "pytorch_model.bin"]
    folder = fetch("llama_sharded", dict.fromkeys(["additional_chat_templates/tool_use.jinja", *others], ""))
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()
    assert len(family_of(folder).files(folder)) > 2
    assert not any((folder / name).exists() for name in others)


def test_an_index_that_was_left_behind_gives_way_to_the_single_file(fetch):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    folder = fetch("llama", {"model.safetensors.index.json": json.dumps(index)})
    assert family_of(folder).files(folder) == [folder / "model.safetensors"]


def test_a_pinned_revision_is_the_one_asked_of_the_hub_and_a_folder_has_none(monkeypatch):
    asked, folder = [], model_folder("llama")

    def snapshot(name, revision, **patterns):
        asked.append(revision)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    assert fetch_model(Settings(model="someone/model", revision="v2"), print) == folder
    assert asked == ["v2"]
    with pytest.raises(StartError, match=r"--revision.*is a folder"):
        fetch_model(Settings(model=str(folder), revision="v2"), print)


def test_an_edition_changes_with_the_tokenizer_and_not_with_how_a_file_is_laid_out(tmp_path):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "copy")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, indent=7))
    assert edition_of(folder) == edition_of(model_folder("llama"))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))
    assert edition_of(folder) != edition_of(model_folder("llama"))


def _answer(pointer, value):
    pointer._obj.value = value
    return 0


def test_each_gpu_tells_its_free_memory_and_keeps_no_context(monkeypatch, capsys):
    free, retained, current = {70: 80 << 30, 72: 5 << 30}, [], []

    def retain(context, gpu):
        if gpu.value not in free:
            return 46  # another process has it to itself
        retained.append(gpu.value)
        return _answer(context, gpu.value)

    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: _answer(count, 3),
        cuDeviceGet=lambda gpu, number: _answer(gpu, 70 + number),
        cuDevicePrimaryCtxRetain=retain,
        cuCtxSetCurrent=lambda context: current.append(context.value),
        cuMemGetInfo_v2=lambda left, total: _answer(left, free[current[-1]]),
        cuDevicePrimaryCtxRelease_v2=lambda gpu: retained.remove(gpu.value),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    memory._ask_the_driver()
    assert capsys.readouterr().out.split() == [str(80 << 30), "0", str(5 << 30)]
    assert not retained


@pytest.mark.parametrize(("error", "is_named"), [(100, False), (803, True)])
def test_a_broken_driver_is_named_and_one_without_gpus_is_not(monkeypatch, capsys, error, is_named):
    driver = SimpleNamespace(cuInit=lambda flags: error, cuGetErrorName=lambda _, name: _answer(name, b"MISMATCH"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    memory._ask_the_driver()
    out, err = capsys.readouterr()
    assert not out
    assert ("803 MISMATCH" in err) == bool(err) == is_named
