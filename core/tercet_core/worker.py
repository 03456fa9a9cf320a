"""The step loop of a worker, whatever its roles.

On a GPU the host stays a step ahead: it launches the forward pass of step N+1, whose inputs the device takes from its
own selection of step N, and only then waits for step N, commits it and launches the selection of step N+1.
"""

import contextlib
import os
import select
from collections.abc import Callable, Sequence

import torch

from tercet_common.port import Port
from tercet_core.batch import Batch
from tercet_core.pools import map_ahead
from tercet_core.post import Post
from tercet_core.runner import Runner
from tercet_core.site import Role, Site
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb

_IDLE_MS = 100


class Worker:
    def __init__(
        self,
        site: Site,
        roles: Sequence[Role],
        runner: Runner | None,
        *,
        card: pb.Card,
        about: api.WorkerStatus,
        device: torch.device,
    ) -> None:
        """`roles` are in the order of a request's way: encoder, prefill, decode. `about` is as for `Post`."""
        self.card = card
        self._about = about
        self._site = site
        self._roles = roles
        self._runner = runner
        self._device = device
        self._draining = False
        self._in_flight: list[Callable[[], None]] = []
        self._step_done = torch.cuda.Event() if device.type == "cuda" else None

    def drain(self) -> None:
        self._draining = True
        os.eventfd_write(self._site.alarm, 1)

    @torch.inference_mode()
    def run(self, port: Port) -> None:
        post = Post(port, self._site, self._roles, self._about)
        if self._step_done:
            torch.cuda.set_device(self._device)
        if self._runner:
            self._runner.beat = port.beat
        wakers = select.poll()
        for waker in (port.fileno(), self._site.alarm):
            wakers.register(waker, select.POLLIN)
        mapping = map_ahead(self._runner.kv) if self._runner else iter(())
        try:
            while post.router_of or not self._draining:
                port.beat()
                if not self.step(post):
                    wakers.poll(0 if not post.router_of and next(mapping, False) else _IDLE_MS)
                    with contextlib.suppress(BlockingIOError):
                        os.eventfd_read(self._site.alarm)
            post.report(self._draining)
        finally:
            for role in self._roles:
                role.close()
            self._site.transfers.close()

    def step(self, post: Post) -> bool:
        """Return whether there may be more to do at once."""
        post.listen()
        waited = bool(self._in_flight)
        overlap = self._runner is not None and self._runner.overlaps and not any(r.needs_commit() for r in self._roles)
        if not overlap or (self._step_done and self._step_done.query()):
            self._commit(post)

        batch = Batch()
        for role in reversed(self._roles):
            role.plan(batch)
            post.deliver()
        post.report(self._draining)
        hidden = self._runner.forward(batch) if self._runner and batch.size else None
        self._commit(post)

        for role in self._roles:
            if role.launch(batch, hidden):
                self._site.after_device(lambda: None)  # so that the host never runs more than a step ahead
            post.deliver()
        self._in_flight, self._site.waiting_for_device = self._site.waiting_for_device, []
        if self._step_done and self._in_flight:
            self._step_done.record()
        post.report(self._draining)
        return waited or bool(self._in_flight)

    def _commit(self, post: Post) -> None:
        if not self._in_flight:
            return
        if self._step_done:
            self._step_done.synchronize()
        actions, self._in_flight = self._in_flight, []
        for action in actions:
            action()
        post.deliver()
        post.report(self._draining)
