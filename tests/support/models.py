"""Small random checkpoints, saved as a user would have them, and the trained models that the tests download.

The random ones need no network. Their logits are wider than their tokenizer, every weight is large enough that a
wrong position changes the answer, and the end token wins about one step in ten.
"""

import functools
import hashlib
import itertools
import os
import tempfile
from importlib import import_module
from pathlib import Path

import tokenizers
import torch
import transformers as hf
from filelock import FileLock
from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

CONTEXT = 2048
LOGITS_WIDTH = 704

_BUILDERS = sorted(Path(__file__).parent.glob("*models.py"))
_WORDS = [
    *(first + second for first, second in itertools.product("etaoinshrdlucmfw", repeat=2)),
    *(" " + letter for letter in "abcdefghijklmnopqrstuvwxyz"),
    *(" the", " and", " cat", "user", "assistant", "system", "true", "false", "null", "name", "yes"),
    *('{"', '":', '",', '"}', ' "', '["', '"]', "  ", "\n\n", "é"),
]
_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "{{ 'IMAGE' | replace('image_pad', part.type ~ '_pad') }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}


def model_folder(name):
    """The folder of one of `random_models()`, or of a trained model on the hub. A folder stands for itself."""
    if Path(name).is_absolute():
        return Path(name)
    return _downloaded(name) if "/" in name else _built(name)


@functools.cache
def random_models():
    """Builders by name: the RANDOM_MODELS of this file and of each *_models.py beside it.

    A builder takes a folder. Those that bench/families.py uses also take changes to the language model's config as
    keywords, and to the tower's as `tower`.
    """
    modules = [import_module(f"tests.support.{path.stem}") for path in _BUILDERS]
    return {name: build for module in modules for name, build in vars(module).get("RANDOM_MODELS", {}).items()}


@functools.cache
def _downloaded(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt", "*.model", "*.safetensors"]))


@functools.cache
def _built(name):
    sources = "".join(path.read_text() for path in _BUILDERS)
    key = hashlib.sha256((sources + hf.__version__).encode()).hexdigest()[:12]
    root = Path(tempfile.gettempdir(), f"tercet-test-models-{os.getuid()}", key)
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{name}.lock"):
        if not (root / name).exists():
            draft = Path(tempfile.mkdtemp(dir=root))
            random_models()[name](draft)
            draft.rename(root / name)
    return root / name


def _tokenizer(*special, image=""):
    """Byte-level BPE of about 600 tokens, so that most texts can be spelled in several ways."""
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces, merges = sorted(split.alphabet()), []
    for word in _WORDS:
        [(spelled, _)] = split.pre_tokenize_str(word)
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in pieces:
                pieces.append(spelled[:end])
                merges.append((spelled[: end - 1], spelled[end - 1]))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = split, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *special])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=_CHAT.replace("IMAGE", image),
    )


def _text(tokenizer, **changes):
    """Three query heads to a KV head, unless changed."""
    return {
        "vocab_size": LOGITS_WIDTH,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    } | changes


@torch.no_grad()
def _randomise(model):
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_(generator=random)
        if weight.ndim == 1:
            weight.mul_(0.2).add_(name.endswith("weight"))  # a norm's scale, or a bias
        elif any(table in name for table in ("embed_tokens", "lm_head", "position_embedding", "pos_embed")):
            weight.mul_(0.25)
        elif ".experts." in name:
            weight.mul_(2 / weight.shape[-1] ** 0.5)
        else:
            weight.mul_((1.4 if "q_proj" in name or "k_proj" in name else 1) / weight[0].numel() ** 0.5)
    return model


@torch.no_grad()
def _save(model, tokenizer, folder, **options):
    _randomise(model)
    model.get_decoder().norm.weight[::2] *= -1  # or a tied head would repeat its input for ever
    model.get_output_embeddings().weight[tokenizer.eos_token_id] *= 2.2
    model.generation_config = hf.GenerationConfig(
        eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id
    )
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)


def _llama(folder, max_shard_size="1GB", **changes):
    tokenizer = _tokenizer()
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**_text(tokenizer, **changes)))
    _save(model, tokenizer, folder, max_shard_size=max_shard_size)


def _qwen3(folder):
    tokenizer = _tokenizer()
    config = hf.Qwen3Config(**_text(tokenizer, num_attention_heads=4, head_dim=32, tie_word_embeddings=True))
    _save(hf.Qwen3ForCausalLM(config), tokenizer, folder)


def _idefics3(folder):
    """An image is up to four tiles and an overview, of four embeddings each."""
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *places]
    tokenizer = _tokenizer(*special, image="<image>")
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, **_PIXELS)
    config = hf.Idefics3Config(
        text_config=_text(tokenizer, model_type="llama"),
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
        },
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=False,
    )
    _save(hf.Idefics3ForConditionalGeneration(config), tokenizer, folder)
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template)
    processor.save_pretrained(folder)


def _qwen3_vl_parts(folder, prefix, text, tower, most_pixels):
    """Saves the processor, and gives the model and tokenizer. By default an image is an embedding for each 16 x 16
    pixels, 4 to 64 in all."""
    names = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
    special = {f"{role}_token_id": f"<|{name}|>" for role, name in names.items()}
    tokenizer = _tokenizer(*special.values(), image="<|vision_start|><|image_pad|><|vision_end|>")
    text = _text(tokenizer, **text)
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 8} | tower
    config = getattr(hf, f"{prefix}Config")(
        text_config=text,
        vision_config={"out_hidden_size": text["hidden_size"], "num_position_embeddings": 36} | tower,
        tie_word_embeddings=False,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in special.items()},
    )
    pixels = _PIXELS | {"patch_size": tower["patch_size"]}
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 32**2, "longest_edge": most_pixels}, **pixels)
    videos = hf.Qwen3VLVideoProcessor(**pixels)
    hf.Qwen3VLProcessor(images, tokenizer, videos, chat_template=tokenizer.chat_template).save_pretrained(folder)
    return hf.AutoModelForImageTextToText.from_config(config), tokenizer


def _qwen3_vl(folder, prefix="Qwen3VL", tower=(), most_pixels=128**2, **changes):
    """Its embeddings have three planes."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
    text = {"num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 32, "rope_parameters": rope} | changes
    tower = {"depth": 3, "deepstack_visual_indexes": [0, 1]} | dict(tower)
    _save(*_qwen3_vl_parts(folder, prefix, text, tower, most_pixels), folder)


def _stretched(kind, **more):
    return {"rope_type": kind, "rope_theta": 1e3, "factor": 32.0, "original_max_position_embeddings": 64} | more


RANDOM_MODELS = {
    "llama": _llama,
    "llama_tied": functools.partial(_llama, tie_word_embeddings=True, num_key_value_heads=3),
    "llama_sharded": functools.partial(_llama, max_shard_size="300KB"),
    "llama_llama3": functools.partial(
        _llama, rope_parameters=_stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0)
    ),
    "llama_yarn": functools.partial(_llama, rope_parameters=_stretched("yarn")),
    "qwen3": _qwen3,
    "idefics3": _idefics3,
    "qwen3_vl": _qwen3_vl,
}
