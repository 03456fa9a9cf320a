"""Small random checkpoints of the families beyond Llama, as transformers names their parts today.

`reference(name)` is the oracle for a small random checkpoint from any of these files, in any layout.
"""

import functools
import json
import re

import torch
import transformers as hf

from tests.support import hyperclovax_seed_models, nemotron_vl_models, vila_models
from tests.support.models import _PIXELS, _qwen3_vl, _save, _text, _tokenizer, model_folder
from tests.support.oracle import oracle

WINDOW = 24
SHORT_CONTEXT = 64
"""Of "phi3". Longer sequences take long-rope's other frequencies."""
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
ASSEMBLED = (
    dict.fromkeys(vila_models.RANDOM_MODELS, vila_models.Vila)
    | dict.fromkeys(hyperclovax_seed_models.RANDOM_MODELS, hyperclovax_seed_models.HyperClovaXSeed)
    | dict.fromkeys(nemotron_vl_models.RANDOM_MODELS, nemotron_vl_models.NemotronVL)
)


@functools.cache
def reference(name):
    if name in ASSEMBLED:
        return ASSEMBLED[name](model_folder(name))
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


def _long_rope(short_context):
    rope = {"rope_type": "longrope", "rope_theta": 1e3, "partial_rotary_factor": 0.75}
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0]}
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


_partial = functools.partial
_QWEN2_TOWER = {"depth": 2, "embed_dim": 32, "hidden_size": 96, "mlp_ratio": 2, "num_heads": 2, "patch_size": 8}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48}  # so gate_up_proj is square
_SOME_DENSE = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], **_QWEN_WINDOWS}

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
    "hyperclovax": _partial(_language_model, "hyperclovax", use_post_norm=True, **_CLOVA),
    "qwen3_moe": _partial(_language_model, "qwen3_moe", **_EXPERTS, **_SOME_DENSE),
    "qwen3_vl_moe": _partial(_qwen3_vl, prefix="Qwen3VLMoe", **_EXPERTS),
    "qwen2_vl": _partial(_qwen_vl, "Qwen2VL", _QWEN2_TOWER, True),
    "qwen2_5_vl": _partial(_qwen_vl, "Qwen2_5_VL", _QWEN25_TOWER | {"out_hidden_size": 96}, False),
    "llava_next": _llava_next,
    "gemma3": _gemma3,
    "mistral3": _mistral3,
    "mistral3_gelu": _partial(_mistral3, activation="gelu"),
    "phi4_multimodal": _phi4_multimodal,
    "hyperclovax_vision": _hyperclovax_vision,
}
