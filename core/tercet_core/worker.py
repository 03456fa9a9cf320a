"""The step loop of a worker, whatever its roles.

On a GPU the host stays a step ahead: it launches the forward pass of step N+1, whose inputs the device takes from its
own selection of step N, and only then waits for step N, commits it and launches the selection of step N+1.
"""

import contextlib
import os
import select
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from tercet_common.port import Port
from tercet_core.batch import Batch
from tercet_core.lanes import LANES
from tercet_core.runner import Runner
from tercet_core.site import Role, Site
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb

_IDLE_MS = 100
_OPENING = ("describe", "job", "prefill", "embed")


class Worker:
    def __init__(
        self,
        card: pb.Card,
        letters: str,
        site: Site,
        roles: Sequence[Role],
        runner: Runner | None,
        device: torch.device,
        devices: Sequence[str] = (),
    ) -> None:
        """`roles` are in the order of a request's way: encoder, prefill, decode. `devices` names every rank's."""
        self.card = card
        self._letters = letters
        self._site = site
        self._roles = roles
        self._runner = runner
        self._device = device
        self._devices = devices
        self._handlers = {kind: getattr(role, f"on_{kind}") for role in roles for kind in role.signals}
        self._router_of: dict[int, int] = {}
        self._told: dict[int, api.WorkerStatus | None] = {}
        self._draining = False
        self._in_flight: list[Callable[[], None]] = []
        self._step_done = torch.cuda.Event() if device.type == "cuda" else None

    def drain(self) -> None:
        self._draining = True
        os.eventfd_write(self._site.alarm, 1)

    @torch.inference_mode()
    def run(self, port: Port) -> None:
        self._port = port
        if self._step_done:
            torch.cuda.set_device(self._device)
        if self._runner:
            self._runner.beat = port.beat
        wakers = select.poll()
        for waker in (port.fileno(), self._site.alarm):
            wakers.register(waker, select.POLLIN)
        try:
            while self._router_of or not self._draining:
                port.beat()
                self._listen()
                if not self._step():
                    wakers.poll(_IDLE_MS)
                    with contextlib.suppress(BlockingIOError):
                        os.eventfd_read(self._site.alarm)
            self._report()
        finally:
            for role in self._roles:
                role.close()
            self._site.transfers.close()

    def _step(self) -> bool:
        """Return whether there may be more to do at once."""
        waited = bool(self._in_flight)
        overlap = self._runner is not None and self._runner.overlaps and not any(r.needs_commit() for r in self._roles)
        if not overlap or (self._step_done and self._step_done.query()):
            self._commit()

        batch = Batch()
        for role in reversed(self._roles):
            role.plan(batch)
            self._deliver()
        self._report()
        hidden = self._runner.forward(batch) if self._runner and batch.size else None
        self._commit()

        worked = False
        for role in self._roles:
            worked |= role.launch(batch, hidden)
            self._deliver()
        self._in_flight, self._site.waiting_for_device = self._site.waiting_for_device, []
        if self._step_done and self._in_flight:
            self._step_done.record()
        self._report()
        return waited or worked or bool(self._in_flight)

    def _commit(self) -> None:
        if not self._in_flight:
            return
        if self._step_done:
            self._step_done.synchronize()
        actions, self._in_flight = self._in_flight, []
        for action in actions:
            action()
        self._deliver()
        self._report()

    def _listen(self) -> None:
        site = self._site
        for router, orders in self._port.receive():
            if orders is None:
                self._told = {other: None for other in self._told if other != router}  # the first may be another now
                for attempt in [attempt for attempt, owner in self._router_of.items() if owner == router]:
                    self._handle(pb.Signal(attempt=attempt, end=pb.End()))
                    del self._router_of[attempt]
                continue
            self._told.setdefault(router, None)
            for peer in orders.peers:
                site.transfers.meet(peer)
            for lost in orders.lost_peers:
                site.transfers.forget(lost)
            for signal in orders.signals:
                kind = signal.WhichOneof("kind")
                if kind in _OPENING:
                    self._router_of[signal.attempt] = router
                    site.request_ids[signal.attempt] = signal.request_id
                self._handle(signal)
                self._deliver()
                if kind == "end":
                    self._router_of.pop(signal.attempt, None)
        while site.finished_elsewhere:
            site.finished_elsewhere.popleft()()
            self._deliver()
        site.leases.expire()

    def _deliver(self) -> None:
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
        elif signal.attempt in self._router_of:
            try:
                self._handlers[kind](signal)
            except Exception as error:
                self._site.fail(signal.attempt, error)

    def _report(self) -> None:
        """Send each router one message with all that is new to it."""
        site = self._site
        reports: dict[int, pb.Reports] = defaultdict(pb.Reports)
        for signal in site.signals:
            if signal.attempt in self._router_of:
                reports[self._router_of[signal.attempt]].signals.append(signal)
            else:
                site.leases.end(signal.attempt)  # an offer that was still being written when its attempt ended
        for tokens in site.tokens:
            if tokens.attempt in self._router_of:
                reports[self._router_of[tokens.attempt]].tokens.append(tokens)
        site.signals.clear()
        site.tokens.clear()
        status = api.WorkerStatus(
            id=site.id,
            roles=self._letters,
            pid=os.getpid(),
            state="draining" if self._draining else "ready",
            requests=len(self._router_of),
            pages_held=site.kv.held + site.embeddings.held,
            pages_total=site.kv.total + site.embeddings.total,
            leases=len(site.leases),
            bytes_received=site.bytes_received,
            device=",".join(self._devices),
            ranks=len(self._devices),
            transport=LANES.transport,
            bandwidth=site.transfers.meter.bytes_a_second,
        )
        for router, told in self._told.items():
            if told != status:
                reports[router].status.CopyFrom(status)
                reports[router].publish_status = router == next(iter(self._told))
                self._told[router] = status
        for router, report in reports.items():
            self._port.send(router, report)
