"""The encoder's scheduler: which images go through the tower together, and how much of that work a step gets."""

import bisect
from collections.abc import Callable, Iterator, Sequence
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
from tercet_encoder.pixels import PREPARE_SECONDS, File, Pixels
from tercet_proto import workers_pb2 as pb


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
    file: File
    priority: int
    alone: bool = False  # it was in a run that failed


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
        self._pixels = Pixels(preparers)
        self._encode = encode
        self._budgets = (alone, beside_decode)
        self._files: dict[int, list[File]] = {}
        self._lacking: list[list[_Wanted]] = []  # requests that wait for room to have some files prepared again
        self._queue: list[_Wanted] = []
        self._running: list[tuple[_Wanted, list[int]]] = []
        self._tower: Iterator[float] = iter(())

    def on_describe(self, signal: pb.Signal) -> None:
        attempt, order = signal.attempt, signal.describe
        self._files[attempt] = files = []
        for index, image in enumerate(order.images):
            video = index in order.videos
            files.append(File((image.data, video, image.low_detail, order.options_json, order.cache_salt), video))
            self._pixels.prepare(files[-1])

        def described() -> None:
            self._site.send(attempt, ROUTER, described=pb.Described(images=[file.layout for file in files]))

        self._when_ready(attempt, described)

    def on_embed(self, signal: pb.Signal) -> None:
        attempt, order = signal.attempt, signal.embed
        if order.HasField("source"):
            self._files[attempt] = [File(layout=order.source, picture=Picture(np.array(order.source.tokens), ""))]
        asked = [0] if order.HasField("source") else order.images
        wanted = []
        for index, file in enumerate(self._files.get(attempt, ())):
            if index in asked:
                wanted.append(_Wanted(attempt, index, signal.sender, file, order.priority))
            else:
                self._pixels.drop(file)
        if all(each.file.picture for each in wanted):
            self._enqueue(wanted)
        else:
            bisect.insort(self._lacking, wanted, key=lambda other: other[0].priority)
        self._prepare_again()

    def _prepare_again(self) -> None:
        """A request joins the queue whole, so its images keep their order and nothing there waits for a helper."""
        while self._lacking and not self._pixels.overdrawn:
            wanted = self._lacking.pop(0)
            for each in wanted:
                if not each.file.picture:
                    self._pixels.prepare(each.file)
            self._when_ready(wanted[0].attempt, partial(self._enqueue, wanted))

    def _when_ready(self, attempt: int, action: Callable[[], None]) -> None:
        """Act once all the attempt's files are prepared, unless one fails or the attempt ends first."""
        if (files := self._files.get(attempt)) is None:
            return
        for index, file in enumerate(files):
            if not file.ready.done():
                return self._site.when_done(file.ready, partial(self._when_ready, attempt, action))
            if error := file.ready.exception():
                return self._site.fail(attempt, _blame(error, [each.video for each in files], index))
        action()

    def _enqueue(self, wanted: list[_Wanted]) -> None:
        for each in wanted:
            bisect.insort(self._queue, each, key=lambda other: other.priority)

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
                    return True
        except Exception as error:  # such as too little memory for one large image
            self._abandon(error)
        for wanted, pages in self._running:
            offer = pb.Offer(pages=pages, index=wanted.index)
            self._site.offer(wanted.attempt, wanted.receiver, "embeddings", offer)
            self._site.free(self._site.embeddings, pages)
            self._pixels.drop(wanted.file)
        self._running = []
        self._prepare_again()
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
            self._queue[:0] = [wanted for wanted, _ in running if wanted.attempt in self._files]

    def _begin(self, room: int) -> None:
        """A run always finishes, even if its attempts end, so its pages can enter the cache at once. That way an
        image that several requests want is encoded once."""
        pool, slots = self._site.embeddings, []
        pictures: list[Picture] = []
        while self._queue and (not pictures or self._queue[0].file.layout.embeddings <= room):
            layout = self._queue[0].file.layout
            keys = [layout.hash + page.to_bytes(4) for page in range(pages_for(layout.embeddings))]
            if not (taken := pool.take(len(keys), keys)):
                break
            (pages, cached), wanted = taken, self._queue.pop(0)
            self._running.append((wanted, pages))
            if cached < len(pages):
                pool.publish(keys, pages)
                assert wanted.file.picture
                pictures.append(wanted.file.picture)
                # What is cached may be under a lease, so it is not written again: that goes to the padding page.
                slots.append(slots_of([0] * cached + pages[cached:])[: layout.embeddings])
                room -= layout.embeddings
            else:
                self._site.mark(wanted.attempt, pb.Mark.EMBEDDINGS_CACHED)
            if wanted.alone:
                break
        self._tower = self._encode(pictures, np.concatenate(slots)) if pictures else iter(())

    def end(self, attempt: int) -> None:
        if files := self._files.pop(attempt, None):
            for file in files:
                self._pixels.drop(file)
            self._queue = [wanted for wanted in self._queue if wanted.attempt != attempt]
            self._lacking = [wanted for wanted in self._lacking if wanted[0].attempt != attempt]
            self._prepare_again()

    def close(self) -> None:
        self._pixels.close()


def _blame(error: BaseException, videos: list[bool], index: int) -> BaseException:
    """Says which of several files is at fault. `videos` says whether each is a video."""
    video = videos[index]
    kind = "video" if video else "image"
    if isinstance(error, TimeoutError):
        error = InvalidRequestError(f"the {kind} took over {PREPARE_SECONDS} s to decode: send a smaller one")
    if isinstance(error, InvalidRequestError) and not error.field and videos.count(video) > 1:
        number = videos[: index + 1].count(video)
        return InvalidRequestError(f"{kind.title()} {number} of {videos.count(video)}: {error}")
    return error
