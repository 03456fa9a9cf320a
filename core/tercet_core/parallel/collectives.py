"""What a worker's ranks do to tensors together: over NCCL between GPUs, else over gloo."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.parallel.ranks import Ranks

# The ranks share a host, so nothing listens beyond it. They watch each other, and need no timeout here.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket", "NCCL_RAS_ENABLE": "0"}
_TIMEOUT = timedelta(days=1)


class Collectives:
    """Each is queued on the current stream like any kernel, so a CUDA graph can hold it."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        os.environ.update(_LOOPBACK)
        self._number, self._size = number, size = ranks.number, ranks.size
        gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        kinds, gpus = zip(*ranks.gather((gpu and gpu.name, gpu and str(gpu.uuid))), strict=True)
        if len(set(kinds)) > 1:  # rank 0 plans each step for its own kind
            raise StartError(f"A worker's ranks need GPUs of one kind, but have: {', '.join(map(str, kinds))}.")
        self.nccl = gpu is not None and len(set(gpus)) == size
        """It takes no two ranks on one GPU."""
        store = dist.FileStore(ranks.shared_file)
        self._group: Any
        if self.nccl:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            self._group = dist.ProcessGroupNCCL(store, number, size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, number, size, _TIMEOUT)
        self._nothing = torch.zeros(1, device=device)

    def sum(self, x: Tensor) -> Tensor:
        _run(self._group.allreduce, dist.AllreduceOptions(), [x])
        return x

    def spread(self, x: Tensor) -> Tensor:
        """Rank 0's `x` overwrites the others'."""
        _run(self._group.broadcast, dist.BroadcastOptions(), [x])
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's on rank 0, and nothing on the others."""
        shares = [] if self._number else list(x.new_empty(self._size, *x.shape))
        _run(self._group.gather, dist.GatherOptions(), [shares] if shares else [], [x])
        return shares

    def fence(self) -> None:
        """No rank's device gets past this before all have come to it."""
        self.sum(self._nothing)


def _run(collective: Any, options: Any, *tensors: Any) -> None:
    options.asyncOp = False
    if (work := collective(*tensors, options)) is not None:
        work.wait()
