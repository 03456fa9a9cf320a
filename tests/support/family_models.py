"""Small random checkpoints of the families beyond Llama, as transformers names their parts today.

A vision family has a twin, NAME_published: the same weights in the layout of its publisher's checkpoints. Each twin
names the checkpoint that it follows. `reference(name)` is the oracle for either.
"""

import functools
import json
import re
import shutil

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.models import _PIXELS, _save, _text, _tokenizer, model_folder
from tests.support.oracle import oracle

WINDOW = 24
SHORT_CONTEXT = 64
"""Of "phi3". Longer sequences take long-rope's other frequencies."""
_ADAPTER = {"r": 4, "lora_alpha": 8}
_TOWER = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 3, "num_attention_heads": 2}
_QWEN_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_QWEN25_TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_heads": 2,
    "patch_size": 8,
    "window_size": 32,
    "fullatt_block_indexes": [1],
}
_GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 12,  # less than an image
    "query_pre_attn_scalar": 90,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e3},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_CLOVA = {"embedding_multiplier": 2.0, "logits_scaling": 0.8, "residual_multiplier": 0.7, "attention_multiplier": 0.3}


def reference(name):
    name = re.sub("_(published|adapter)$", "", name)
    return _phi4_multimodal_oracle() if name == "phi4_multimodal" else oracle(name)


@functools.cache
def _phi4_multimodal_oracle():
    """transformers lists this model as one for text, does not load its chat template, and has two faults in it."""
    hf.AutoModelForImageTextToText.register(hf.Phi4MultimodalConfig, hf.Phi4MultimodalForCausalLM, exist_ok=True)
    found = oracle("phi4_multimodal")
    found.processor.chat_template = found.tokenizer.chat_template
    # It marks SigLIP's attention as causal, which takes effect on an image without padding.
    for layer in found.model.model.embed_tokens_extend.image_embed.img_processor.encoder.layers:
        layer.self_attn.is_causal = False
    expand = found.model._expand_inputs_for_generation

    def expand_whole_prompts(expand_size=1, **inputs):
        """For beams it repeats each image in place, so that with two images the first beam sees the first twice."""
        images = {name: inputs.pop(name) for name in list(inputs) if name.startswith("image_")}
        ids, rest = expand(expand_size=expand_size, **inputs)
        return ids, rest | {name: torch.cat([value] * expand_size) for name, value in images.items()}

    found.model._expand_inputs_for_generation = expand_whole_prompts
    return found


def _write(model, tokenizer, folder):
    _save(model, tokenizer, folder, save_original_format=False)


def _language_model(kind, folder, **changes):
    tokenizer = _tokenizer()
    config = hf.AutoConfig.for_model(kind, **_text(tokenizer, **json.loads(json.dumps(changes))))
    _write(hf.AutoModelForCausalLM.from_config(config), tokenizer, folder)


def _long_rope(short_context, short_factor=(1.0, 1.1, 1.2, 1.3, 1.4, 1.5)):
    rope = {"rope_type": "longrope", "rope_theta": 1e3, "partial_rotary_factor": 0.75}
    factors = {"short_factor": list(short_factor), "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0]}
    return {"original_max_position_embeddings": short_context, "rope_parameters": rope | factors}


def _qwen_images():
    """An image is an embedding for each 16 x 16 pixels, 4 to 64 in all."""
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 32**2, "longest_edge": 128**2}, patch_size=8, **_PIXELS)
    return images, hf.Qwen2VLVideoProcessor(patch_size=8, **_PIXELS)


def _qwen_vl(prefix, tower, tied, folder):
    tokenizer = _tokenizer(*_QWEN_TOKENS.values(), image="<|vision_start|><|image_pad|><|vision_end|>")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = getattr(hf, f"{prefix}Config")(
        text_config=_text(tokenizer, rope_parameters=rope, **_QWEN_WINDOWS),
        vision_config=dict(tower),
        tie_word_embeddings=tied,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in _QWEN_TOKENS.items()},
    )
    _write(getattr(hf, f"{prefix}ForConditionalGeneration")(config), tokenizer, folder)
    images, videos = _qwen_images()
    processor = getattr(hf, f"{prefix}Processor")(images, tokenizer, videos, chat_template=tokenizer.chat_template)
    processor.save_pretrained(folder)


def _llava_next(folder):
    """An image is an overview and two to four tiles, of 16 embeddings each."""
    tokenizer, grids = _tokenizer("<image>", image="<image>"), [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]
    config = hf.LlavaNextConfig(
        text_config=_text(tokenizer, model_type="mistral", sliding_window=WINDOW),
        vision_config=_TOWER | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=grids,
    )
    _write(hf.LlavaNextForConditionalGeneration(config), tokenizer, folder)
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}, "image_grid_pinpoints": grids}
    images = hf.LlavaNextImageProcessor(**sizes, **_PIXELS)
    processor = hf.LlavaNextProcessor(images, tokenizer, 8, "default", tokenizer.chat_template, "<image>", 1)
    processor.save_pretrained(folder)


def _gemma3(folder):
    """An image is 16 embeddings."""
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _named(_tokenizer(*names.values(), image=names["boi_token"]), names)
    config = hf.Gemma3Config(
        text_config=_text(tokenizer, **json.loads(json.dumps(_GEMMA))),
        vision_config=_TOWER | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{key}_index": tokenizer.convert_tokens_to_ids(token) for key, token in names.items()},
    )
    _write(hf.Gemma3ForConditionalGeneration(config), tokenizer, folder)
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}, **_PIXELS)
    hf.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=16).save_pretrained(folder)


def _named(tokenizer, names):
    usual = {name: getattr(tokenizer, name) for name in ("eos_token", "pad_token", "chat_template")}
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=names, **usual)


def _mistral3(folder, activation="silu"):
    """An image is an embedding for each 16 x 16 pixels, at most 6 along a side."""
    tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]", image="[IMG]")
    config = hf.Mistral3Config(
        text_config=_text(tokenizer, model_type="mistral", sliding_window=None, head_dim=32),
        vision_config=_TOWER | {"model_type": "pixtral", "image_size": 96, "patch_size": 8, "hidden_act": activation},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    _write(hf.Mistral3ForConditionalGeneration(config), tokenizer, folder)
    images = hf.PixtralImageProcessor(size={"longest_edge": 96}, patch_size=8, **_PIXELS)
    hf.PixtralProcessor(images, tokenizer, 8, 2, tokenizer.chat_template).save_pretrained(folder)


def _phi4_multimodal(folder):
    """With its adapter merged. transformers' processor counts on tiles of 32 x 32 patches, so an image is some 500 to
    800 embeddings: a prompt with one is short for long-rope, and one with two is long."""
    names = {"image_token": "<|endoftext10|>", "audio_token": "<|endoftext11|>"}
    tokenizer = _named(_tokenizer(*names.values(), image=names["image_token"]), names)
    tower = _TOWER | {"hidden_size": 16, "image_size": 64, "crop_size": 64, "patch_size": 2}
    ears = dict.fromkeys(("hidden_size", "ext_pw_out_channel", "depthwise_separable_out_channel"), 16)
    config = hf.Phi4MultimodalConfig(
        **_text(tokenizer, tie_word_embeddings=True, sliding_window=4096, **_long_rope(900)),
        vision_config=tower | {"image_token_id": tokenizer.image_token_id},
        audio_config=ears | {"intermediate_size": 16, "num_blocks": 1, "nemo_conv_channels": 16},
    )
    _write(hf.Phi4MultimodalForCausalLM(config), tokenizer, folder)
    images = hf.Phi4MultimodalImageProcessor(size={"height": 64, "width": 64}, patch_size=2, dynamic_hd=2, **_PIXELS)
    sounds = hf.Phi4MultimodalFeatureExtractor()
    hf.Phi4MultimodalProcessor(images, sounds, tokenizer, chat_template=tokenizer.chat_template).save_pretrained(folder)


def _hyperclovax_vision(folder):
    tokenizer = _tokenizer(*_QWEN_TOKENS.values(), image="<|vision_start|><|image_pad|><|vision_end|>")
    config = hf.HyperCLOVAXVisionV2Config(
        text_config=_text(tokenizer, model_type="hyperclovax", use_post_norm=False, **_CLOVA),
        vision_config=_QWEN25_TOWER | {"model_type": "qwen2_5_vl_vision", "out_hidden_size": 40},
        image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
        video_token_id=tokenizer.convert_tokens_to_ids("<|video_pad|>"),
        tie_word_embeddings=False,
    )
    _write(hf.HyperCLOVAXVisionV2ForConditionalGeneration(config), tokenizer, folder)
    images, videos = _qwen_images()
    hf.HyperCLOVAXVisionV2Processor(images, tokenizer, videos, tokenizer.chat_template).save_pretrained(folder)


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


def _carry_code(folder, configuration, processor):
    """Modules that nothing may run. Gives the processor's config that points to one."""
    module, name = processor.split(".")
    for each in (configuration, module):
        (folder / f"{each}.py").write_text("raise SystemExit('Code from the checkpoint was run.')\n")
    return {"processor_class": name, "auto_map": {"AutoProcessor": processor}}


_partial = functools.partial
_QWEN2_TOWER = {"depth": 2, "embed_dim": 32, "hidden_size": 96, "mlp_ratio": 2, "num_heads": 2, "patch_size": 8}
_LONG_ONLY = _long_rope(SHORT_CONTEXT, _long_rope(0)["rope_parameters"]["long_factor"])

RANDOM_MODELS = {
    "qwen2": _partial(_language_model, "qwen2", tie_word_embeddings=True, **_QWEN_WINDOWS),
    "qwen3_windows": _partial(_language_model, "qwen3", **_QWEN_WINDOWS),
    "mistral": _partial(_language_model, "mistral", sliding_window=WINDOW),
    "ministral": _partial(
        _language_model, "ministral", sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"]
    ),
    "gemma3_text": _partial(_language_model, "gemma3_text", **_GEMMA),
    "phi3_windows": _partial(_language_model, "phi3", sliding_window=WINDOW),
    "phi3": _partial(_language_model, "phi3", **_long_rope(SHORT_CONTEXT)),
    "phi3_always_long": _partial(_language_model, "phi3", **_LONG_ONLY),
    "hyperclovax": _partial(_language_model, "hyperclovax", use_post_norm=True, **_CLOVA),
    "qwen2_vl": _partial(_qwen_vl, "Qwen2VL", _QWEN2_TOWER, True),
    "qwen2_vl_published": _partial(_published_qwen_vl, "qwen2_vl"),
    "qwen2_5_vl": _partial(_qwen_vl, "Qwen2_5_VL", _QWEN25_TOWER | {"out_hidden_size": 96}, False),
    "qwen2_5_vl_published": _partial(_published_qwen_vl, "qwen2_5_vl"),
    "llava_next": _llava_next,
    "llava_next_published": _published_llava_next,
    "gemma3": _gemma3,
    "gemma3_published": _published_gemma3,
    "mistral3": _mistral3,
    "mistral3_gelu": _partial(_mistral3, activation="gelu"),
    "mistral3_published": _published_mistral3,
    "phi4_multimodal": _phi4_multimodal,
    "phi4_multimodal_adapter": _phi4_multimodal_adapter,
    "phi4_multimodal_published": _published_phi4_multimodal,
    "hyperclovax_vision": _hyperclovax_vision,
    "hyperclovax_vision_published": _published_hyperclovax_vision,
}
