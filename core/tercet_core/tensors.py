"""What one rank holds on its device: weights, pools and the runner."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from tercet_common.settings import Settings
from tercet_core import card, pools
from tercet_core.kernels import fp8
from tercet_core.models.family import Family, TowerFamily
from tercet_core.models.weights import Weights
from tercet_core.parallel.collectives import Collectives
from tercet_core.parallel.ranks import Ranks
from tercet_core.parallel.shard import Shard
from tercet_core.parallel.split import SplitRunner
from tercet_core.runner import Runner
from tercet_core.transfer import PoolName

_NCCL_BYTES = 1 << 30


class Tensors:
    def __init__(self, settings: Settings, folder: Path, family: Family, device: torch.device) -> None:
        self._settings, self._family, self._device = settings, family, device
        self._on_gpu = device.type == "cuda"
        dtype = getattr(torch, settings.dtype.replace("auto", "bfloat16" if self._on_gpu else "float32"))
        files = [] if settings.load_format == "dummy" else family.files(folder)
        self.weights = Weights(files, family.renames, dtype, device)
        self.pools: dict[PoolName, torch.Tensor] = {}
        self.first_head = 0
        self.devices = [str(device)]
        """Of all ranks."""

    def pages(self, name: PoolName) -> int:
        """Without the one for padding."""
        return len(self.pools[name]) - 1 if name in self.pools else 0

    def add_embedding_pool(self, context: int) -> None:
        if isinstance(self._family, TowerFamily):
            self.pools["embeddings"] = pools.embedding_pool(self._family, self.weights, context)

    def load_decoder(self, memory_bytes: int, step_tokens: int, ranks: Ranks | None) -> Runner:
        """Call this last: the KV pool gets what memory is left, on the rank that has least."""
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
        room -= pools.step_bytes(family, weights, step_tokens, settings.max_rows)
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
        embeddings = self.pools.get("embeddings")
        runner = make_runner(model, kv, embeddings, dtype=weights.dtype, max_rows=settings.max_rows, padded=padded)
        runner.warm_up()
        return runner
