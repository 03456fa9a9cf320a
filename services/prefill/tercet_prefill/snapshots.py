"""A prompt's recurrent state on its way through the chunks, and the snapshots of it that make prefix hits exact.

Cached keys and values save a hybrid model nothing unless its state after the same tokens is there too. A snapshot is
such a state, in cached pages of its own: one chunk ends at it and writes it, and the next reads it, so none is copied.
"""

from collections.abc import Iterator

import numpy as np

from tercet_core.batch import Carry
from tercet_core.footprint import Footprint
from tercet_core.pages import PAGE
from tercet_core.site import Site

_WORTH_A_SNAPSHOT = 16  # pages since the last one; a snapshot costs its prompt one more step
_LEFT_OUT = 8  # a chat's last tokens, which open the answer, may differ once that is history


class PromptState:
    def __init__(self, site: Site, own: list[int], footprint: Footprint, cached: int) -> None:
        """Starts from the last snapshot within the `cached` pages. The prompt's final state goes to `own`."""
        self._site, self._own, self._keys = site, own, footprint.keys
        self._source: list[int] = []  # the snapshots that the next chunk reads and writes, if it does
        self._target: list[int] = []
        self.start = 0
        """In pages."""
        for start in range(cached, 0, -1):
            if len(found := site.kv.find(self._names(start))) == len(own):
                self.start, self._source = start, found
                break
        site.kv.share(self._source)
        # Another prompt is likely to part from this one where an earlier one did, or to go on from its end.
        self._stops: list[int] = []
        for stop in (cached, min((len(footprint.tokens) - _LEFT_OUT) // PAGE, len(self._keys))):
            if site.kv.caching and stop - max([self.start, *self._stops]) >= _WORTH_A_SNAPSHOT:
                self._stops.append(stop)

    def _names(self, pages: int) -> Iterator[bytes]:
        return (self._keys[pages - 1] + part.to_bytes(4) for part in range(len(self._own)))

    def limit(self, start: int, end: int) -> int:
        """Where a chunk of these tokens should end."""
        return min([end, *(stop * PAGE for stop in self._stops if stop * PAGE > start)])

    def carry(self, end: int) -> Carry:
        """For the next chunk. A snapshot is not worth the pool's last pages."""
        if end / PAGE in self._stops and self._site.kv.available >= 2 * len(self._own):
            self._target = self._site.kv.take_fresh(len(self._own))
        return Carry(np.array([self._source or self._own]), np.array([self._target or self._own]))

    def launched(self, end: int) -> None:
        if self._target:
            self._site.kv.publish(self._names(end // PAGE), self._target)
        self._site.free(self._site.kv, self._source)
        self._source, self._target = self._target, []

    @property
    def held(self) -> list[int]:
        """Beside the prompt's own pages."""
        return self._source + self._target
