"""One try at a request: the workers that it needs, and the post between them."""

import secrets
from typing import Any

from tercet_proto import workers_pb2 as pb
from tercet_router.links import Link
from tercet_router.placement import Route


class Attempt:
    def __init__(self, request_id: str) -> None:
        self.id = secrets.randbits(64)
        self.encoder: Link | None = None
        self.described = False
        self.route: Route | None = None
        self.links: dict[str, Link] = {}
        """The workers that it still needs."""
        self.reached: set[Link] = set()
        """Those of them that have heard of it."""
        self._request_id = request_id
        self._backlog = 0
        self._unread_offers = 0
        self._all_offered = False

    def describe(self, encoder: Link, describe: pb.Describe) -> None:
        self.encoder = encoder
        self._enlist(encoder)
        self._send(encoder, describe=describe, request_id=self._request_id)

    def start(self, route: Route, job: pb.Job, tokens_to_compute: int) -> None:
        self.route = route
        for link in filter(None, route):
            self._enlist(link)
        self._backlog = tokens_to_compute
        route.prefill.backlog += tokens_to_compute
        job.encoder = route.encoder.id if route.encoder else ""
        job.prefill = route.prefill.id
        self._send(route.decode, job=job, request_id=self._request_id)

    def relay(self, sender: Link, signal: pb.Signal) -> None:
        receiver = self.links.get(signal.receiver)
        if receiver is None or self.route is None:
            return
        kind = signal.WhichOneof("kind")
        if kind in ("kv_offer", "embedding_offer"):
            receiver.introduce(sender)
        elif kind in ("prefill", "embed"):
            signal.request_id = self._request_id
        self.reached.add(receiver)
        receiver.send(signal)
        if kind == "kv_offer":
            self._unread_offers += 1
            self._all_offered = signal.kv_offer.HasField("handoff")
        elif kind == "release" and sender is self.route.decode and receiver is self.route.prefill:
            self._unread_offers -= 1
            if self._all_offered and not self._unread_offers:
                self.leave_to_decode()

    def leave_to_decode(self) -> None:
        """Decode has the whole prompt: the other workers may forget the attempt, and their loss no longer harms it."""
        if self.route:
            self.route.prefill.backlog -= self._backlog
            self._backlog = 0
            for link in [link for link in self.links.values() if link is not self.route.decode]:
                self._dismiss(link)

    def end(self) -> None:
        self.leave_to_decode()
        for link in list(self.links.values()):
            self._dismiss(link)

    def _enlist(self, link: Link) -> None:
        if link.id not in self.links:
            self.links[link.id] = link
            link.load += 1

    def _dismiss(self, link: Link) -> None:
        del self.links[link.id]
        link.load -= 1
        if link in self.reached:
            self._send(link, end=pb.End())
            self.reached.remove(link)

    def _send(self, link: Link, **kind: Any) -> None:
        self.reached.add(link)
        link.send(pb.Signal(attempt=self.id, receiver=link.id, **kind))
