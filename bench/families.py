"""The same requests in Tercet and in transformers' `generate`, family by family: `python -m bench.families [NAME...]`.

Each checkpoint is random, with its family's published head, state, patch and tile sizes and experts a token, but few
and narrow layers. It is stored in bfloat16 and run in float32 on the CPU. Tercet is one worker in this process, behind
its router. A figure is the best of the runs, each with new prompts: transformers' time over Tercet's, then Tercet's.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tercet_proto import inference_pb2 as api
from tests.support.engine import start_engine
from tests.support.family_models import ASSEMBLED
from tests.support.models import random_models
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup
from tests.support.video_files import film, scenes

Sizes = dict[str, Any]
Prompt = Callable[[int], Any]
"""From a seed, what `request` takes."""


def _tokens(count: int) -> Prompt:
    return lambda seed: np.random.default_rng([count, seed]).integers(4, 500, count).tolist()


def _image(seed: int) -> bytes:
    return picture(seed, 896, 448)


def _video(seed: int) -> api.Part:
    return api.Part(video={"data": film(scenes(seed, 16, 448, 256), fps=4)})


class Case(NamedTuple):
    builder: str
    sizes: Sizes
    long_prompt: Prompt = _tokens(512)


class Work(NamedTuple):
    prompt: Prompt | None  # default: the case's long one
    output: int
    together: int = 1
    beams: int = 1


WORKS = {
    "Long prompt": Work(None, 1),
    "One stream": Work(_tokens(16), 32),
    "Batch of 8": Work(_tokens(16), 16, together=8),
    "4 beams": Work(_tokens(32), 16, beams=4),
}

_DENSE: Sizes = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
_DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
_MAMBA = _DENSE | {"hybrid_override_pattern": "M-M-M*-M-M-", "chunk_size": 128}
_MAMBA |= {"mamba_num_heads": 32, "mamba_head_dim": 80, "n_groups": 2, "ssm_state_size": 128}
_SQUARED_EXPERTS = {"hybrid_override_pattern": "MEM*EME", "hidden_size": 512, "mamba_head_dim": 64}
_SQUARED_EXPERTS |= {"n_routed_experts": 128, "num_experts_per_tok": 6}
_SQUARED_EXPERTS |= {"moe_intermediate_size": 352, "moe_shared_expert_intermediate_size": 704}
_ROPE = {"rope_type": "default", "rope_theta": 1e7}
_DELTA = _DENSE | {"head_dim": 256, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_DELTA |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
_DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DELTA |= {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}}
_EXPERTS = _DENSE | {"hidden_size": 512, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 192}
_EXPERTS |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
_AXES = {"rope_parameters": _ROPE | {"mrope_interleaved": True, "mrope_section": [24, 20, 20]}}
_TOWER = {"hidden_size": 576, "intermediate_size": 2152}
_QWEN_TOWER = _TOWER | {"depth": 6, "num_heads": 8, "patch_size": 16, "num_position_embeddings": 2304}
_QWEN_VISION = {"tower": _QWEN_TOWER, "most_pixels": 4096**2}
_SIGLIP = _TOWER | {"num_hidden_layers": 6, "num_attention_heads": 8, "patch_size": 14}
_RADIO = {"hidden_size": 640, "num_hidden_layers": 4, "num_attention_heads": 8, "patch_size": 16}
_RADIO |= {"image_size": 512, "max_img_size": 2048}

CASES = {
    "nemotron_h": Case("nemotron_h", _MAMBA),
    "nemotron_moe": Case("nemotron_moe", _MAMBA | _SQUARED_EXPERTS),
    "qwen3_5_text": Case("qwen3_5_text", _DELTA),
    "qwen3_5": Case("qwen3_5", _DELTA | _QWEN_VISION, _image),
    "qwen3_moe": Case("qwen3_moe", _EXPERTS | {"use_sliding_window": False}),
    "qwen3_vl_moe": Case("qwen3_vl_moe", _EXPERTS | _AXES | _QWEN_VISION | {"num_hidden_layers": 3}, _image),
    "qwen3_vl_video": Case("qwen3_vl", _DENSE | _AXES | _QWEN_VISION, _video),
    "nemotron_vl": Case("nemotron_vl", _MAMBA | {"tower": _RADIO, "projector": 4096}, _image),
    "vila": Case("nvila_lite", _DENSE | {"tower": _SIGLIP | {"image_size": 448}}, _image),
    "hyperclovax_seed": Case(
        "hyperclovax_seed", _DENSE | {"tower": _SIGLIP | {"image_size": 378}, "queries": 81}, _image
    ),
}


def build(case: Case, folder: Path) -> int:
    """Gives the number of parameters."""
    random_models()[case.builder](folder, **copy.deepcopy(case.sizes))
    parameters = 0
    for file in list(folder.rglob("*.safetensors")):
        weights = {name: w.bfloat16() if w.is_floating_point() else w for name, w in load_file(file).items()}
        file.unlink()
        save_file(weights, file, {"format": "pt"})
        parameters += sum(weight.numel() for weight in weights.values())
    return parameters


def by_transformers(oracle: Oracle, asked: list[api.GenerateRequest], work: Work) -> None:
    """Without the oracle's own logits processors, which are slow."""
    each = [oracle.inputs(one) for one in asked]
    inputs = each[0] | {"input_ids": torch.cat([one["input_ids"] for one in each])}
    oracle._run(inputs, num_beams=work.beams, max_new_tokens=work.output, eos_token_id=None)


def _seconds(call: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def measure(case: Case, folder: Path, runs: int) -> Iterator[tuple[float, float]]:
    """Each work's seconds in Tercet and in transformers. Drafts are off, since a random model repeats itself."""
    oracle = ASSEMBLED.get(case.builder, Oracle)(folder)
    with start_engine(Setup(str(folder), workers="epd", kv_cache_tokens=65536, drafts=False)) as engine:
        seeds = iter(range(1 << 30))
        for work in WORKS.values():
            prompt, times = work.prompt or case.long_prompt, []
            fields = {"max_tokens": work.output, "stops": {"ignore_eos": True}}
            fields |= {"width": work.beams, "n": 1} if work.beams > 1 else {}
            for _ in range(runs):
                asked = [request(prompt(next(seeds)), **fields) for _ in range(work.together)]
                times.append(
                    (_seconds(engine.generate_together, asked), _seconds(by_transformers, oracle, asked, work))
                )
            yield min(ours for ours, _ in times), min(theirs for _, theirs in times)


def main() -> None:
    parser = argparse.ArgumentParser("bench.families", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.names) - CASES.keys():
        parser.error(f"{unknown.pop()} is not one of: {', '.join(CASES)}")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    print(f"| Family | Parameters | {' | '.join(WORKS)} |\n|{'---|' * (2 + len(WORKS))}")
    for name in args.names or CASES:
        with tempfile.TemporaryDirectory() as place:
            parameters, times = build(CASES[name], Path(place)), measure(CASES[name], Path(place), args.runs)
            cells = [f"{theirs / ours:.2f}x ({1000 * ours:,.0f} ms)" for ours, theirs in times]
        print(f"| `{name}` | {parameters / 1e6:.0f} M | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
