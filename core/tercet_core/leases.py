"""Pages that another worker may read.

Each lease has a stamp in memory that readers can see. It is wiped before the pages are let go, so a reader who finds
it unchanged after reading them knows that the lease held throughout, without waiting for this worker to say so.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tercet_core.pages import Pages
from tercet_proto import workers_pb2 as pb

_SLOTS = 1 << 16


@dataclass(slots=True)
class _Lease:
    attempt: int
    pool: Pages
    pages: Sequence[int]
    expiry: float


class Leases:
    def __init__(self, timeout: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.stamps = np.zeros(_SLOTS, np.uint64)
        self._timeout = timeout
        self._clock = clock
        self._granted = 0
        self._held: dict[int, _Lease] = {}  # by slot, oldest first

    def __len__(self) -> int:
        return len(self._held)

    def grant(self, attempt: int, pool: Pages, pages: Sequence[int]) -> pb.Lease:
        """The device must have finished writing the pages."""
        self._granted += 1
        slot = self._granted % _SLOTS
        self._drop(slot)
        pool.share(pages)
        self._held[slot] = _Lease(attempt, pool, pages, self._clock() + self._timeout)
        self.stamps[slot] = self._granted
        return pb.Lease(slot=slot, stamp=self._granted)

    def release(self, lease: pb.Lease) -> None:
        if self.stamps[lease.slot] == lease.stamp:
            self._drop(lease.slot)

    def end(self, attempt: int) -> None:
        for slot in [slot for slot, lease in self._held.items() if lease.attempt == attempt]:
            self._drop(slot)

    def expire(self) -> None:
        while self._held:
            slot, lease = next(iter(self._held.items()))
            if lease.expiry > self._clock():
                return
            self._drop(slot)

    def _drop(self, slot: int) -> None:
        if lease := self._held.pop(slot, None):
            self.stamps[slot] = 0
            lease.pool.release(lease.pages)
