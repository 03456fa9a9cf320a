"""Reading other workers' pages over NIXL, on the one thread that owns the agent."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from nixl import _bindings as nixl

from tercet_proto import workers_pb2 as pb

log = logging.getLogger(__name__)

PoolName = Literal["kv", "embeddings"]
_MOST_READS = 256
_POLL_SECONDS = 1e-4


class TransferError(Exception):
    """What was read must not be used."""


@dataclass(slots=True)
class _Read:
    peer: str
    pool: PoolName
    offer: pb.Offer
    pages: Sequence[int]
    deadline: float
    done: Future[int] = field(default_factory=Future)
    handle: int | None = None
    confirming: bool = False


class Transfers:
    def __init__(self, name: str, pools: dict[PoolName, torch.Tensor], stamps: np.ndarray, timeout: float) -> None:
        self._pools = pools
        self._timeout = timeout
        self._seen_stamps = np.zeros(_MOST_READS, np.uint64)
        self._peers: dict[str, pb.Peer] = {}
        self._waiting: list[_Read] = []
        self._active: dict[int, _Read] = {}  # by place in _seen_stamps
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._identity: Future[pb.Peer] = Future()
        self._thread = threading.Thread(target=self._run, args=(name, stamps), name="transfers", daemon=True)
        self._thread.start()

    def identity(self) -> pb.Peer:
        return self._identity.result()

    def meet(self, peer: pb.Peer) -> None:
        self._orders.put(partial(self._meet, peer))

    def forget(self, peer: str) -> None:
        self._orders.put(partial(self._forget, peer))

    def read(self, peer: str, pool: PoolName, offer: pb.Offer, pages: Sequence[int]) -> Future[int]:
        """Copy the offered pages into `pages`. The result is the bytes read; until it is in, the pages are in use."""
        read = _Read(peer, pool, offer, pages, time.monotonic() + self._timeout)
        self._orders.put(lambda: self._waiting.append(read))
        return read.done

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _run(self, name: str, stamps: np.ndarray) -> None:
        try:
            self._identity.set_result(self._open(name, stamps))
        except Exception as error:
            self._identity.set_exception(error)
            return
        while True:
            try:
                order = self._orders.get(timeout=_POLL_SECONDS if self._active or self._waiting else None)
            except queue.Empty:
                pass
            else:
                if order is None:
                    del self._agent  # which closes its connections, before the pools can go
                    return
                order()
            while self._waiting and len(self._active) < _MOST_READS:
                place = next(place for place in range(_MOST_READS) if place not in self._active)
                self._active[place] = self._waiting.pop(0)
            for place, read in list(self._active.items()):
                try:
                    self._advance(place, read)
                except Exception as error:  # NIXL's errors have no common base
                    self._finish(place, TransferError(f"reading from worker {read.peer} failed: {error}"))

    def _open(self, name: str, stamps: np.ndarray) -> pb.Peer:
        # NIXL's Python wrapper fixes the progress thread's delay at 0, which spins a core, so its bindings are used.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 100_000
        regions = {}
        for pool, tensor in self._pools.items():
            if tensor.is_cuda:
                torch.cuda.set_device(tensor.device)
                torch.cuda.synchronize()  # gives this thread the context, which UCX looks for
            regions[pool] = pb.Region(address=tensor.data_ptr(), gpu=tensor.device.index if tensor.is_cuda else None)
        self._agent = nixl.nixlAgent(name, config)
        self._agent.createBackend("UCX", {})
        memory = [(regions[pool], tensor.nbytes) for pool, tensor in self._pools.items()]
        memory += [(pb.Region(address=array.ctypes.data), array.nbytes) for array in (stamps, self._seen_stamps)]
        for region, size in memory:
            self._agent.registerMem(nixl.nixlRegDList(_segment(region), [(region.address, size, region.gpu, "")]), [])
        return pb.Peer(
            id=name,
            nixl_metadata=self._agent.getLocalMD(),
            kv=regions.get("kv"),
            embeddings=regions.get("embeddings"),
            stamps=pb.Region(address=stamps.ctypes.data),
        )

    def _meet(self, peer: pb.Peer) -> None:
        if peer.id in self._peers or peer.id == self.identity().id:
            return
        try:
            self._agent.loadRemoteMD(peer.nixl_metadata)
            self._peers[peer.id] = peer
        except Exception as error:
            log.warning("cannot reach worker %s over NIXL: %s", peer.id, error)

    def _forget(self, peer: str) -> None:
        if self._peers.pop(peer, None):
            try:
                self._agent.invalidateRemoteMD(peer)
            except nixl.nixlNotFoundError:  # NIXL drops a peer by itself when it sees the connection break
                log.debug("worker %s was already disconnected", peer)
        for place in [place for place, read in self._active.items() if read.peer == peer]:
            self._finish(place, TransferError(f"worker {peer} is gone"))

    def _advance(self, place: int, read: _Read) -> None:
        """Read the pages, then the lease's stamp."""
        if read.peer not in self._peers:
            raise TransferError("it is gone")
        peer, page_bytes = self._peers[read.peer], self._pools[read.pool][0].nbytes
        if read.handle is None:
            ours, theirs = getattr(self.identity(), read.pool), getattr(peer, read.pool)
            status = self._post(read, ours, read.pages, theirs, read.offer.pages, page_bytes)
        else:
            status = self._agent.getXferStatus(read.handle)
        if status == nixl.NIXL_SUCCESS and not read.confirming:
            read.confirming = True
            seen = pb.Region(address=self._seen_stamps.ctypes.data)
            status = self._post(read, seen, [place], peer.stamps, [read.offer.lease.slot], self._seen_stamps.itemsize)
        if status != nixl.NIXL_SUCCESS:
            if time.monotonic() > read.deadline:
                self._forget(read.peer)  # closing the connection is what stops a read that is under way
                self._meet(peer)
        elif self._seen_stamps[place] != read.offer.lease.stamp:
            raise TransferError("the lease ran out")
        else:
            self._finish(place, page_bytes * len(read.pages))

    def _post(
        self, read: _Read, ours: pb.Region, into: Sequence[int], theirs: pb.Region, source: Sequence[int], size: int
    ) -> Any:
        self._release(read)
        local, remote = np.array(into, np.int64), np.array(source, np.int64)
        starts = np.flatnonzero(np.r_[True, (np.diff(local) != 1) | (np.diff(remote) != 1)])
        sizes = np.diff(starts, append=len(local)) * size
        lists = []
        for region, pages in ((ours, local), (theirs, remote)):
            pieces = np.stack([region.address + pages[starts] * size, sizes, np.full_like(sizes, region.gpu)], axis=1)
            lists.append(nixl.nixlXferDList(_segment(region), pieces.astype(np.uint64)))
        read.handle = self._agent.createXferReq(nixl.NIXL_READ, *lists, read.peer, "", [])
        return self._agent.postXferReq(read.handle, "")

    def _release(self, read: _Read) -> None:
        handle, read.handle = read.handle, None
        if handle is not None:
            self._agent.releaseXferReq(handle)

    def _finish(self, place: int, outcome: int | TransferError) -> None:
        read = self._active.pop(place)
        try:
            self._release(read)
        except Exception as error:
            log.warning("NIXL did not release a read from worker %s: %s", read.peer, error)
        if isinstance(outcome, TransferError):
            read.done.set_exception(outcome)
        else:
            read.done.set_result(outcome)


def _segment(region: pb.Region) -> Any:
    return nixl.VRAM_SEG if region.HasField("gpu") else nixl.DRAM_SEG
