"""What a worker tells routers about its model."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tercet_common.vocabulary import Vocabulary
from tercet_core.models.family import Family, VisionFamily
from tercet_core.models.video import VideoFamily
from tercet_core.models.weights import Weights
from tercet_core.pages import PAGE
from tercet_proto import workers_pb2 as pb


def max_model_len(settings: Settings, family: Family) -> int:
    if (settings.max_model_len or 0) > family.context:
        raise StartError(f"--max-model-len {settings.max_model_len} is past the model's context of {family.context}.")
    return settings.max_model_len or family.context


def model_facts(
    settings: Settings, folder: Path, family: Family, vocabulary: Vocabulary, eos: int | None
) -> pb.ModelFacts:
    """`eos` is the tokenizer's end token. It ends a chat's turns, and some checkpoints name only that of documents."""
    generation = family.generation_config(folder)
    named = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    width = min(len(vocabulary.pieces), family.text.vocab_size)
    ends = [*named, eos] if eos is not None and eos < width and eos not in named else named
    return pb.ModelFacts(
        max_model_len=max_model_len(settings, family),
        vocabulary=width,
        eos_tokens=[token for token in ends if token is not None],
        image_marker=family.marker if isinstance(family, VisionFamily) else None,
        video_marker=family.video_marker if isinstance(family, VideoFamily) else None,
        video_wrapper=family.video_wrapper if isinstance(family, VideoFamily) else None,
        generation_config_json=generation.to_json_string(),
        encoder_decoder=family.config.is_encoder_decoder,
        start_token=_start_token(generation) if family.config.is_encoder_decoder else None,
    )


def _start_token(generation: Any) -> int:
    start = generation.bos_token_id if generation.decoder_start_token_id is None else generation.decoder_start_token_id
    if start is None:
        raise StartError("The checkpoint names no decoder_start_token_id. Add it to generation_config.json.")
    return start


def fingerprint(settings: Settings, folder: Path, weights: Weights, vocabulary: Vocabulary) -> dict[str, str]:
    def digest(data: bytes) -> str:
        return hashlib.sha256(data).hexdigest()[:16]

    return {
        "weights": weights.digest(),
        "config": digest(json.dumps(json.loads((folder / "config.json").read_bytes()), sort_keys=True).encode()),
        "tokenizer": digest(b"\0".join(vocabulary.pieces)),
        "dtype": str(weights.dtype),
        "quantization": str(settings.quantization),
        "kv_cache_dtype": settings.kv_cache_dtype,
        "page_layout": f"{PAGE} tokens, by KV head",
        "wire": digest(pb.DESCRIPTOR.serialized_pb),
    }
