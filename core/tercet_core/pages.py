"""Who holds which page of a pool, and which pages are worth keeping. No tensors."""

import hashlib
import heapq
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np

from tercet_proto import workers_pb2 as pb

PAGE = 16
"""Tokens in a page. Token i of page p lies in slot p * PAGE + i."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def slots_of(pages: Sequence[int]) -> np.ndarray:
    return (np.array(pages, np.int32)[:, None] * PAGE + np.arange(PAGE, dtype=np.int32)).ravel()


def prefix_keys(prompt: pb.Prompt, tokens: np.ndarray) -> list[bytes]:
    """A key for each page that another prompt could reuse. It chains the rope, salt, tokens and images so far.

    The last token is always computed again, since its hidden row is not kept; so is a prompt that wants logprobs.
    """
    if prompt.HasField("logprobs"):
        return []
    images: dict[int, bytes] = {}
    for image in prompt.images:
        images[image.start // PAGE] = images.get(image.start // PAGE, b"") + image.hash
    keys, key = [], hashlib.sha256(bytes([prompt.long_rope]) + prompt.cache_salt.encode()).digest()
    for page in range((len(tokens) - 1) // PAGE):
        key = hashlib.sha256(key + tokens[page * PAGE : (page + 1) * PAGE].tobytes() + images.get(page, b"")).digest()
        keys.append(key)
    return keys


class Pages:
    """Reference counts over pages 1 to `total`. Page 0 takes what padding writes.

    A published page that nobody holds stays in the cache until its room is needed, least recently used first.
    """

    def __init__(self, total: int, caching: bool) -> None:
        self.total = total
        self.caching = caching
        self._counts = [0] * (total + 1)
        self._free = list(range(1, total + 1))  # a heap, so that neighbours go out together and transfers merge
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        return self.total - self.available

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages of the first keys."""
        return [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]

    def take(self, count: int, keys: Iterable[bytes] = ()) -> tuple[list[int], int] | None:
        """`count` pages and how many of the first came from the cache; None if there is no room."""
        cached = self.find(keys)
        if count - len(cached) > self.available - sum(page in self._idle for page in cached):
            return None
        self.share(cached)
        return cached + self.take_fresh(count - len(cached)), len(cached)

    def take_fresh(self, count: int) -> list[int]:
        """At least `count` must be available."""
        pages = sorted(self._vacate() for _ in range(count))
        self.share(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._counts[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives what follows it
            assert self._counts[page] > 0, f"page {page} was released twice"
            self._counts[page] -= 1
            if self._counts[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                heapq.heappush(self._free, page)

    def publish(self, keys: Iterable[bytes], pages: Iterable[int]) -> None:
        if not self.caching:
            return
        for key, page in zip(keys, pages, strict=False):
            if key not in self._by_key:
                self._by_key[key] = page
                self._keys[page] = key

    def withdraw(self, pages: Iterable[int]) -> None:
        """Take held pages out of the cache."""
        for page in pages:
            if page in self._keys:
                del self._by_key[self._keys.pop(page)]

    def _vacate(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        page, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        return page
