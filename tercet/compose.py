"""Building a worker out of roles: its models, its pools and what it tells routers about itself."""

import gc
import hashlib
import json
import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from transformers import GenerationConfig

from tercet_common.errors import StartError
from tercet_common.sandbox import Sandbox
from tercet_common.settings import Settings
from tercet_common.vocabulary import Vocabulary, load_tokenizer
from tercet_core.leases import Leases
from tercet_core.models.family import Family, TowerFamily, VisionFamily, family_of
from tercet_core.models.weights import Weights
from tercet_core.pages import PAGE, Pages, pages_for
from tercet_core.runner import Runner
from tercet_core.site import Role, Site
from tercet_core.transfer import PoolName, Transfers
from tercet_core.worker import Worker
from tercet_decode.decode import Decode
from tercet_decode.grammars import GrammarCompiler
from tercet_decode.processors import load_processors
from tercet_decode.selection import Selector
from tercet_encoder.encoder import Budget, Encoder
from tercet_encoder.preparer import Preparer
from tercet_encoder.towers import encode
from tercet_prefill.outputs import Outputs
from tercet_prefill.prefill import Prefill
from tercet_proto import workers_pb2 as pb

_EMBEDDING_TOKENS = 32768


@dataclass(frozen=True)
class _Pace:
    """How much a step takes on: alone, and beside decoding, which should stay smooth."""

    chunks: tuple[int, int]
    towers: tuple[Budget, Budget]
    draft_rows: int
    """Up to this many rows, a step costs little more than with one."""


_GPU = _Pace((8192, 2048), (Budget(4096, 1e14), Budget(1024, 8e12)), 32)
_CPU = _Pace((1024, 256), (Budget(1, 4e10), Budget(1, 4e10)), 12)


def check_model(settings: Settings, folder: Path) -> bool:
    """Refuse a model that cannot be served. Return whether it has anything to encode."""
    family = family_of(folder)
    _max_model_len(settings, family)
    return isinstance(family, TowerFamily)


@torch.inference_mode()
def build_worker(
    settings: Settings, folder: Path, worker_id: str, roles: str, gpu: int | None, memory_bytes: int
) -> Worker:
    """`memory_bytes` is the worker's whole share of its device."""
    device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
    dtype = getattr(torch, settings.dtype.replace("auto", "float32" if gpu is None else "bfloat16"))
    pace, cores = _CPU if gpu is None else _GPU, len(os.sched_getaffinity(0))
    if gpu is not None:
        torch.cuda.set_device(device)
        torch.set_num_threads(1)

    family = family_of(folder)
    encodes = family if isinstance(family, TowerFamily) else None
    files = [] if settings.load_format == "dummy" else family.files(folder)
    weights = Weights(files, family.renames, dtype, device)
    # Helper processes start while the model loads.
    processors = load_processors(settings.logits_processor) if "d" in roles else {}
    grammars = GrammarCompiler(folder, family.text.vocab_size, settings.grammar_timeout) if "d" in roles else None
    preparers = None
    if isinstance(family, VisionFamily) and "e" in roles:
        preparers = Sandbox(Preparer, (folder, settings.max_image_pixels), min(max(cores // 2, 1), 8))
    helpers: list[GrammarCompiler | Sandbox] = [helper for helper in (grammars, preparers) if helper]

    try:
        processor = family.processor(folder) if isinstance(family, VisionFamily) and preparers else None
        tokenizer = processor.tokenizer if processor else load_tokenizer(folder)
        vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        facts = _facts(settings, folder, family, vocabulary, tokenizer.eos_token_id)

        tower = model = None
        if encodes and "e" in roles:
            tower = encodes.tower(weights, processor)
            weights.check_all_taken(encodes.tower_weights)
        if "p" in roles or "d" in roles:
            model = family.decoder(weights)
            weights.check_all_taken(f"(?!{encodes.tower_weights})" if encodes else "")

        pools: dict[PoolName, torch.Tensor] = {}
        if encodes and ("e" in roles or "p" in roles):
            pages = pages_for(min(16 * facts.max_model_len, _EMBEDDING_TOKENS)) + 1
            shape = (pages, PAGE, encodes.planes, family.text.hidden_size)
            pools["embeddings"] = torch.empty(shape, dtype=dtype, device=device)
        if model:
            room = memory_bytes - weights.bytes_taken() - sum(pool.nbytes for pool in pools.values())
            room -= _working_bytes(settings, family, roles, pace, dtype)
            pages = _kv_pages(settings, facts, room, math.prod(model.page_shape) * dtype.itemsize, device)
            torch.cuda.empty_cache()
            pools["kv"] = torch.empty(pages + 1, *model.page_shape, dtype=dtype, device=device)
            pools["kv"][0] = 0

        leases = Leases(settings.lease_timeout)
        transfers = Transfers(worker_id, pools, leases.stamps, settings.lease_timeout)
        kv, embeddings = (
            Pages(len(pools[name]) - 1 if name in pools else 0, settings.prefix_cache) for name in ("kv", "embeddings")
        )
        site = Site(worker_id, kv, embeddings, leases, transfers)
        fingerprint = {
            "weights": weights.digest() if files else f"dummy on {device.type}",
            "config": _digest(json.dumps(json.loads((folder / "config.json").read_bytes()), sort_keys=True).encode()),
            "tokenizer": _digest(b"\0".join(vocabulary.pieces)),
            "dtype": str(dtype),
            "page_layout": f"{PAGE} tokens, by KV head",
            "wire": _digest(pb.DESCRIPTOR.serialized_pb),
        }
        card = pb.Card(
            peer=transfers.identity(),
            fingerprint=fingerprint,
            model=facts,
            page_tokens=PAGE,
            kv_tokens=kv.total * PAGE,
            embedding_tokens=embeddings.total * PAGE,
        )

        parts: list[Role] = []
        runner = None
        if tower:
            parts.append(Encoder(site, preparers, partial(encode, tower, pools["embeddings"]), *pace.towers))
        if model:
            padded = gpu is not None if settings.cuda_graphs is None else settings.cuda_graphs
            runner = Runner(model, pools["kv"], pools.get("embeddings"), settings.max_rows, padded)
            runner.warm_up()
        if runner and "p" in roles:
            chunks = (settings.prefill_chunk,) * 2 if settings.prefill_chunk else pace.chunks
            parts.append(Prefill(site, family, Outputs(runner, facts.vocabulary), *chunks))
        if runner and grammars:
            selector = Selector(runner, facts.vocabulary, site.fail)
            selector.warm_up()
            start = _start_token(facts) if facts.encoder_decoder else None
            limits = (settings.max_rows, start, family.short_context, pace.draft_rows * settings.drafts)
            parts.append(Decode(site, selector, vocabulary, grammars, processors, *limits))
        for helper in helpers:
            helper.wait_ready()
    except BaseException as error:
        for helper in helpers:
            helper.close()
        if isinstance(error, torch.OutOfMemoryError):
            raise StartError(
                f"{device} is out of memory. Use fewer workers, or a smaller --kv-cache-tokens."
            ) from error
        raise
    gc.freeze()  # a full collection over the libraries' objects would stall a step for a tenth of a second
    return Worker(card, roles, site, parts, runner, device)


def _max_model_len(settings: Settings, family: Family) -> int:
    if (settings.max_model_len or 0) > family.context:
        raise StartError(f"--max-model-len {settings.max_model_len} is past the model's context of {family.context}.")
    return settings.max_model_len or family.context


def _facts(settings: Settings, folder: Path, family: Family, vocabulary: Vocabulary, eos: int | None) -> pb.ModelFacts:
    if (folder / "generation_config.json").exists():
        generation = GenerationConfig.from_pretrained(folder)
    else:
        generation = GenerationConfig.from_model_config(family.config)
    ends = eos if generation.eos_token_id is None else generation.eos_token_id
    return pb.ModelFacts(
        max_model_len=_max_model_len(settings, family),
        vocabulary=min(len(vocabulary.pieces), family.text.vocab_size),
        eos_tokens=[ends] if isinstance(ends, int) else ends,
        image_marker=family.marker if isinstance(family, VisionFamily) else None,
        generation_config_json=generation.to_json_string(),
        encoder_decoder=family.config.is_encoder_decoder,
    )


def _start_token(facts: pb.ModelFacts) -> int:
    stated = json.loads(facts.generation_config_json)
    start = stated.get("decoder_start_token_id", stated.get("bos_token_id"))
    if start is None:
        raise StartError("The checkpoint names no decoder_start_token_id. Add it to generation_config.json.")
    return start


def _working_bytes(settings: Settings, family: Family, roles: str, pace: _Pace, dtype: torch.dtype) -> int:
    """A generous guess at what a step needs beside weights and pools, the allocator's slack included."""
    text, tokens = family.text, (settings.prefill_chunk or pace.chunks[0]) + settings.max_rows
    layers = (
        2
        * tokens
        * (3 * getattr(text, "intermediate_size", 4 * text.hidden_size) + 10 * text.hidden_size)
        * dtype.itemsize
    )
    scores = settings.max_rows * text.vocab_size * 16
    return layers + scores + (("e" in roles) + 1 << 30 if pace is _GPU else 0)


def _kv_pages(settings: Settings, facts: pb.ModelFacts, room: int, page_bytes: int, device: torch.device) -> int:
    if settings.kv_cache_tokens:
        return pages_for(settings.kv_cache_tokens)
    pages = room // page_bytes
    if device.type == "cpu":  # the cache would in time fill whatever it is given, and the memory is the whole host's
        pages = min(pages, max((2 << 30) // page_bytes, 4 * pages_for(facts.max_model_len)))
    if pages < 16:
        raise StartError(
            f"The model leaves no room for a KV pool on {device}: it needs {(16 * page_bytes - room) >> 20} MiB more. "
            "Use fewer workers on this device, a smaller model, or --dtype bfloat16."
        )
    return min(pages, 1 << 20)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
