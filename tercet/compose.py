"""Building a worker out of its roles."""

import contextlib
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from tercet_common.errors import StartError
from tercet_common.sandbox import Sandbox
from tercet_common.settings import Settings
from tercet_common.vocabulary import Vocabulary, load_tokenizer
from tercet_core import card, pools
from tercet_core.devices import runs_triton
from tercet_core.leases import Leases
from tercet_core.models.family import TowerFamily, VisionFamily, family_of
from tercet_core.models.weights import Weights
from tercet_core.pages import PAGE, Pages
from tercet_core.runner import Runner
from tercet_core.site import Role, Site
from tercet_core.transfer import PoolName, Transfers
from tercet_core.worker import Worker
from tercet_decode.decode import Decode
from tercet_decode.grammars import GrammarCompiler
from tercet_decode.processors import load_processors
from tercet_decode.selection import Selector
from tercet_encoder import towers
from tercet_encoder.encoder import Budget, Encoder
from tercet_encoder.preparer import Preparer
from tercet_prefill.outputs import Outputs
from tercet_prefill.prefill import Prefill
from tercet_proto import workers_pb2 as pb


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
    card.max_model_len(settings, family)
    return isinstance(family, TowerFamily)


@torch.inference_mode()
def build_worker(
    settings: Settings, folder: Path, worker_id: str, roles: str, gpu: int | None, memory_bytes: int
) -> Worker:
    """`memory_bytes` is the worker's whole share of its device."""
    device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
    if gpu is not None:
        torch.cuda.set_device(device)
        torch.set_num_threads(1)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, in the middle of a step
    with contextlib.ExitStack() as on_failure:
        try:
            builder = _Builder(settings, folder, roles, device, on_failure)
            builder.load(memory_bytes)
            worker = builder.assemble(worker_id)
        except torch.OutOfMemoryError as error:
            message = f"{device} is out of memory. Use fewer workers, or a smaller --kv-cache-tokens."
            raise StartError(message) from error
        on_failure.pop_all()
    return worker


class _Builder:
    def __init__(
        self, settings: Settings, folder: Path, roles: str, device: torch.device, on_failure: contextlib.ExitStack
    ) -> None:
        """Starts the helper processes first, so that they get ready while the model loads."""
        self._settings, self._folder, self._roles, self._device = settings, folder, roles, device
        self._on_gpu = device.type == "cuda"
        self._pace = _GPU if self._on_gpu else _CPU
        self._chunks = (settings.prefill_chunk,) * 2 if settings.prefill_chunk else self._pace.chunks
        self._family = family = family_of(folder)
        self._processors = load_processors(settings.logits_processor) if "d" in roles else {}
        self._grammars = self._preparers = self._processor = None
        if "d" in roles:
            self._grammars = GrammarCompiler(folder, family.text.vocab_size, settings.grammar_timeout)
            on_failure.callback(self._grammars.close)
        if "e" in roles and isinstance(family, VisionFamily):
            processes = min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)
            self._preparers = Sandbox(Preparer, (folder, settings.max_image_pixels), processes)
            on_failure.callback(self._preparers.close)
            self._processor = family.processor(folder)
        tokenizer = self._processor.tokenizer if self._processor else load_tokenizer(folder)
        self._vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        self._facts = card.model_facts(settings, folder, family, self._vocabulary, tokenizer.eos_token_id)

    def load(self, memory_bytes: int) -> None:
        """Only the weights that the roles need; the KV pool gets what memory is left."""
        settings, family, context = self._settings, self._family, self._facts.max_model_len
        dtype = getattr(torch, settings.dtype.replace("auto", "bfloat16" if self._on_gpu else "float32"))
        files = [] if settings.load_format == "dummy" else family.files(self._folder)
        weights = Weights(files, family.renames, dtype, self._device)
        self._fingerprint = card.fingerprint(self._folder, weights, self._vocabulary)
        self._pools: dict[PoolName, torch.Tensor] = {}
        self._tower = self._runner = None
        if isinstance(family, TowerFamily) and self._roles != "d":
            self._pools["embeddings"] = pools.embedding_pool(family, weights, context)
            if "e" in self._roles:
                self._tower = family.tower(weights, self._processor)
                weights.check_all_taken(family.tower_weights)
        if self._roles != "e":
            model = family.decoder(weights)
            weights.check_all_taken(f"(?!{family.tower_weights})" if isinstance(family, TowerFamily) else "")
            room = memory_bytes - weights.bytes_taken() - sum(pool.nbytes for pool in self._pools.values())
            room -= pools.step_bytes(family, weights, self._chunks[0], settings.max_rows)
            self._pools["kv"] = kv = pools.kv_pool(settings, model, weights, context, room)
            padded = self._on_gpu if settings.cuda_graphs is None else settings.cuda_graphs
            self._runner = Runner(model, kv, self._pools.get("embeddings"), settings.max_rows, padded)
            self._runner.warm_up()

    def assemble(self, worker_id: str) -> Worker:
        settings, family, runner, facts = self._settings, self._family, self._runner, self._facts
        leases = Leases(settings.lease_timeout)
        transfers = Transfers(worker_id, self._pools, leases.stamps, settings.lease_timeout)
        sizes = {name: len(pool) - 1 for name, pool in self._pools.items()}
        kv, embeddings = (
            Pages(size, settings.prefix_cache) for size in (sizes.get("kv", 0), sizes.get("embeddings", 0))
        )
        site = Site(worker_id, kv, embeddings, leases, transfers)

        roles: list[Role] = []
        if self._tower:
            if runs_triton(self._device):
                towers.warm_up(self._tower, family, self._processor)
            encode = partial(towers.encode, self._tower, self._pools["embeddings"])
            roles.append(Encoder(site, self._preparers, encode, *self._pace.towers))
        if runner and "p" in self._roles:
            roles.append(Prefill(site, family, Outputs(runner, facts.vocabulary), *self._chunks))
        if runner and self._grammars:
            selector = Selector(runner, facts.vocabulary, site.fail)
            selector.warm_up()
            draft_rows = self._pace.draft_rows * settings.drafts
            limits = (settings.max_rows, card.start_token(facts), family.short_context, draft_rows)
            roles.append(Decode(site, selector, self._vocabulary, self._grammars, self._processors, *limits))
        for helper in (self._grammars, self._preparers):
            if helper:
                helper.wait_ready()
        own_card = pb.Card(
            peer=transfers.identity(),
            fingerprint=self._fingerprint,
            model=facts,
            page_tokens=PAGE,
            kv_tokens=kv.total * PAGE,
            embedding_tokens=embeddings.total * PAGE,
        )
        return Worker(own_card, self._roles, site, roles, runner, self._device)
