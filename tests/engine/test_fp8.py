"""8-bit floats: in checkpoints, in the projections and in the KV cache."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet_common.errors import StartError
from tercet_core.kernels import fp8
from tercet_core.models import quantised
from tercet_core.models.family import family_of
from tercet_core.models.weights import Weights
from tests.support.engine import start_engine
from tests.support.models import model_folder
from tests.support.oracle import Oracle, oracle
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup, on_engine

FP8 = torch.float8_e4m3fn
PROMPT = np.random.default_rng(0).integers(0, 570, 300).tolist()


def by_group(**weights):
    group = {"weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


# The config, the scales' name, and the sides of a block. 64 does not divide the model's widths of 96 and 160.
LAYOUTS = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_scale_inv", (64, 64)),
    "rows": (by_group(strategy="channel"), "weight_scale", (1, 999)),
    "tensors": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", (999, 999)),
}


def save_in_fp8(place, layout):
    """The checkpoint in 8 bits, and its twin that holds the same numbers in float32."""
    config, suffix, (height, width) = LAYOUTS[layout]
    small, twin = (shutil.copytree(model_folder("llama"), place / name) for name in ("small", "twin"))
    stored = load_file(small / "model.safetensors")
    plain = {name: weight.clone() for name, weight in stored.items()}
    for name in [name for name in plain if name.endswith("proj.weight")]:
        tops, lefts = range(0, len(plain[name]), height), range(0, plain[name].shape[1], width)
        stored[name], scales = torch.empty_like(plain[name], dtype=FP8), torch.empty(len(tops), len(lefts))
        for row, column in np.ndindex(scales.shape):
            block = np.s_[tops[row] : tops[row] + height, lefts[column] : lefts[column] + width]
            scales[row, column] = scale = plain[name][block].abs().max() / 448
            stored[name][block] = (plain[name][block] / scale).to(FP8)
            plain[name][block] = stored[name][block].float() * scale
        stored[name.replace("weight", suffix)] = scales.squeeze() if layout == "tensors" else scales
        stored[name.replace("weight", "input_scale")] = torch.tensor(0.1)
    for folder, weights in ((small, stored), (twin, plain)):
        (folder / "model.safetensors").unlink()
        save_file(weights, folder / "model.safetensors")
    stated = json.loads((small / "config.json").read_text()) | {"quantization_config": config}
    (small / "config.json").write_text(json.dumps(stated))
    return small, twin


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_published_layout_gives_the_numbers_that_it_stands_for(tmp_path, layout):
    small, twin = save_in_fp8(tmp_path, layout)
    family_of(small)
    weights = Weights([small / "model.safetensors"], [], torch.float32, torch.device("cpu"))
    for name, wanted in load_file(twin / "model.safetensors").items():
        assert weights.take(name, *wanted.shape).equal(wanted)
    weights.check_all_taken("")


def test_an_fp8_checkpoint_answers_as_transformers_does_with_its_numbers(tmp_path):
    small, twin = save_in_fp8(tmp_path, "blocks")
    asked = request(PROMPT[:40], width=3)
    with start_engine(Setup(str(small), workers="pd:2")) as engine:
        Oracle(twin).check(asked, engine.generate(asked).choices)


@pytest.mark.parametrize(
    "config",
    [
        by_group(type="int"),
        by_group(num_bits=4),
        by_group(block_structure=[96, 96]),
        by_group() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ],
)
def test_other_quantisations_are_refused_by_name(config):
    with pytest.raises(StartError, match=config["quant_method"]):
        quantised.check(config)


def test_scales_that_fit_no_blocks_are_refused():
    with pytest.raises(StartError, match=r"up\.weight.*\(3, 1\)"):
        quantised.widen("up.weight", torch.zeros(128, 64, dtype=FP8), torch.ones(3, 1))


def test_a_gpu_without_fp8_is_refused_by_its_compute_capability(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(8, 9), (9, 0), (8, 6)][device.index])
    for device in ("cpu", "cuda:0", "cuda:1"):
        fp8.check_device(torch.device(device))
    with pytest.raises(StartError, match=r"cuda:2 has 8\.6"):
        fp8.check_device(torch.device("cuda:2"))


@on_engine(
    Setup("qwen3_vl", workers="e,p:2,d", kv_cache_dtype="fp8", quantization="fp8", prefill_chunk=270),
    Setup("bart", workers="epd", kv_cache_dtype="fp8", cuda_graphs=True),
)
def test_in_fp8_each_beams_tokens_score_near_their_float32_values(engine):
    exact, errors, spread = oracle(engine.model), [], []
    prompts = [(PROMPT,), (picture(1), "Hello") if exact.processor else (PROMPT[:9],)]
    asked = [request(*prompt, width=3, stops={"ignore_eos": True}, logprobs=0) for prompt in prompts]
    for each, response in zip(asked, engine.generate_together(asked), strict=True):
        for choice in response.choices:
            table = exact.logprobs(each, list(choice.tokens))
            truth = table[range(len(table)), list(choice.tokens)]
            errors.append(torch.tensor([entry.logprob for entry in choice.logprobs]) - truth)
            spread.append(truth - table.median(1).values)
    # Wrong keys or scales would make the chosen tokens no likelier than any others.
    assert 1e-4 < torch.cat(errors).abs().mean() < 0.15 * torch.cat(spread).mean()
