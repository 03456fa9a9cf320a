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
from tercet_core import card
from tercet_core.devices import runs_triton
from tercet_core.kernels.launch import compile_kernels
from tercet_core.leases import Leases
from tercet_core.models.family import TowerFamily, VisionFamily, family_of
from tercet_core.models.vision import Tower
from tercet_core.models.weights import Weights
from tercet_core.pages import PAGE, Pages
from tercet_core.parallel.ranks import Ranks
from tercet_core.parallel.shard import Shard
from tercet_core.parallel.split import Follower, SplitTransfers
from tercet_core.runner import Runner
from tercet_core.site import Role, Site
from tercet_core.tensors import Tensors
from tercet_core.transfer import Transfers
from tercet_core.worker import Worker
from tercet_decode.decode import Decode
from tercet_decode.grammars import GrammarCompiler
from tercet_decode.intake import Intake
from tercet_decode.processors import load_processors
from tercet_decode.selection import Selector
from tercet_encoder import towers
from tercet_encoder.encoder import Budget, Encoder
from tercet_prefill.outputs import Outputs
from tercet_prefill.prefill import Prefill
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb


@dataclass(frozen=True)
class _Pace:
    """How much a step takes on: alone, and beside decoding, which should stay smooth."""

    chunks: tuple[int, int]
    towers: tuple[Budget, Budget]
    draft_rows: int
    """Up to this many rows, a step costs little more than with one."""


_GPU = _Pace((8192, 2048), (Budget(4096, 1e14), Budget(1024, 8e12)), 32)
_CPU = _Pace((1024, 256), (Budget(1, 4e10), Budget(1, 3e10)), 12)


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
        worker = _Builder(settings, folder, roles, device, on_failure).build(worker_id, memory_bytes, ranks)
        on_failure.pop_all()
    if ranks:
        ranks.handlers["drain"], ranks.patience = worker.drain, settings.freeze_timeout
    return worker


@torch.inference_mode()
def build_follower(settings: Settings, folder: Path, gpu: int | None, memory_bytes: int, rank: Rank) -> Follower:
    """Any other rank. It has its share of the language model and of the KV pool, and no role."""
    ranks = Ranks(rank)
    with _starting(gpu, ranks) as device:
        tensors = Tensors(settings, folder, family_of(folder), device)
        tensors.add_embedding_pool(1)
        runner = tensors.load_decoder(memory_bytes, _pace(settings, device).chunks[0], ranks)
        worker_id, own = ranks.gather("")[0], (rank.number, tensors.first_head)
        no_stamps = np.zeros(1, np.uint64)
        transfers = Transfers(worker_id, {"kv": tensors.pools["kv"]}, no_stamps, settings.lease_timeout, *own)
        return Follower(ranks, runner, transfers)


@contextlib.contextmanager
def _starting(gpu: int | None, ranks: Ranks | None) -> Iterator[torch.device]:
    device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
    threads = torch.get_num_threads() if gpu is None else 1
    # Helpers import their libraries meanwhile, and a thread that waits for a core keeps all the others spinning.
    torch.set_num_threads(max(threads // 2, 1))
    try:
        try:
            if gpu is not None:
                torch.cuda.set_device(device)
                torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, in mid-step
            yield device
        except torch.OutOfMemoryError as error:
            message = f"{device} is out of memory. Use fewer workers, or a smaller --kv-cache-tokens."
            raise StartError(message) from error
    except Exception as error:
        if ranks:
            ranks.give_up(error)
        raise
    finally:
        torch.set_num_threads(threads)


def _pace(settings: Settings, device: torch.device) -> _Pace:
    pace = _GPU if device.type == "cuda" else _CPU
    return replace(pace, chunks=(settings.prefill_chunk,) * 2) if settings.prefill_chunk else pace


class _Builder:
    def __init__(
        self, settings: Settings, folder: Path, letters: str, device: torch.device, on_failure: contextlib.ExitStack
    ) -> None:
        """Starts the helper processes first, so that they get ready while the model loads."""
        self._settings, self._folder, self._letters, self._device = settings, folder, letters, device
        self._pace = _pace(settings, device)
        self._family = family = family_of(folder)
        self._processors = load_processors(settings.logits_processor) if "d" in letters else {}
        self._grammars = self._preparers = self._processor = None
        if "e" in letters and isinstance(family, VisionFamily):
            from tercet_encoder.preparer import Preparer  # slow, and of no use to the other roles

            processes = min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)
            self._preparers = Sandbox(Preparer, (folder, settings), processes)
            on_failure.callback(self._preparers.close)
            self._processor = family.processor(folder)
        tokenizer = self._processor.tokenizer if self._processor else load_tokenizer(folder)
        self._vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        if "d" in letters:
            self._grammars = GrammarCompiler(self._vocabulary, family.text.vocab_size, settings.grammar_timeout)
            on_failure.callback(self._grammars.close)
        self._facts = card.model_facts(settings, folder, family, self._vocabulary, tokenizer.eos_token_id)
        self._tensors = Tensors(settings, folder, family, device)

    def build(self, worker_id: str, memory_bytes: int, ranks: Ranks | None) -> Worker:
        """Loads only the weights that the roles need. A tower is not split."""
        family, tensors, tower, runner = self._family, self._tensors, None, None
        if self._letters != "d":
            tensors.add_embedding_pool(self._facts.max_model_len)
        if "e" in self._letters and isinstance(family, TowerFamily):
            tower = family.tower(tensors.weights, self._processor)
            tensors.weights.check_all_taken(family.tower_weights)
        if self._letters != "e":
            runner = tensors.load_decoder(memory_bytes, self._pace.chunks[0], ranks)

        site = self._site(worker_id, ranks)
        roles: list[Role] = [self._encoder(site, tower)] if tower else []
        if runner and "p" in self._letters:
            outputs = Outputs(runner, self._facts.vocabulary)
            roles.append(Prefill(site, family, outputs, budgets=self._pace.chunks, state_pages=runner.state_pages))
        if runner and self._grammars:
            roles.append(self._decode(site, runner, self._grammars))
        for helper in (self._grammars, self._preparers):
            if helper:
                helper.wait_ready()
        return Worker(site, roles, runner, card=self._card(site, runner), about=self._about(site), device=self._device)

    def _site(self, worker_id: str, ranks: Ranks | None) -> Site:
        settings, tensors = self._settings, self._tensors
        leases = Leases(settings.lease_timeout)
        make_transfers: Callable[..., Transfers] = Transfers
        if ranks:
            ranks.gather(worker_id)
            make_transfers = partial(SplitTransfers, ranks)
        transfers = make_transfers(worker_id, tensors.pools, leases.stamps, settings.lease_timeout)
        kv = Pages(tensors.pages("kv"), settings.prefix_cache)
        return Site(worker_id, kv, Pages(tensors.pages("embeddings"), settings.prefix_cache), leases, transfers)

    def _encoder(self, site: Site, tower: Tower) -> Encoder:
        if runs_triton(self._device):
            towers.warm_up(tower, self._family, self._processor)
        else:
            compile_kernels()
        encode = partial(towers.encode, tower, self._tensors.pools["embeddings"])
        return Encoder(site, self._preparers, encode, *self._pace.towers)

    def _decode(self, site: Site, runner: Runner, grammars: GrammarCompiler) -> Decode:
        selector = Selector(runner, self._facts.vocabulary, site.fail)
        selector.warm_up()
        # A draft is a chunk, which in an encoder-decoder attends to nothing. A recurrent state could not take it back.
        drafts = self._settings.drafts and not self._facts.encoder_decoder and not runner.state_pages
        return Decode(
            site,
            Intake(site, self._vocabulary, grammars, self._processors),
            selector,
            max_rows=self._settings.max_rows,
            draft_rows=self._pace.draft_rows if drafts else 0,
            state_pages=runner.state_pages,
            short_context=self._family.short_context,
        )

    def _card(self, site: Site, runner: Runner | None) -> pb.Card:
        return pb.Card(
            peer=site.transfers.identity(),
            fingerprint=card.fingerprint(self._settings, self._folder, self._tensors.weights, self._vocabulary),
            model=self._facts,
            page_tokens=PAGE,
            kv_tokens=site.kv.total * PAGE,
            state_pages=runner.state_pages if runner else 0,
            embedding_tokens=site.embeddings.total * PAGE,
        )

    def _about(self, site: Site) -> api.WorkerStatus:
        return api.WorkerStatus(
            id=site.id,
            roles=self._letters,
            pid=os.getpid(),
            pages_total=site.kv.total + site.embeddings.total,
            device=",".join(self._tensors.devices),
            ranks=len(self._tensors.devices),
        )
