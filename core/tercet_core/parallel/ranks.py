"""How a worker's ranks meet, talk and die together. No tensors.

Rank 0 has a Unix socket to each other rank. When one of those closes or falls silent, rank 0 ends its process; and
when that process ends, for any reason, the kernel kills the others, even if they are frozen or stuck in a collective.
Whatever starts them again need only give each the same `Rank`.
"""

import contextlib
import fcntl
import logging
import os
import pickle
import queue
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from tercet_common.errors import StartError
from tercet_common.memory_file import memory_file
from tercet_common.rank import Rank

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_LOADING_SECONDS = 600


class Ranks:
    def __init__(self, rank: Rank) -> None:
        """Waits until all have come."""
        self.number, self.size = rank.number, rank.size
        self.patience: float = _LOADING_SECONDS
        """How long rank 0 lets another be silent."""
        self._gathered: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.handlers: dict[str, Callable[..., object]] = {"alive": lambda: None, "gathered": self._gathered.put}
        """By verb. They run on the thread that listens, so none may wait."""
        self._sending = threading.Lock()
        self._closed = False
        self._lifeline: int | None = None
        address = f"\0tercet-{rank.meeting}"
        self._links, shared = self._call(address) if rank.number else self._welcome(address)
        self.shared_file = f"/proc/self/fd/{shared}"
        """Empty at first, and no other process can name it."""
        threading.Thread(target=self._obey if rank.number else self._watch, name="ranks", daemon=True).start()

    def tell(self, verb: str, *arguments: object) -> None:
        """Rank 0 tells all others, and they tell rank 0."""
        message = pickle.dumps((verb, arguments), pickle.HIGHEST_PROTOCOL)
        with self._sending:
            for link in self._links.values():
                with contextlib.suppress(OSError):  # the listening thread deals with a lost rank
                    link.send_bytes(message)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank. Raises the error of a rank that has given up."""
        if self.number:
            self.tell("gathered", (self.number, value))
            return self._next()
        values = [value for _, value in sorted([(0, value), *(self._next() for _ in self._links)])]
        self.tell("gathered", values)
        return values

    def give_up(self, error: BaseException) -> None:
        """While starting."""
        if not isinstance(error, StartError):
            error = StartError(f"Rank {self.number} failed to start: {type(error).__name__}: {error}")
        self.tell("gathered", error)

    def close(self) -> None:
        """Part without anyone being killed for it."""
        self._closed = True
        if self._lifeline is not None:
            os.close(self._lifeline)
        else:
            self.tell("stop")

    def _next(self) -> Any:
        if isinstance(item := self._gathered.get(), StartError):
            raise item
        return item

    def _welcome(self, address: str) -> tuple[dict[int, Connection], int]:
        """Nobody listens afterwards, so a rank that is started again can only join the next rank 0."""
        callers: dict[int, socket.socket] = {}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            while len(callers) < self.size - 1:
                caller, _ = listener.accept()
                if _is_same_user(caller) and (number := caller.recv(1)):
                    callers[number[0]] = caller
                callers = {number: caller for number, caller in callers.items() if not wait([caller], 0)}  # hung up
        shared = memory_file("tercet-ranks")
        for caller in callers.values():
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)  # so that a step goes out at once
            lifeline, _held_until_death = os.pipe()
            with contextlib.suppress(OSError):
                socket.send_fds(caller, [b"\0"], [shared, lifeline])
            os.close(lifeline)
        return {number: Connection(caller.detach()) for number, caller in callers.items()}, shared

    def _call(self, address: str) -> tuple[dict[int, Connection], int]:
        while True:
            with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(ConnectionError):
                link.connect(address)
                if not _is_same_user(link):
                    raise StartError("Another user's process listens where this worker's ranks meet.")
                link.send(bytes([self.number]))
                if fds := socket.recv_fds(link, 1, 2)[1]:
                    shared, self._lifeline = fds
                    _die_with_writer(self._lifeline)
                    return {0: Connection(link.detach())}, shared
            time.sleep(0.05)

    def _hear(self, link: Connection) -> None:
        verb, arguments = link.recv()
        self.handlers[verb](*arguments)

    def _obey(self) -> None:
        link, due = self._links[0], 0.0
        try:
            while not self._closed:
                if link.poll(_TICK_SECONDS):
                    self._hear(link)
                if (now := time.monotonic()) > due:
                    self.tell("alive")
                    due = now + _TICK_SECONDS
        except (EOFError, OSError):
            self._end("rank 0 is gone")

    def _watch(self) -> None:
        """Silence counts a tick at most for each look, so that a pause of the whole machine is held against nobody."""
        numbers = {link: number for number, link in self._links.items()}
        silence, last = dict.fromkeys(numbers, 0.0), time.monotonic()
        while not self._closed:
            heard = cast(list[Connection], wait(numbers, _TICK_SECONDS))
            passed, last = min(time.monotonic() - last, _TICK_SECONDS), time.monotonic()
            for link, number in numbers.items():
                silence[link] = 0 if link in heard else silence[link] + passed
                if silence[link] > self.patience:
                    return self._end(f"rank {number} has stood still for {self.patience:g} s")
                try:
                    if link in heard:
                        self._hear(link)
                except (EOFError, OSError):
                    return self._end(f"rank {number} is gone")

    def _end(self, cause: str) -> None:
        """The step may be waiting in a collective, where no exception would reach it."""
        if not self._closed:
            log.error("%s, so worker process %d ends too", cause, os.getpid())
            os._exit(1)


def _is_same_user(link: socket.socket) -> bool:
    """An abstract socket has no permissions, and what comes over this one is unpickled."""
    _, user, _ = struct.unpack("3I", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()


def _die_with_writer(pipe: int) -> None:
    """The signal that says a pipe has become readable can be any, SIGKILL included."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
