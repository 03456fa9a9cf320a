"""Reading other workers' pages over NIXL, on the one thread that owns the agent.

NIXL cannot stop a read: after its handle is released and its peer removed, what a stalled owner sends still lands in
the pages. So a read that has been posted ends only when NIXL says so, and its peer stays connected until then.
"""

import contextlib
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

from tercet_core.lanes import Meter
from tercet_core.pieces import Leg, kv_legs, whole_pages
from tercet_proto import workers_pb2 as pb

log = logging.getLogger(__name__)

PoolName = Literal["kv", "embeddings"]
_MOST_READS = 256
_PLACES = 16 * _MOST_READS  # with those from lost peers
_POLL_SECONDS = 1e-4


class TransferError(Exception):
    """What was read must not be used."""


@dataclass(slots=True)
class _Read:
    peer: str
    pool: PoolName
    offer: pb.Offer
    pages: Sequence[int]
    asked: float
    done: Future[int] = field(default_factory=Future)
    handle: int | None = None
    posted: int = 0  # legs


@dataclass(slots=True)
class _Owner:
    peer: pb.Peer
    legs: dict[PoolName, list[Leg]]
    agents: list[str] = field(default_factory=list)  # that are connected
    gone: bool = False


class Transfers:
    def __init__(
        self,
        name: str,
        pools: dict[PoolName, torch.Tensor],
        stamps: np.ndarray,
        timeout: float,
        rank: int = 0,
        first_head: int = 0,
    ) -> None:
        """`name` is the worker's. The KV pool is [pages, this rank's KV heads, ...]."""
        self.meter = Meter()
        self._pools = pools
        self._stamps = stamps
        self._rank, self._first_head = rank, first_head
        self._timeout = timeout
        self._seen_stamps = np.zeros(_PLACES, np.uint64)
        self._peers: dict[str, _Owner] = {}
        self._waiting: list[_Read] = []
        self._active: dict[int, _Read] = {}  # by place in _seen_stamps
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._identity: Future[pb.Peer] = Future()
        self._thread = threading.Thread(target=self._run, args=(name,), name="transfers", daemon=True)
        self._thread.start()

    def identity(self) -> pb.Peer:
        return self._identity.result()

    def meet(self, peer: pb.Peer) -> None:
        self._orders.put(partial(self._meet, peer))

    def forget(self, peer: str) -> None:
        self._orders.put(partial(self._forget, peer))

    def read(self, peer: str, pool: PoolName, offer: pb.Offer, pages: Sequence[int]) -> Future[int]:
        """Copy the offered pages into `pages`. The result is the bytes read; until it is in, the pages are in use."""
        read = _Read(peer, pool, offer, pages, time.monotonic())
        self._orders.put(lambda: self._waiting.append(read))
        return read.done

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _run(self, name: str) -> None:
        try:
            self._identity.set_result(self._open(name))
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
            while self._waiting and self._has_room():
                place = next(place for place in range(_PLACES) if place not in self._active)
                self._active[place] = self._waiting.pop(0)
            for place, read in list(self._active.items()):
                try:
                    self._advance(place, read)
                except Exception as error:  # NIXL's errors have no common base
                    self._finish(place, TransferError(f"reading from worker {read.peer} failed: {error}"))
                    if (owner := self._peers.get(read.peer)) and (owner.gone or not isinstance(error, TransferError)):
                        self._disconnect(owner)

    def _has_room(self) -> bool:
        """Reads from a lost peer may never end, so they do not count."""
        lost = {peer for peer, owner in self._peers.items() if owner.gone}
        stuck = sum(read.peer in lost for read in self._active.values()) if lost else 0
        return len(self._active) < min(_MOST_READS + stuck, _PLACES)

    def _open(self, name: str) -> pb.Peer:
        # NIXL's Python wrapper fixes the progress thread's delay at 0, which spins a core, so its bindings are used.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 100_000
        regions = {}
        for pool, tensor in self._pools.items():
            if tensor.is_cuda:
                torch.cuda.set_device(tensor.device)
                torch.cuda.synchronize()  # gives this thread the context, which UCX looks for
            regions[pool] = pb.Region(address=tensor.data_ptr(), gpu=tensor.device.index if tensor.is_cuda else None)
        self._agent = nixl.nixlAgent(agent := f"{name}/{self._rank}", config)
        self._agent.createBackend("UCX", {})
        stamps, kv = self._stamps, self._pools.get("kv")
        memory = [(regions[pool], tensor.nbytes) for pool, tensor in self._pools.items()]
        memory += [(pb.Region(address=array.ctypes.data), array.nbytes) for array in (stamps, self._seen_stamps)]
        for region, size in memory:
            self._agent.registerMem(nixl.nixlRegDList(_segment(region), [(region.address, size, region.gpu, "")]), [])
        rank = pb.Rank(
            agent=agent,
            nixl_metadata=self._agent.getLocalMD(),
            kv=regions.get("kv"),
            first_head=self._first_head,
            heads=0 if kv is None else kv.shape[1],
        )
        return pb.Peer(
            id=name, ranks=[rank], embeddings=regions.get("embeddings"), stamps=pb.Region(address=stamps.ctypes.data)
        )

    def _meet(self, peer: pb.Peer) -> None:
        own = self._identity.result()
        if known := self._peers.get(peer.id):
            known.gone = False
        if known or peer.id == own.id:
            return
        owner = self._peers[peer.id] = _Owner(peer, {})
        if "kv" in self._pools:
            owner.legs["kv"] = kv_legs(own.ranks[0], self._rank, peer.ranks, self._pools["kv"][0, 0].nbytes)
        if "embeddings" in self._pools:
            page_bytes = self._pools["embeddings"][0].nbytes
            owner.legs["embeddings"] = [whole_pages(own.embeddings, peer.embeddings, page_bytes)]
        try:
            self._connect(owner)
        except Exception as error:
            log.warning("cannot reach worker %s over NIXL: %s", peer.id, error)
            self._disconnect(owner)

    def _forget(self, peer: str) -> None:
        if owner := self._peers.get(peer):
            owner.gone = True
            self._disconnect(owner)

    def _connect(self, owner: _Owner) -> None:
        for rank in {0, *(leg.rank for leg in owner.legs.get("kv", ()))}:
            self._agent.loadRemoteMD(owner.peer.ranks[rank].nixl_metadata)
            owner.agents.append(owner.peer.ranks[rank].agent)

    def _disconnect(self, owner: _Owner) -> None:
        """Left to the last of its reads that are under way, if there are any. The next read connects again."""
        if any(read.handle and read.peer == owner.peer.id for read in self._active.values()):
            return
        while owner.agents:
            with contextlib.suppress(nixl.nixlNotFoundError):  # NIXL drops a peer when it sees the connection break
                self._agent.invalidateRemoteMD(owner.agents.pop())
        if owner.gone:
            del self._peers[owner.peer.id]

    def _advance(self, place: int, read: _Read) -> None:
        """Read the pages from each rank that holds some of our heads, then the lease's stamp."""
        status = nixl.NIXL_SUCCESS if read.handle is None else self._agent.getXferStatus(read.handle)
        while status == nixl.NIXL_SUCCESS:
            if not (owner := self._peers.get(read.peer)) or owner.gone:
                raise TransferError("it is gone")
            peer, legs = owner.peer, owner.legs[read.pool]
            if read.posted > len(legs):
                if self._seen_stamps[place] != read.offer.lease.stamp:
                    raise TransferError("the lease ran out")
                return self._finish(place, self._pools[read.pool][0].nbytes * len(read.pages))
            if time.monotonic() > read.asked + self._timeout:
                raise TransferError(f"it took over {self._timeout:g} s")
            if not owner.agents:
                self._connect(owner)
            if read.posted < len(legs):
                status = self._post(read, peer, legs[read.posted], read.pages, read.offer.pages)
            else:
                seen = pb.Region(address=self._seen_stamps.ctypes.data)
                stamp = whole_pages(seen, peer.stamps, self._seen_stamps.itemsize)
                status = self._post(read, peer, stamp, [place], [read.offer.lease.slot])

    def _post(self, read: _Read, peer: pb.Peer, leg: Leg, into: Sequence[int], source: Sequence[int]) -> Any:
        self._release(read)
        sides = zip((leg.ours, leg.theirs), leg.pieces(into, source), strict=True)
        lists = [nixl.nixlXferDList(_segment(side.pool), pieces.astype(np.uint64)) for side, pieces in sides]
        read.handle = self._agent.createXferReq(nixl.NIXL_READ, *lists, peer.ranks[leg.rank].agent, "", [])
        read.posted += 1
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
            self.meter.add(outcome, read.asked)
            read.done.set_result(outcome)


def _segment(region: pb.Region) -> Any:
    return nixl.VRAM_SEG if region.HasField("gpu") else nixl.DRAM_SEG
