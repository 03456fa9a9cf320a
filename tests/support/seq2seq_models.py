"""Small random encoder-decoders, and the trained ones that the tests download. See models.py."""

import functools
import json

import tokenizers
import torch
import transformers as hf

from tests.support.models import LOGITS_WIDTH, _tokenizer

BART_CNN = "facebook/bart-large-cnn"
T5_SMALL = "google-t5/t5-small"
FLAN_T5 = "google/flan-t5-small"

ENCODER_LENGTH = 512

# Sharp attention and weak sublayers keep the tokens apart, which would otherwise all drift to one vector.
# T5, whose names are q and o, does not scale its attention scores.
_GAINS = {"q_proj": 3, ".q.": 0.75, "self_attn.out_proj": 0.5, "fc2": 0.5}


def _enclosing_tokenizer(template):
    tokenizer = _tokenizer()
    special = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<|im_start|>", "<|im_end|>")]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=special
    )
    tokenizer.chat_template = None
    return tokenizer


@torch.no_grad()
def _save(model, tokenizer, folder, last_norm, table_spread, **generation):
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_(generator=random)
        if weight.ndim == 1:
            weight.mul_(0.1).add_(name.endswith("weight"))  # a norm's scale, or a bias
        elif any(table in name for table in ("shared", "lm_head", "embed_positions")):
            weight.mul_(table_spread)
        elif "relative_attention_bias" not in name:
            gain = next((gain for part, gain in _GAINS.items() if part in name), 1)
            weight.mul_(gain / weight.shape[1] ** 0.5)
    last_norm.weight[::2] *= -1  # or a tied head would repeat its input for ever
    model.lm_head.weight[tokenizer.eos_token_id] *= 2.2
    model.generation_config = hf.GenerationConfig(
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=model.config.decoder_start_token_id,
        **generation,
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _bart(folder, multilingual=False):
    """With every kind of generation setting that bart-large-cnn has."""
    tokenizer = _enclosing_tokenizer("<|im_start|> $A <|im_end|>")
    first, end = tokenizer.convert_tokens_to_ids("<|im_start|>"), tokenizer.eos_token_id
    kind = hf.MBartForConditionalGeneration if multilingual else hf.BartForConditionalGeneration
    model = kind(
        kind.config_class(
            vocab_size=LOGITS_WIDTH,
            d_model=96,
            encoder_layers=3,
            decoder_layers=2,
            encoder_attention_heads=6,
            decoder_attention_heads=3,
            encoder_ffn_dim=128,
            decoder_ffn_dim=160,
            max_position_embeddings=ENCODER_LENGTH,
            scale_embedding=multilingual,
            bos_token_id=first,
            eos_token_id=end,
            pad_token_id=tokenizer.pad_token_id,
            decoder_start_token_id=end,
        )
    )
    model.final_logits_bias.normal_(0, 0.5, generator=torch.Generator().manual_seed(1))
    decoder = model.model.decoder
    last_norm = decoder.layer_norm if multilingual else decoder.layers[-1].final_layer_norm
    lengths = {"min_length": 6, "max_length": 30, "length_penalty": 2.0, "early_stopping": True, "num_beams": 4}
    tokens = {"forced_bos_token_id": first, "forced_eos_token_id": end, "no_repeat_ngram_size": 3}
    _save(model, tokenizer, folder, last_norm, 0.25, **lengths, **tokens)


def _t5(folder, flan=False):
    """Its position buckets end at 24 tokens, so that short tests pass them all. Flan has a gate and its own head."""
    tokenizer = _enclosing_tokenizer("$A <|im_end|>")
    config = hf.T5Config(
        vocab_size=LOGITS_WIDTH,
        d_model=80,
        d_kv=16,
        d_ff=128,
        num_layers=3,
        num_decoder_layers=2,
        num_heads=6,
        n_positions=ENCODER_LENGTH,
        relative_attention_num_buckets=16,
        relative_attention_max_distance=24,
        feed_forward_proj="gated-gelu" if flan else "relu",
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=tokenizer.pad_token_id,
    )
    model = hf.T5ForConditionalGeneration(config)
    if flan:
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
    _save(model, tokenizer, folder, model.decoder.final_layer_norm, 0.3 if flan else 1.5)
    if flan:  # as the published configs say it
        stated = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
        del stated["scale_decoder_outputs"]
        (folder / "config.json").write_text(json.dumps(stated))


RANDOM_MODELS = {
    "bart": _bart,
    "mbart": functools.partial(_bart, multilingual=True),
    "t5": _t5,
    "flan_t5": functools.partial(_t5, flan=True),
}
