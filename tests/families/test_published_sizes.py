"""Published configs at their real sizes, on the meta device: they call for the weights that transformers has."""

import json
import shutil

import pytest
import torch
import transformers as hf
from PIL import Image

from tercet_common.settings import Settings
from tercet_common.vocabulary import Vocabulary
from tercet_core import card
from tercet_core.models.family import family_of
from tercet_core.models.weights import Weights
from tests.support.models import model_folder

_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_GRIDS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_QWEN = {
    "image_token_id": 151655,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "num_hidden_layers": 28,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "rope_theta": 1e6,
    "sliding_window": 32768,
    "use_sliding_window": False,
    "vocab_size": 151936,
}
_QWEN_PATCHES = {"in_chans": 3, "patch_size": 14, "spatial_merge_size": 2, "spatial_patch_size": 14}
_QWEN_FILES = {
    "preprocessor_config": _CLIP
    | {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "temporal_patch_size": 2, "merge_size": 2}
    | {"image_processor_type": "Qwen2VLImageProcessor"},
    "generation_config": {"eos_token_id": [151645, 151643], "do_sample": True, "temperature": 1e-6, "top_k": 1},
}
_MISTRAL = {"model_type": "mistral", "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "sliding_window": None}

# By the small twin that lends its tokenizer: the files, and the embeddings of a 640 x 480 image.
PUBLISHED = {
    "qwen2_vl": (
        _QWEN_FILES,
        _QWEN
        | {"architectures": ["Qwen2VLForConditionalGeneration"], "model_type": "qwen2_vl", "tie_word_embeddings": True}
        | {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
        | {"vision_config": _QWEN_PATCHES | {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "hidden_size": 1536}},
        17 * 23,
    ),
    "qwen2_5_vl": (
        _QWEN_FILES,
        _QWEN
        | {"architectures": ["Qwen2_5_VLForConditionalGeneration"], "model_type": "qwen2_5_vl"}
        | {"max_position_embeddings": 128000, "vocab_size": 152064, "tie_word_embeddings": False}
        | {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
        | {"vision_config": _QWEN_PATCHES | {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}},
        17 * 23,
    ),
    "qwen3_vl_moe": (
        _QWEN_FILES
        | {
            "preprocessor_config": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "patch_size": 16, "merge_size": 2}
            | {"size": {"longest_edge": 16777216, "shortest_edge": 65536}}
            | {"image_processor_type": "Qwen2VLImageProcessorFast"}
        },
        {
            "architectures": ["Qwen3VLMoeForConditionalGeneration"],
            "model_type": "qwen3_vl_moe",
            "image_token_id": 151655,
            "text_config": {"model_type": "qwen3_vl_moe_text", "hidden_size": 2048, "intermediate_size": 6144}
            | {"head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4, "num_hidden_layers": 48}
            | {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
            | {"decoder_sparse_step": 1, "mlp_only_layers": [], "vocab_size": 151936, "rope_theta": 5000000}
            | {"rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}},
            "tie_word_embeddings": False,
            "vision_config": {"model_type": "qwen3_vl_moe", "depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
            | {"num_heads": 16, "num_position_embeddings": 2304, "out_hidden_size": 2048, "patch_size": 16}
            | {"deepstack_visual_indexes": [8, 16, 24]},
        },
        15 * 20,
    ),
    "llava_next": (
        {
            "preprocessor_config": _CLIP
            | {"aspect_ratio_setting": "anyres", "crop_size": {"height": 336, "width": 336}, "do_pad": True}
            | {"image_grid_pinpoints": _GRIDS, "size": {"shortest_edge": 336}}
            | {"image_processor_type": "LlavaNextImageProcessor"},
            "generation_config": {"_from_model_config": True, "bos_token_id": 1, "eos_token_id": 2},
        },
        {
            "architectures": ["LlavaNextForConditionalGeneration"],
            "model_type": "llava_next",
            "ignore_index": -100,
            "image_grid_pinpoints": _GRIDS,
            "image_token_index": 32000,
            "text_config": _MISTRAL
            | {"intermediate_size": 14336, "max_position_embeddings": 32768}
            | {"rope_theta": 1e6, "vocab_size": 32064},
            "use_image_newline_parameter": True,
            "vision_config": {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096}
            | {"image_size": 336, "patch_size": 14, "num_attention_heads": 16, "num_hidden_layers": 24}
            | {"projection_dim": 768, "vocab_size": 32000},
            "vocab_size": 32064,
        },
        24 * 24 + 36 * 49,
    ),
    "gemma3": (
        {
            "preprocessor_config": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 2}
            | {"do_convert_rgb": None, "do_pan_and_scan": None, "pan_and_scan_max_num_crops": None}
            | {"image_seq_length": 256, "size": {"height": 896, "width": 896}}
            | {"image_processor_type": "Gemma3ImageProcessor"},
            "processor_config": {"image_seq_length": 256, "processor_class": "Gemma3Processor"},
            "generation_config": {"cache_implementation": "hybrid", "do_sample": True, "eos_token_id": [1, 106]},
        },
        {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "boi_token_index": 255999,
            "eoi_token_index": 256000,
            "eos_token_id": [1, 106],
            "image_token_index": 262144,
            "mm_tokens_per_image": 256,
            "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
            | {"num_hidden_layers": 34, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024},
            "vision_config": {"model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304}
            | {"image_size": 896, "patch_size": 14, "num_attention_heads": 16, "num_hidden_layers": 27}
            | {"vision_use_head": False},
        },
        256,
    ),
    "mistral3": (
        {
            "preprocessor_config": _CLIP
            | {"crop_size": None, "data_format": "channels_first", "default_to_square": True, "device": None}
            | {"patch_size": 14, "size": {"longest_edge": 1540}, "image_processor_type": "PixtralImageProcessorFast"},
            "processor_config": {"patch_size": 14, "spatial_merge_size": 2, "processor_class": "PixtralProcessor"},
            "generation_config": {"bos_token_id": 1, "eos_token_id": 2},
        },
        {
            "architectures": ["Mistral3ForConditionalGeneration"],
            "model_type": "mistral3",
            "image_token_index": 10,
            "multimodal_projector_bias": False,
            "spatial_merge_size": 2,
            "text_config": _MISTRAL
            | {"head_dim": 128, "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40}
            | {"max_position_embeddings": 131072, "rope_theta": 1e9, "vocab_size": 131072},
            "vision_config": {"model_type": "pixtral", "head_dim": 64, "hidden_act": "silu", "hidden_size": 1024}
            | {"image_size": 1540, "patch_size": 14, "intermediate_size": 4096, "rope_theta": 1e4},
            "vision_feature_layer": -1,
        },
        18 * 23,
    ),
    "phi4_multimodal": (
        {
            "preprocessor_config": {"image_processor_type": "Phi4MMImageProcessor", "dynamic_hd": 36}
            | {"audio_compression_rate": 8, "feature_extractor_type": "Phi4MMAudioFeatureExtractor"},
            "generation_config": {"_from_model_config": True, "eos_token_id": [200020, 199999]},
        },
        {
            "architectures": ["Phi4MMForCausalLM"],
            "model_type": "phi4mm",
            "_attn_implementation": "flash_attention_2",
            "audio_processor": {"config": {"attention_dim": 1024}, "name": "cascades"},
            "embd_layer": {"embedding_cls": "image_audio", "image_embd_layer": {"crop_size": 448}},
            "eos_token_id": 199999,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "max_position_embeddings": 131072,
            "num_attention_heads": 24,
            "num_key_value_heads": 8,
            "original_max_position_embeddings": 4096,
            "partial_rotary_factor": 0.75,
            "rope_scaling": {"type": "longrope", "long_factor": [1, *[2.5] * 47], "short_factor": [1.0] * 48},
            "rope_theta": 1e4,
            "sliding_window": 262144,
            "tie_word_embeddings": True,
            "vocab_size": 200064,
        },
        24 * 33 + 1 + 16 * 17,
    ),
}
_NEVER_RUN = ("audio_embed.", "post_layernorm.", ".head.", "vision_tower.encoder.layers.23.", "encoder.layers.26.")


def load(name, files, folder, monkeypatch):
    """A small checkpoint with these files in place of its own. Gives the shapes of the weights taken too."""
    shutil.copytree(model_folder(name), folder, dirs_exist_ok=True)
    for file, content in files.items():
        (folder / f"{file}.json").write_text(json.dumps(content))
    family, weights = family_of(folder), Weights([], (), torch.float32, torch.device("meta"))
    processor, taken, read = family.processor(folder), {}, Weights._read
    monkeypatch.setattr(Weights, "_read", lambda own, name, shape: taken.setdefault(name, read(own, name, shape)))
    tower = family.tower(weights, processor)
    family.decoder(weights)
    monkeypatch.setattr(type(family), "placeholders", lambda family, processor, count: "\0" * count)
    return family, processor, tower, {name: tuple(weight.shape) for name, weight in taken.items()}


def encode(family, processor, tower, size):
    """How many embeddings an image has. Its text must have as many places for them."""
    picture = family.prepare(processor, Image.new("RGB", size), False, {})
    with pytest.raises(StopIteration) as end:
        run = tower([picture])
        while True:
            next(run)
    places = picture.text.count("\0") + picture.text.count("<image_soft_token>")
    assert end.value.value.shape == (places, family.planes, family.text.hidden_size)
    return places


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_calls_for_transformers_weights_and_encodes_an_image(name, tmp_path, monkeypatch):
    files, config, embeddings = PUBLISHED[name]
    family, processor, tower, taken = load(f"{name}_published", files | {"config": config}, tmp_path, monkeypatch)
    family.config._attn_implementation = "eager"
    with torch.device("meta"):
        model = getattr(hf, type(family).architectures[0])(family.config)
    theirs = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    assert taken.items() <= theirs.items()
    assert not [name for name in theirs.keys() - taken.keys() if not any(part in name for part in _NEVER_RUN)]

    assert encode(family, processor, tower, (640, 480)) == embeddings

    vocabulary = Vocabulary(processor.tokenizer.backend_tokenizer)
    facts = card.model_facts(Settings(model=name), tmp_path, family, vocabulary, None)
    ends = files["generation_config"]["eos_token_id"]
    assert facts.eos_tokens == (ends if isinstance(ends, list) else [ends])


_SO400M = {"model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 14}
_SO400M |= {"num_attention_heads": 16, "num_hidden_layers": 27}
_VILA = {"architectures": ["LlavaLlamaModel"], "model_type": "llava_llama", "llm_cfg": {}, "s2": False}
_VILA |= {"mm_vision_select_feature": "cls_patch", "mm_vision_select_layer": -2}
# Configs that transformers 4 wrote inside others hold its generation settings too.
_NESTED = {"max_length": 20, "top_k": 50, "id2label": {"0": "LABEL_0"}, "pruned_heads": {}, "torch_dtype": "bfloat16"}

# By the small model that lends its tokenizer: the files, an image's size, its embeddings, and a weight's shape.
ASSEMBLED = {
    "vila": (  # VILA1.5-3b
        {
            "config": _VILA | {"image_aspect_ratio": "resize", "s2_scales": "336,672,1008"},
            "llm/config": {"model_type": "llama", "hidden_size": 2560, "intermediate_size": 6912, "bos_token_id": 1}
            | {"num_attention_heads": 20, "num_key_value_heads": 20, "num_hidden_layers": 32, "vocab_size": 32000},
            "vision_tower/config": _SO400M | {"image_size": 384},
        },
        (640, 480),
        14 * 14 + 1,
        {"projector.2.weight": (2560, 4 * 1152)},
    ),
    "nvila": (  # NVILA-8B
        {
            "config": _VILA
            | {"dynamic_s2": True, "image_aspect_ratio": "dynamic_s2", "s2_scales": "448,896,1344"}
            | {"s2_resize_output_to_scale_idx": -1, "chat_template": None},
            "llm/config": {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 151648}
            | {"num_attention_heads": 28, "num_key_value_heads": 4, "num_hidden_layers": 28, "bos_token_id": 151643}
            | {"sliding_window": None, "use_sliding_window": False, "max_window_layers": 28},
            "vision_tower/config": _SO400M | {"image_size": 448},
        },
        (640, 480),
        3 * 4 * 256 + 1,
        {"projector.2.weight": (3584, 4 * 3456)},
    ),
    "hyperclovax_seed": (  # HyperCLOVAX-SEED-Vision-Instruct-3B's tower and projector
        {
            "config": {"architectures": ["HCXVisionForCausalLM"], "model_type": "hyperclovax_vlm", "anyres": True}
            | {"unpad": True, "max_num_grids": 9, "use_1x1_grid": True, "mm_projector_type": "cabstractor"}
            | {"image_token_id": 100271, "num_queries_vis_abstractor_image": 81, "use_nth_layer": -2}
            | {"text_config": _NESTED | {"model_type": "llama", "vocab_size": 110592, "num_hidden_layers": 2}}
            | {"vision_config": _NESTED | _SO400M | {"image_size": 378}},
        },
        (640, 480),
        81 + 14 * 19,
        {"model.multi_modal_projector.pos_emb": (1, 729, 1152)},
    ),
    "nemotron_vl": (  # NVIDIA-Nemotron-Nano-12B-v2-VL-BF16
        {
            "config": {"architectures": ["NemotronH_Nano_VL_V2"], "model_type": "NemotronH_Nano_VL_V2"}
            | {"force_image_size": 512, "patch_size": 16, "downsample_ratio": 0.5, "ps_version": "v2"}
            | {"projector_hidden_size": 20480, "img_context_token_id": 131072}
            | {"img_start_token": "<img>", "img_end_token": "</img>"}
            | {
                "llm_config": {"model_type": "nemotron_h", "hidden_size": 5120, "intermediate_size": 20480}
                | {"hybrid_override_pattern": "M-M-M-M*-" * 6 + "M-M-M-M-", "num_hidden_layers": 62}
                | {"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 132096}
                | {"mamba_num_heads": 128, "mamba_head_dim": 80, "n_groups": 8, "time_step_limit": [0.0, 1e30]},
                "vision_config": {
                    "args": {"model": "vit_huge_patch16_224", "model_kwargs": {}, "cpe_max_size": 2048}
                    | {"cls_token_per_teacher": True, "register_multiple": 16}
                    | {"teachers": [{"name": name} for name in ("clip", "siglip", "dino_v2", "sam")]}
                },
            },
            "preprocessor_config": {"norm_mean": _CLIP["image_mean"], "norm_std": _CLIP["image_std"]},
        },
        (481, 202),
        11 * 256,
        {"mlp1.1.weight": (20480, 5120), "radio.model.patch_generator.pos_embed": (1, 128**2, 1280)},
    ),
}


@pytest.mark.parametrize("name", ASSEMBLED)
def test_a_model_that_transformers_lacks_loads_and_encodes_an_image_at_its_published_size(name, tmp_path, monkeypatch):
    files, size, embeddings, shapes = ASSEMBLED[name]
    family, processor, tower, taken = load(name, files, tmp_path, monkeypatch)
    assert shapes.items() <= taken.items()
    assert encode(family, processor, tower, size) == embeddings
