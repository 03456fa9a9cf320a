"""A worker's post: signals from routers and from itself go to its roles, and reports go to each attempt's router."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tercet_common.port import Port
from tercet_core.lanes import LANES
from tercet_core.site import Role, Site
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb

_OPENING = ("describe", "job", "prefill", "embed")


class Post:
    def __init__(self, port: Port, site: Site, roles: Sequence[Role], about: api.WorkerStatus) -> None:
        """`about` has the fields of the worker's status that never change."""
        self.router_of: dict[int, int] = {}
        """For each attempt here."""
        self._port = port
        self._site = site
        self._roles = roles
        self._about = about
        self._handlers = {kind: getattr(role, f"on_{kind}") for role in roles for kind in role.signals}
        self._told: dict[int, dict[str, Any]] = {}  # the status that each router has

    def listen(self) -> None:
        """Take in what routers have sent and other threads have finished."""
        for router, orders in self._port.receive():
            if orders is None:
                self._lose(router)
            else:
                self._obey(router, orders)
        while self._site.finished_elsewhere:
            self._site.finished_elsewhere.popleft()()
            self.deliver()
        self._site.leases.expire()

    def _obey(self, router: int, orders: pb.Orders) -> None:
        self._told.setdefault(router, {})
        for peer in orders.peers:
            self._site.transfers.meet(peer)
        for lost in orders.lost_peers:
            self._site.transfers.forget(lost)
        for signal in orders.signals:
            kind = signal.WhichOneof("kind")
            if kind in _OPENING:
                self.router_of[signal.attempt] = router
                self._site.request_ids[signal.attempt] = signal.request_id
            self._handle(signal)
            self.deliver()
            if kind == "end":
                self.router_of.pop(signal.attempt, None)

    def _lose(self, router: int) -> None:
        self._told = {other: {} for other in self._told if other != router}  # the first may be another now
        for attempt in [attempt for attempt, owner in self.router_of.items() if owner == router]:
            self._handle(pb.Signal(attempt=attempt, end=pb.End()))
            del self.router_of[attempt]

    def deliver(self) -> None:
        """Hand over the signals that the worker has sent itself."""
        while self._site.own_signals:
            self._handle(self._site.own_signals.popleft())

    def _handle(self, signal: pb.Signal) -> None:
        kind = signal.WhichOneof("kind")
        if kind == "end":
            self._site.request_ids.pop(signal.attempt, None)
            self._site.leases.end(signal.attempt)
            for role in self._roles:
                role.end(signal.attempt)
        elif kind == "release":
            self._site.leases.release(signal.release.lease)
        elif signal.attempt in self.router_of:
            try:
                self._handlers[kind](signal)
            except Exception as error:
                self._site.fail(signal.attempt, error)

    def report(self, draining: bool) -> None:
        """Send each router one message with all that is new to it."""
        site = self._site
        reports: dict[int, pb.Reports] = defaultdict(pb.Reports)
        for signal in site.signals:
            if signal.attempt in self.router_of:
                reports[self.router_of[signal.attempt]].signals.append(signal)
            else:
                site.leases.end(signal.attempt)  # an offer that was still being written when its attempt ended
        for tokens in site.tokens:
            if tokens.attempt in self.router_of:
                reports[self.router_of[tokens.attempt]].tokens.append(tokens)
        site.signals.clear()
        site.tokens.clear()
        status: dict[str, Any] = {
            "state": "draining" if draining else "ready",
            "requests": len(self.router_of),
            "pages_held": site.kv.held + site.embeddings.held,
            "leases": len(site.leases),
            "bytes_received": site.bytes_received,
            "transport": LANES.transport,
            "bandwidth": site.transfers.meter.bytes_a_second,
        }
        for router, told in self._told.items():
            if told != status:
                reports[router].status.CopyFrom(self._about)
                reports[router].status.MergeFrom(api.WorkerStatus(**status))
                reports[router].publish_status = router == next(iter(self._told))
                self._told[router] = status
        for router, report in reports.items():
            self._port.send(router, report)
