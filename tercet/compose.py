"""Building a worker out of its roles."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tercet_common.errors import StartError
from tercet_common.rank import Rank
from tercet_common.sandbox import Sandbox
from tercet_common.settings import Settings
from tercet_common.vocabulary import Vocabulary, load_tokenizer
from tercet_core import card, pools
from tercet_core.devices import runs_triton
from tercet_core.kernels import attention_cpu, fp8
from tercet_core.leases import Leases
from tercet_core.models.family import Family, TowerFamily, VisionFamily, family_of
from tercet_core.models.vision import Tower
from tercet_core.models.weights import Weights
from tercet_core.pages import PAGE, Pages
from tercet_core.parallel.collectives import Collectives
from tercet_core.parallel.ranks import Ranks
from tercet_core.parallel.shard import Shard
from tercet_core.parallel.split import Follower, SplitRunner, SplitTransfers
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
_NCCL_BYTES = 1 << 30


def check_model(settings: Settings, folder: Path, sizes: Iterable[int] = ()) -> bool:
    """Refuse a model that cannot be served, or split among each of `sizes` ranks. Only its config is read.

    Return whether it has anything to encode.
    """
    family = family_of(folder)
    card.max_model_len(settings, family)
    for size in set(sizes) - {1}:
        family.decoder(Weights([], (), torch.float32, torch.device("meta")).split(Shard(0, size)))
    return isinstance(family, TowerFamily)


@torch.inference_mode()
def build_worker(
    settings: Settings,
    folder: Path,
    worker_id: str,
    roles: str,
    gpu: int | None,
    memory_bytes: int,
    rank: Rank | None = None,
) -> Worker:
    """`memory_bytes` is the process's whole share of its device. Of a split worker, this is rank 0."""
    ranks = Ranks(rank) if rank and rank.size > 1 else None
    with _starting(gpu, ranks) as device, contextlib.ExitStack() as on_failure:
        builder = _Builder(settings, folder, roles, device, on_failure)
        worker = builder.assemble(worker_id, builder.load(memory_bytes, ranks), ranks)
        on_failure.pop_all()
    return worker


@torch.inference_mode()
def build_follower(settings: Settings, folder: Path, gpu: int | None, memory_bytes: int, rank: Rank) -> Follower:
    """Any other rank. It has its share of the language model and of the KV pool, and no role."""
    ranks = Ranks(rank)
    with _starting(gpu, ranks) as device:
        family = family_of(folder)
        tensors = _Tensors(settings, folder, family, device)
        if isinstance(family, TowerFamily):
            tensors.pools["embeddings"] = pools.embedding_pool(family, tensors.weights, 1)
        tensors.load_decoder(memory_bytes, ranks)
        assert isinstance(tensors.runner, SplitRunner)
        worker_id, own = ranks.gather("")[0], (rank.number, tensors.first_head)
        no_stamps = np.zeros(1, np.uint64)
        transfers = Transfers(worker_id, {"kv": tensors.pools["kv"]}, no_stamps, settings.lease_timeout, *own)
        return Follower(ranks, tensors.runner, transfers)


@contextlib.contextmanager
def _starting(gpu: int | None, ranks: Ranks | None) -> Iterator[torch.device]:
    device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
    try:
        try:
            if gpu is not None:
                torch.cuda.set_device(device)
                torch.set_num_threads(1)
                torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, in mid-step
            yield device
        except torch.OutOfMemoryError as error:
            message = f"{device} is out of memory. Use fewer workers, or a smaller --kv-cache-tokens."
            raise StartError(message) from error
    except Exception as error:
        if ranks:
            ranks.give_up(error)
        raise


def _pace(settings: Settings, device: torch.device) -> _Pace:
    pace = _GPU if device.type == "cuda" else _CPU
    return replace(pace, chunks=(settings.prefill_chunk,) * 2) if settings.prefill_chunk else pace


class _Tensors:
    """What a rank holds on its device."""

    def __init__(self, settings: Settings, folder: Path, family: Family, device: torch.device) -> None:
        self._settings, self._family, self._device = settings, family, device
        self._on_gpu = device.type == "cuda"
        dtype = getattr(torch, settings.dtype.replace("auto", "bfloat16" if self._on_gpu else "float32"))
        files = [] if settings.load_format == "dummy" else family.files(folder)
        self.weights = Weights(files, family.renames, dtype, device)
        self.pools: dict[PoolName, torch.Tensor] = {}
        self.tower: Tower | None = None
        self.runner: Runner | None = None
        self.first_head = 0
        self.devices = [str(device)]
        """Of all ranks."""

    def load_decoder(self, memory_bytes: int, ranks: Ranks | None) -> None:
        """The KV pool gets what memory is left, on the rank that has least."""
        settings, family, weights = self._settings, self._family, self.weights
        if "fp8" in (settings.quantization, settings.kv_cache_dtype):
            fp8.check_device(self._device)
        if ranks:
            together = Collectives(ranks, self._device)
            weights = weights.split(Shard(ranks.number, ranks.size, together.sum))
        weights.in_fp8 = settings.quantization == "fp8"
        model = family.decoder(weights)
        weights.check_all_taken(f"(?!{family.tower_weights})" if isinstance(family, TowerFamily) else "")
        room = memory_bytes - weights.bytes_taken() - sum(pool.nbytes for pool in self.pools.values())
        room -= pools.step_bytes(family, weights, _pace(settings, self._device).chunks[0], settings.max_rows)
        padded = self._on_gpu if settings.cuda_graphs is None else settings.cuda_graphs
        make_runner: Callable[..., Runner] = Runner
        if ranks:
            room = min(ranks.gather(room - _NCCL_BYTES * together.nccl))
            padded &= together.nccl or not self._on_gpu  # a graph cannot hold gloo
            make_runner = partial(SplitRunner, ranks, together)
            # An encoder-decoder's config names no KV heads: it has one for each query head.
            kv_heads = getattr(family.text, "num_key_value_heads", model.heads.kv * ranks.size)
            self.first_head, self.devices = weights.shard.kv_heads(kv_heads).start, ranks.gather(str(self._device))
        self.pools["kv"] = kv = pools.kv_pool(settings, model, weights, card.max_model_len(settings, family), room)
        self.runner = make_runner(model, kv, self.pools.get("embeddings"), settings.max_rows, padded, weights.dtype)
        self.runner.warm_up()


class _Builder:
    def __init__(
        self, settings: Settings, folder: Path, roles: str, device: torch.device, on_failure: contextlib.ExitStack
    ) -> None:
        """Starts the helper processes first, so that they get ready while the model loads."""
        self._settings, self._folder, self._roles, self._device = settings, folder, roles, device
        self._family = family = family_of(folder)
        self._processors = load_processors(settings.logits_processor) if "d" in roles else {}
        self._grammars = self._preparers = self._processor = None
        if "e" in roles and isinstance(family, VisionFamily):
            processes = min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)
            self._preparers = Sandbox(Preparer, (folder, settings), processes)
            on_failure.callback(self._preparers.close)
            self._processor = family.processor(folder)
        tokenizer = self._processor.tokenizer if self._processor else load_tokenizer(folder)
        self._vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        if "d" in roles:
            self._grammars = GrammarCompiler(self._vocabulary, family.text.vocab_size, settings.grammar_timeout)
            on_failure.callback(self._grammars.close)
        self._facts = card.model_facts(settings, folder, family, self._vocabulary, tokenizer.eos_token_id)

    def load(self, memory_bytes: int, ranks: Ranks | None) -> _Tensors:
        """Only the weights that the roles need. A tower is not split."""
        family, tensors = self._family, _Tensors(self._settings, self._folder, self._family, self._device)
        if isinstance(family, TowerFamily) and self._roles != "d":
            tensors.pools["embeddings"] = pools.embedding_pool(family, tensors.weights, self._facts.max_model_len)
            if "e" in self._roles:
                tensors.tower = family.tower(tensors.weights, self._processor)
                tensors.weights.check_all_taken(family.tower_weights)
        if self._roles != "e":
            tensors.load_decoder(memory_bytes, ranks)
        return tensors

    def assemble(self, worker_id: str, tensors: _Tensors, ranks: Ranks | None) -> Worker:
        settings, family, runner, facts = self._settings, self._family, tensors.runner, self._facts
        leases, pace = Leases(settings.lease_timeout), _pace(settings, self._device)
        make_transfers: Callable[..., Transfers] = Transfers
        if ranks:
            ranks.gather(worker_id)
            make_transfers = partial(SplitTransfers, ranks)
        transfers = make_transfers(worker_id, tensors.pools, leases.stamps, settings.lease_timeout)
        sizes = {name: len(pool) - 1 for name, pool in tensors.pools.items()}
        kv, embeddings = (
            Pages(size, settings.prefix_cache) for size in (sizes.get("kv", 0), sizes.get("embeddings", 0))
        )
        site = Site(worker_id, kv, embeddings, leases, transfers)

        roles: list[Role] = []
        if tensors.tower:
            if runs_triton(self._device):
                towers.warm_up(tensors.tower, family, self._processor)
            else:
                attention_cpu.kernel()
            encode = partial(towers.encode, tensors.tower, tensors.pools["embeddings"])
            roles.append(Encoder(site, self._preparers, encode, *pace.towers))
        if runner and "p" in self._roles:
            roles.append(Prefill(site, family, Outputs(runner, facts.vocabulary), *pace.chunks, runner.state_pages))
        if runner and self._grammars:
            selector = Selector(runner, facts.vocabulary, site.fail)
            selector.warm_up()
            draft_rows = pace.draft_rows * settings.drafts
            start = family.generation_config(self._folder).decoder_start_token_id if facts.encoder_decoder else None
            limits = (settings.max_rows, start, family.short_context, draft_rows, runner.state_pages)
            roles.append(Decode(site, selector, self._vocabulary, self._grammars, self._processors, *limits))
        for helper in (self._grammars, self._preparers):
            if helper:
                helper.wait_ready()
        own_card = pb.Card(
            peer=transfers.identity(),
            fingerprint=card.fingerprint(settings, self._folder, tensors.weights, self._vocabulary),
            model=facts,
            page_tokens=PAGE,
            kv_tokens=kv.total * PAGE,
            state_pages=runner.state_pages if runner else 0,
            embedding_tokens=embeddings.total * PAGE,
        )
        worker = Worker(own_card, self._roles, site, roles, runner, self._device, tensors.devices)
        if ranks:
            ranks.handlers["drain"], ranks.patience = worker.drain, settings.freeze_timeout
        return worker
