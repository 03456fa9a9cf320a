"""The twins, NAME_published: a small random checkpoint's weights in the layout of its publisher's checkpoints.

Each names the checkpoint that it follows.
"""

import json
import re
import shutil
from functools import partial

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.models import model_folder

_ADAPTER = {"r": 4, "lora_alpha": 8}


class _Copy:
    """A checkpoint, to be changed inside `with`. Its processor's files are split up, as before transformers 5."""

    def __init__(self, name, folder):
        self.folder = shutil.copytree(model_folder(name), folder, dirs_exist_ok=True)
        self.config = json.loads((folder / "config.json").read_bytes())
        self.processor = json.loads((folder / "processor_config.json").read_bytes())
        self.images = self.processor.pop("image_processor") | {"processor_class": self.processor["processor_class"]}
        for part in ("video_processor", "audio_processor", "feature_extractor"):
            self.processor.pop(part, None)
        self.weights = load_file(folder / "model.safetensors")

    def rename(self, prefixes):
        def renamed(name):
            old = next((old for old in prefixes if name.startswith(old)), None)
            return prefixes[old] + name.removeprefix(old) if old else name

        self.weights = {renamed(name): weight for name, weight in self.weights.items()}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        template = self.folder / "chat_template.jinja"
        files = {
            "config": self.config,
            "processor_config": self.processor,
            "preprocessor_config": self.images,
            "chat_template": {"chat_template": template.read_text()},
        }
        for path in (template, self.folder / "model.safetensors", self.folder / "processor_config.json"):
            path.unlink()
        for name, content in files.items():
            if content:
                (self.folder / f"{name}.json").write_text(json.dumps(content))
        save_file(self.weights, self.folder / "model.safetensors", {"format": "pt"})


def _old_rope(config, **scaling):
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling or None}
    return rope


def _old_pixel_limits(images):
    size = images.pop("size")
    images |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}


def _published_qwen_vl(name, folder):
    """Qwen/Qwen2-VL-2B-Instruct and Qwen/Qwen2.5-VL-7B-Instruct."""
    with _Copy(name, folder) as copy:
        copy.rename({"model.visual.": "visual.", "model.language_model.": "model."})
        copy.config = copy.config.pop("text_config") | copy.config
        _old_rope(copy.config, type="mrope", mrope_section=[2, 3, 3])
        tower = copy.config["vision_config"]
        tower |= {"in_chans": tower.pop("in_channels"), "spatial_patch_size": tower["patch_size"]}
        del copy.config["layer_types"], tower["model_type"]
        tower.pop("rope_parameters", None)
        _old_pixel_limits(copy.images)
        copy.processor = None


def _as_llava(copy, tower):
    prefixes = {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
    copy.rename(prefixes | {"model.vision_tower.": tower, "model.": ""})


def _published_llava_next(folder):
    """llava-hf/llava-v1.6-mistral-7b-hf, with the buffers that older saves of CLIP and Llama hold."""
    with _Copy("llava_next", folder) as copy:
        _as_llava(copy, "vision_tower.vision_model.")
        _old_rope(copy.config["text_config"])
        copy.weights["vision_tower.vision_model.embeddings.position_ids"] = torch.arange(17)[None]
        copy.weights["language_model.model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        copy.processor = None


def _published_gemma3(folder):
    """google/gemma-3-4b-it."""
    with _Copy("gemma3", folder) as copy:
        _as_llava(copy, "vision_tower.vision_model.")
        text = copy.config["text_config"]
        del text["rope_parameters"], text["layer_types"], copy.config["tie_word_embeddings"]
        text |= {"rope_theta": 5e3, "rope_local_base_freq": 100.0, "sliding_window_pattern": 2}
        text["rope_scaling"] = {"factor": 4.0, "rope_type": "linear"}


def _published_mistral3(folder):
    """mistralai/Mistral-Small-3.1-24B-Instruct-2503, whose config does not say that its head is its own."""
    with _Copy("mistral3", folder) as copy:
        _as_llava(copy, "vision_tower.")
        _old_rope(copy.config["text_config"])
        copy.config["vision_config"]["rope_theta"] = copy.config["vision_config"].pop("rope_parameters")["rope_theta"]
        del copy.config["tie_word_embeddings"], copy.config["text_config"]["tie_word_embeddings"]


def _adapters(weights):
    """Takes a random adapter out of each projection of the language model. Gives its name and the two factors."""
    random = torch.Generator().manual_seed(1)
    for name in sorted(name for name in weights if re.match(r"model\.layers\..*_proj\.weight", name)):
        rank, (outputs, inputs) = _ADAPTER["r"], weights[name].shape
        up, down = (0.1 * torch.randn(shape, generator=random) for shape in ((outputs, rank), (rank, inputs)))
        weights[name] -= _ADAPTER["lora_alpha"] / rank * up @ down
        yield name.removesuffix(".weight"), {"lora_A": down, "lora_B": up}


def _published_phi4_multimodal(folder):
    """microsoft/Phi-4-multimodal-instruct. That has no vision_config, and so a tower of 400M weights."""
    with _Copy("phi4_multimodal", folder) as copy:
        images = "model.embed_tokens_extend.image_embed."
        names = {"img_projection_up": "img_projection.0", "img_projection_down": "img_projection.2"}
        names |= {"global_img_feature_extensor": "glb_GN", "sub_img_feature_extensor": "sub_GN"}
        copy.rename({images + new: images + old for new, old in names.items()})
        for name, factors in _adapters(copy.weights):
            copy.weights[f"{name}.base_layer.weight"] = copy.weights.pop(f"{name}.weight")
            for part, factor in factors.items():
                copy.weights |= {f"{name}.{part}.vision.weight": factor, f"{name}.{part}.speech.weight": -factor}
        config = copy.config
        factors = {name: config["rope_parameters"][name] for name in ("long_factor", "short_factor")}
        _old_rope(config, type="longrope", **factors)
        del config["audio_config"]
        config |= {
            "architectures": ["Phi4MMForCausalLM"],
            "model_type": "phi4mm",
            "auto_map": {"AutoConfig": "configuration_phi4mm.Phi4MMConfig", "AutoTokenizer": "Xenova/gpt-4o"},
            "embd_layer": {"embedding_cls": "image_audio", "image_embd_layer": {"crop_size": 64}},
            "partial_rotary_factor": 0.75,
            "vision_lora": _ADAPTER,
            "speech_lora": _ADAPTER,
        }
        copy.processor = _carry_code(folder, "configuration_phi4mm", "processing_phi4mm.Phi4MMProcessor")
        copy.images |= copy.processor | {"image_processor_type": "Phi4MMImageProcessor", "audio_compression_rate": 8}
        del copy.images["size"], copy.images["patch_size"]


def _phi4_multimodal_adapter(folder):
    """As transformers' conversion leaves it: the adapter in a folder of its own."""
    with _Copy("phi4_multimodal", folder) as copy:
        adapter = {f"{name}.{part}.weight": w for name, parts in _adapters(copy.weights) for part, w in parts.items()}
        (folder / "vision-lora").mkdir()
        save_file(adapter, folder / "vision-lora" / "adapter_model.safetensors")
        (folder / "vision-lora" / "adapter_config.json").write_text(json.dumps(_ADAPTER))


def _published_hyperclovax_vision(folder):
    """naver-hyperclovax/HyperCLOVAX-SEED-Think-32B."""
    with _Copy("hyperclovax_vision", folder) as copy:
        prefixes = {"model.language_model.": "model.language_model.model.", "model.projector.": "model.mm_projector."}
        copy.rename(prefixes | {"lm_head.": "model.language_model.lm_head."})
        config = copy.config
        _old_rope(config["text_config"])
        config["vision_config"]["model_type"] = "qwen2_5_vl"
        del config["vision_config"]["rope_parameters"], config["tie_word_embeddings"]
        del config["text_config"]["use_post_norm"]
        config |= {
            "architectures": ["HCXVisionV2ForCausalLM"],
            "model_type": "vlm",
            "auto_map": {"AutoConfig": "configuration_vlm.HCXVisionConfig"},
            "img_start_id": config.pop("image_token_id"),
        }
        copy.processor = _carry_code(folder, "configuration_vlm", "processing_vlm.HCXVisionV2Processor")
        copy.images |= copy.processor
        _old_pixel_limits(copy.images)


def _published_qwen3_moe(folder):
    """Qwen/Qwen3-30B-A3B, with three weights for each expert, which is how transformers saves a new model."""
    source = hf.AutoModelForCausalLM.from_pretrained(model_folder("qwen3_moe"))
    model = hf.AutoModelForCausalLM.from_config(source.config)
    model.load_state_dict(source.state_dict())
    shutil.copytree(model_folder("qwen3_moe"), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    model.save_pretrained(folder)
    assert "model.layers.1.mlp.experts.11.up_proj.weight" in load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    config["num_experts"] = config.pop("num_local_experts", config.get("num_experts"))
    _old_rope(config)
    (folder / "config.json").write_text(json.dumps(config))


def _published_qwen3_vl_moe(folder):
    """Qwen/Qwen3-VL-30B-A3B-Instruct, whose experts are stacked with their inputs first."""
    with _Copy("qwen3_vl_moe", folder) as copy:
        assert copy.weights["model.language_model.layers.0.mlp.experts.down_proj"].shape == (12, 96, 48)
        copy.weights |= {name: weight.mT.contiguous() for name, weight in copy.weights.items() if ".experts." in name}
        text = copy.config["text_config"]
        text |= {"num_experts": text.pop("num_local_experts", text.get("num_experts")), "norm_topk_prob": True}
        _old_rope(text, rope_type="default", mrope_interleaved=True, mrope_section=[6, 5, 5])
        copy.processor = None


def _carry_code(folder, configuration, processor):
    """Modules that nothing may run. Gives the processor's config that points to one."""
    module, name = processor.split(".")
    for each in (configuration, module):
        (folder / f"{each}.py").write_text("raise SystemExit('Code from the checkpoint was run.')\n")
    return {"processor_class": name, "auto_map": {"AutoProcessor": processor}}


RANDOM_MODELS = {
    "qwen2_vl_published": partial(_published_qwen_vl, "qwen2_vl"),
    "qwen2_5_vl_published": partial(_published_qwen_vl, "qwen2_5_vl"),
    "llava_next_published": _published_llava_next,
    "gemma3_published": _published_gemma3,
    "mistral3_published": _published_mistral3,
    "phi4_multimodal_adapter": _phi4_multimodal_adapter,
    "phi4_multimodal_published": _published_phi4_multimodal,
    "hyperclovax_vision_published": _published_hyperclovax_vision,
    "qwen3_moe_published": _published_qwen3_moe,
    "qwen3_vl_moe_published": _published_qwen3_vl_moe,
}
