"""What the roles of one worker share: pools, leases, transfers and what waits to be sent. No tensors."""

import logging
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from tercet_common import logs
from tercet_common.errors import InvalidRequestError, TercetError
from tercet_core.batch import Batch
from tercet_core.leases import Leases
from tercet_core.pages import Pages
from tercet_proto import workers_pb2 as pb

if TYPE_CHECKING:
    from torch import Tensor

    from tercet_core.transfer import PoolName, Transfers

log = logging.getLogger(__name__)

ROUTER = ""


class Role:
    """One step of a worker is `plan` for every role, the forward pass, then `launch` for every role."""

    signals: tuple[str, ...] = ()
    """The kinds of Signal that go to this role's `on_<kind>(signal)`."""

    def needs_commit(self) -> bool:
        """Whether the next plan depends on results that the device has not handed over yet."""
        return False

    def plan(self, batch: Batch) -> None:
        """Add to the step's batch."""

    def launch(self, batch: Batch, hidden: "Tensor | None") -> bool:
        """Queue device work behind the forward pass. Return whether there was any."""
        raise NotImplementedError

    def end(self, attempt: int) -> None:
        """Let go of whatever the attempt holds, if anything."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop helper processes."""


class Site:
    def __init__(self, worker: str, kv: Pages, embeddings: Pages, leases: Leases, transfers: "Transfers") -> None:
        self.id = worker
        self.kv = kv
        self.embeddings = embeddings
        self._pools = {"kv": kv, "embeddings": embeddings}
        self.leases = leases
        self.transfers = transfers
        self.bytes_received = 0
        self.request_ids: dict[int, str] = {}
        """Of the attempts here, for the log."""
        self.freeing = 0
        """Pages that will be free once the device, or a read, is done with them."""
        self.signals: list[pb.Signal] = []
        self.tokens: list[pb.Tokens] = []
        self.own_signals: deque[pb.Signal] = deque()
        self.waiting_for_device: list[Callable[[], None]] = []
        self.finished_elsewhere: deque[Callable[[], None]] = deque()
        self.alarm = os.eventfd(0, os.EFD_NONBLOCK)
        """Readable when another thread has something for the step loop."""
        weakref.finalize(self, os.close, self.alarm)

    def send(self, attempt: int, receiver: str, **kind: Any) -> None:
        signal = pb.Signal(attempt=attempt, sender=self.id, receiver=receiver, **kind)
        (self.own_signals if receiver == self.id else self.signals).append(signal)

    def mark(self, attempt: int, event: "pb.Mark.Event", count: int = 0, seconds: float = 0) -> None:
        self.send(attempt, ROUTER, mark=pb.Mark(event=event, count=count, seconds=seconds))

    def give_up(self, attempt: int, failed: pb.Failed) -> None:
        """Tell the router, and end the attempt in every role here."""
        self.send(attempt, ROUTER, failed=failed)
        self.send(attempt, self.id, end=pb.End())

    def fail(self, attempt: int, error: BaseException) -> None:
        if not isinstance(error, InvalidRequestError):
            raised = sys.exception() or error  # the one being handled, if `error` only describes it
            logs.fault(log, "a request failed", raised, request_id=self.request_ids.get(attempt))
        if not isinstance(error, TercetError):
            error = TercetError(f"{type(error).__name__}: {error}")
        cause = pb.Failed.INVALID if isinstance(error, InvalidRequestError) else pb.Failed.INTERNAL
        self.give_up(attempt, pb.Failed(cause=cause, message=error.message, field=error.field))

    def after_device(self, action: Callable[[], None]) -> None:
        """Act once the device has done all that this step gives it."""
        self.waiting_for_device.append(action)

    def when_done(self, future: Future[Any], action: Callable[[], None]) -> None:
        """Act on the step loop's thread, once another thread has finished the future."""

        def hand_over(_: Future[Any]) -> None:
            self.finished_elsewhere.append(action)
            os.eventfd_write(self.alarm, 1)

        future.add_done_callback(hand_over)

    def free(self, pool: Pages, pages: Sequence[int]) -> None:
        """A step in flight may still touch the pages, and a transfer into them would not wait for it."""

        def release() -> None:
            self.freeing -= len(pages)
            pool.release(pages)

        if pages:
            self.freeing += len(pages)
            self.after_device(release)

    def offer(self, attempt: int, receiver: str, name: "PoolName", offer: pb.Offer) -> None:
        """Hand over pages that this step fills. Another worker gets a lease once they are written."""
        kind = "kv_offer" if name == "kv" else "embedding_offer"
        pool, pages = self._pools[name], list(offer.pages)

        def lease() -> None:
            offer.lease.CopyFrom(self.leases.grant(attempt, pool, pages))
            self.send(attempt, receiver, **{kind: offer})

        if name == "embeddings":
            self.after_device(partial(self.mark, attempt, pb.Mark.ENCODED))
        elif offer.HasField("handoff"):
            self.after_device(partial(self.mark, attempt, pb.Mark.PREFILLED, offer.handoff.cached_tokens))
        pool.share(pages)
        if receiver == self.id:
            self.send(attempt, receiver, **{kind: offer})
        else:
            self.after_device(lease)
        self.free(pool, pages)

    def pull(
        self, signal: pb.Signal, name: "PoolName", offer: pb.Offer, pages: Sequence[int], then: Callable[[], None]
    ) -> None:
        """Read an offer into `pages`, which stay out of the pool until the read is over, whatever becomes of it."""
        pool = self._pools[name]
        pool.share(pages)
        asked, read = time.perf_counter(), self.transfers.read(signal.sender, name, offer, pages)
        of_pages = pb.Mark.PROMPT_READ if offer.HasField("handoff") else pb.Mark.PAGES_READ
        event = of_pages if name == "kv" else pb.Mark.EMBEDDINGS_READ

        def arrived() -> None:
            pool.release(pages)
            self.send(signal.attempt, signal.sender, release=pb.Release(lease=offer.lease))
            if error := read.exception():
                self.give_up(signal.attempt, pb.Failed(cause=pb.Failed.LOST, message=str(error)))
            else:
                self.bytes_received += read.result()
                self.mark(signal.attempt, event, read.result(), time.perf_counter() - asked)
                then()

        self.when_done(read, arrived)
