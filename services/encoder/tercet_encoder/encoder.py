"""The encoder's scheduler: which images go through the tower together, and how much of that work a step gets."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tercet_common.errors import InvalidRequestError
from tercet_common.sandbox import Sandbox
from tercet_core.batch import Batch
from tercet_core.models.vision import Picture
from tercet_core.pages import pages_for, slots_of
from tercet_core.site import ROUTER, Role, Site
from tercet_proto import workers_pb2 as pb

_PREPARE_SECONDS = 60


@dataclass(frozen=True)
class Budget:
    embeddings: int
    """Images join one run of the tower until it has this many."""
    operations: float
    """A step launches blocks of the tower until it has this many."""


@dataclass(slots=True)
class _Wanted:
    attempt: int
    index: int
    receiver: str
    layout: pb.ImageLayout
    picture: Picture
    priority: int
    alone: bool = False  # it was in a run that failed
    ended: bool = False


class Encoder(Role):
    signals = ("describe", "embed")

    def __init__(
        self,
        site: Site,
        preparers: Sandbox | None,
        encode: Callable[[Sequence[Picture], np.ndarray], Iterator[float]],
        alone: Budget,
        beside_decode: Budget,
    ) -> None:
        self._site = site
        self._preparers = preparers
        self._encode = encode
        self._budgets = (alone, beside_decode)
        self._prepared: dict[int, list[Future[tuple[bytes, Picture]]]] = {}
        self._queue: list[_Wanted] = []
        self._running: list[tuple[_Wanted, list[int]]] = []
        self._tower: Iterator[float] = iter(())

    def on_describe(self, signal: pb.Signal) -> None:
        order = signal.describe
        assert self._preparers
        videos = [index in order.videos for index in range(len(order.images))]
        prepare = partial(self._preparers.submit, timeout=_PREPARE_SECONDS)
        self._prepared[signal.attempt] = futures = [
            prepare(image.data, video, image.low_detail, order.options_json, order.cache_salt, long=video)
            for image, video in zip(order.images, videos, strict=True)
        ]
        self._collect(signal.attempt, futures, videos, [])

    def _collect(
        self, attempt: int, futures: list[Future[Any]], videos: list[bool], layouts: list[pb.ImageLayout]
    ) -> None:
        if attempt not in self._prepared:
            return
        for future in futures[len(layouts) :]:
            if not future.done():
                return self._site.when_done(future, partial(self._collect, attempt, futures, videos, layouts))
            if error := future.exception():
                return self._site.fail(attempt, _blame(error, videos, len(layouts)))
            layouts.append(pb.ImageLayout.FromString(future.result()[0]))
        self._site.send(attempt, ROUTER, described=pb.Described(images=layouts))

    def on_embed(self, signal: pb.Signal) -> None:
        if signal.embed.HasField("source"):
            source = signal.embed.source
            return self._want(signal, 0, source, Picture(np.array(source.tokens), ""))
        if not (futures := self._prepared.pop(signal.attempt, None)):
            return
        for index in signal.embed.images:
            layout, picture = futures[index].result()
            self._want(signal, index, pb.ImageLayout.FromString(layout), picture)

    def _want(self, signal: pb.Signal, index: int, layout: pb.ImageLayout, picture: Picture) -> None:
        wanted = _Wanted(signal.attempt, index, signal.sender, layout, picture, signal.embed.priority)
        bisect.insort(self._queue, wanted, key=lambda other: other.priority)

    def launch(self, batch: Batch, hidden: Any) -> bool:
        budget = self._budgets[batch.decoding > 0]
        if not self._running:
            self._begin(budget.embeddings)
        if not self._running:
            return False
        spent = 0.0
        try:
            for operations in self._tower:
                spent += operations
                if spent >= budget.operations:
                    self._site.after_device(lambda: None)  # so that the host does not run ahead without bound
                    return True
        except Exception as error:  # such as too little memory for one large image
            self._abandon(error)
        for wanted, pages in self._running:
            offer = pb.Offer(pages=pages, index=wanted.index)
            self._site.offer(wanted.attempt, wanted.receiver, "embeddings", offer)
            self._site.free(self._site.embeddings, pages)
        self._running = []
        return True

    def _abandon(self, error: Exception) -> None:
        """Fail a lone image's request. Several images are tried again one by one, to find the one at fault."""
        running, self._running = self._running, []
        for wanted, pages in running:
            self._site.embeddings.withdraw(pages)
            self._site.free(self._site.embeddings, pages)
            wanted.alone = True
        if len(running) == 1:
            self._site.fail(running[0][0].attempt, error)
        else:
            self._queue[:0] = [wanted for wanted, _ in running if not wanted.ended]

    def _begin(self, room: int) -> None:
        """A run always finishes, even if its attempts end, so its pages can enter the cache at once. That way an
        image that several requests want is encoded once."""
        pool, slots = self._site.embeddings, []
        pictures: list[Picture] = []
        while self._queue and (not pictures or self._queue[0].layout.embeddings <= room):
            layout = self._queue[0].layout
            keys = [layout.hash + page.to_bytes(4) for page in range(pages_for(layout.embeddings))]
            if not (taken := pool.take(len(keys), keys)):
                break
            (pages, cached), wanted = taken, self._queue.pop(0)
            self._running.append((wanted, pages))
            if cached < len(pages):
                pool.publish(keys, pages)
                pictures.append(wanted.picture)
                # What is cached may be under a lease, so it is not written again: that goes to the padding page.
                slots.append(slots_of([0] * cached + pages[cached:])[: layout.embeddings])
                room -= layout.embeddings
            else:
                self._site.mark(wanted.attempt, pb.Mark.EMBEDDINGS_CACHED)
            if wanted.alone:
                break
        self._tower = self._encode(pictures, np.concatenate(slots)) if pictures else iter(())

    def end(self, attempt: int) -> None:
        for future in self._prepared.pop(attempt, ()):
            future.cancel()
        self._queue = [wanted for wanted in self._queue if wanted.attempt != attempt]
        for wanted, _ in self._running:
            wanted.ended |= wanted.attempt == attempt

    def close(self) -> None:
        if self._preparers:
            self._preparers.close()


def _blame(error: BaseException, videos: list[bool], index: int) -> BaseException:
    """Says which of several files is at fault. `videos` says whether each is a video."""
    video = videos[index]
    kind = "video" if video else "image"
    if isinstance(error, TimeoutError):
        error = InvalidRequestError(f"the {kind} took over {_PREPARE_SECONDS} s to decode: send a smaller one")
    if isinstance(error, InvalidRequestError) and not error.field and videos.count(video) > 1:
        number = videos[: index + 1].count(video)
        return InvalidRequestError(f"{kind.title()} {number} of {videos.count(video)}: {error}")
    return error
