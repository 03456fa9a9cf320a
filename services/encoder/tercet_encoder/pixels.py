"""Prepared pixels, which may take a thousand times the room of their file.

A request cannot be placed until all its files are described, so describing never waits for room. Pixels that find
none are thrown away, and their file is prepared again when the tower is asked for it.
"""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tercet_common.errors import InternalError
from tercet_common.sandbox import Sandbox
from tercet_core.models.vision import Picture
from tercet_proto import workers_pb2 as pb

ROOM = 1 << 30
PREPARE_SECONDS = 60


@dataclass(slots=True, eq=False)
class File:
    arguments: tuple[Any, ...] = ()  # for the Preparer
    video: bool = False
    layout: pb.ImageLayout = field(default_factory=pb.ImageLayout)
    picture: Picture | None = None
    size: int = 0  # of its pixels, kept or not
    ready: Future[None] = field(default_factory=Future)
    call: Future[tuple[bytes, Picture]] | None = None  # only while it runs, since it would keep the pixels


class Pixels:
    """Results are kept or thrown away on the sandbox's threads, so none pile up behind a long step."""

    def __init__(self, preparers: Sandbox | None) -> None:
        self.bytes = 0
        self._preparers = preparers
        self._counted: dict[File, int] = {}
        self._lock = threading.Lock()

    @property
    def overdrawn(self) -> bool:
        """Only files that were prepared again can make it so, and the tower is about to take those."""
        return self.bytes > ROOM

    def prepare(self, file: File) -> None:
        """The second time, its pixels are kept whatever the room, and count from now on."""
        assert self._preparers
        if file.size:
            with self._lock:
                self._count(file)
        file.ready = Future()
        file.call = call = self._preparers.submit(*file.arguments, timeout=PREPARE_SECONDS, long=file.video)
        call.add_done_callback(partial(self._arrived, file))

    def drop(self, file: File) -> None:
        """For good. It may be repeated."""
        with self._lock:
            call, file.call, file.picture, file.arguments = file.call, None, None, ()
            self.bytes -= self._counted.pop(file, 0)
        if call:
            call.cancel()

    def close(self) -> None:
        if self._preparers:
            self._preparers.close()

    def _count(self, file: File) -> None:
        self._counted[file] = file.size
        self.bytes += file.size

    def _arrived(self, file: File, call: Future[tuple[bytes, Picture]]) -> None:
        with self._lock:
            if not file.call or call.cancelled():
                return
            file.call = None
            if error := call.exception():
                return file.ready.set_exception(error)
            layout, picture = pb.ImageLayout.FromString(call.result()[0]), call.result()[1]
            if file.size and layout.hash != file.layout.hash:  # its embeddings would be cached as another picture's
                return file.ready.set_exception(InternalError("a file gave other pixels when it was decoded again"))
            file.layout, file.size = layout, picture.pixels.nbytes
            if file not in self._counted and self.bytes + file.size <= ROOM:
                self._count(file)
            file.picture = picture if file in self._counted else None
            file.ready.set_result(None)
