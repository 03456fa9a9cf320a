"""A router's view of one worker, and the gRPC stream that keeps it current."""

import asyncio
import logging
from collections import OrderedDict
from typing import Protocol

import grpc

from tercet_common import secret
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb
from tercet_proto.workers_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


class Link:
    """Plain state: whoever carries the messages waits for `has_orders` and calls `take_orders`."""

    def __init__(self, card: pb.Card, status: api.WorkerStatus) -> None:
        self.id = card.peer.id
        self.card = card
        self.roles = status.roles
        self.status = status
        self.paired = False
        self.published = False
        """Whether its status goes into this router's metrics. Each worker picks one router for that."""
        self.load = 0
        """This router's attempts here."""
        self.backlog = 0
        """The prompt tokens that they still have to compute here."""
        self.remembered: OrderedDict[int, None] = OrderedDict()
        """Prefixes and images that were sent here, and so may be cached; the oldest first."""
        self.introduced: set[str] = set()
        self.has_orders = asyncio.Event()
        self._orders = pb.Orders()

    def send(self, signal: pb.Signal) -> None:
        self._orders.signals.append(signal)
        self.has_orders.set()

    def introduce(self, peer: "Link") -> None:
        if peer.id not in self.introduced:
            self.introduced.add(peer.id)
            if peer.id in self._orders.lost_peers:
                self._orders.lost_peers.remove(peer.id)
            self._orders.peers.append(peer.card.peer)
            self.has_orders.set()

    def report_lost(self, peer: "Link") -> None:
        self.introduced.discard(peer.id)
        self._orders.lost_peers.append(peer.id)
        self.has_orders.set()

    def take_orders(self) -> pb.Orders:
        self.has_orders.clear()
        orders, self._orders = self._orders, pb.Orders()
        return orders


class Listener(Protocol):
    def joined(self, link: Link) -> None: ...
    def heard(self, link: Link, reports: pb.Reports) -> None: ...
    def lost(self, link: Link) -> None: ...


async def attach(address: str, listener: Listener, patience: float) -> None:
    """Carry one worker's stream until it breaks, or has been silent for `patience` seconds."""
    link: Link | None = None
    host, silence = address.rpartition(":")[0].strip("[]"), 0.0

    async def write(link: Link) -> None:
        while await link.has_orders.wait():
            await call.write(link.take_orders())

    async def watch() -> None:
        nonlocal silence
        tick = min(1.0, patience / 8)  # counted in ticks, so that this router's own pauses do not count
        while silence < patience:
            await asyncio.sleep(tick)
            silence += tick
        raise TimeoutError(f"silent for {patience:g} s")

    async with grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS) as channel:
        call = WorkerStub(channel).Attach(metadata=secret.metadata())
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(watch())
                card = None
                async for reports in call:
                    silence = 0
                    if reports.HasField("status"):
                        reports.status.host = host
                    if link:
                        listener.heard(link, reports)
                    elif card is None:
                        card = reports.card
                    if card is not None and not link and reports.HasField("status"):
                        link = Link(card, reports.status)
                        link.published = reports.publish_status
                        listener.joined(link)
                        tasks.create_task(write(link))
                raise EOFError("it closed the stream")
        except* (grpc.RpcError, asyncio.InvalidStateError, TimeoutError, EOFError) as errors:
            if link:
                error = errors.exceptions[0]
                reason = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
                level = logging.INFO if link.status.state == "draining" else logging.WARNING
                log.log(level, "worker %s is gone: %s", link.id, reason)
        finally:
            call.cancel()
            if link:
                listener.lost(link)
