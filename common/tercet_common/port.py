"""A worker's end of the routers' streams. gRPC runs in a child process (`relay`), away from the step loop's GIL.

The two exchange frames over a socket pair, and watch each other through two words of shared memory.
"""

import contextlib
import mmap
import select
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator

from tercet_common.memory_file import memory_file
from tercet_proto.workers_pb2 import Card, Orders, Reports

HEADER = struct.Struct("<Ii")
"""A frame's router, and the length of the message that follows or else CLOSED."""
CLOSED = -1
BEATS, RELAY_SEEN_MS = 0, 1
"""The shared words: the step loop's progress, and the relay's last look at the monotonic clock."""
_START_SECONDS = 120


class PortError(Exception):
    """The relay has died or stands still, so no router can reach this worker."""


def shared_words(fd: int) -> memoryview:
    return memoryview(mmap.mmap(fd, 16)).cast("Q")


def take_frames(buffer: bytearray) -> Iterator[tuple[int, bytes | None]]:
    """Remove the whole frames from the front of the buffer."""
    while len(buffer) >= HEADER.size:
        router, length = HEADER.unpack_from(buffer)
        end = HEADER.size + max(length, 0)
        if len(buffer) < end:
            return
        message = None if length == CLOSED else bytes(buffer[HEADER.size : end])
        del buffer[:end]
        yield router, message


class Port:
    def __init__(self, card: Card, host: str, freeze_timeout: float, ports: range = range(1)) -> None:
        """It listens on the first free one of `ports`; 0 is any."""
        self._freeze_timeout = freeze_timeout
        self._buffer = bytearray()
        self._socket, theirs = socket.socketpair()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        with theirs, open(memory_file("tercet-progress"), "r+b") as memory:
            memory.truncate(16)
            self._words = shared_words(memory.fileno())
            fds = (theirs.fileno(), memory.fileno())
            arguments = (host, freeze_timeout, ports.start, ports.stop, *fds)
            command = [sys.executable, "-P", "-m", "tercet_common.relay", *map(str, arguments)]
            self._relay = subprocess.Popen(command, pass_fds=fds, stdin=subprocess.DEVNULL)
        self._socket.settimeout(_START_SECONDS)
        self.send(0, Reports(card=card))
        greeting = self._socket.recv(HEADER.size)
        if not greeting:
            raise PortError(f"the worker could not listen on {host}")
        self.address = f"{host}:{HEADER.unpack(greeting)[0]}"
        self._socket.settimeout(freeze_timeout)
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)

    def fileno(self) -> int:
        """Readable when `receive` has something."""
        return self._socket.fileno()

    def receive(self) -> list[tuple[int, Orders | None]]:
        """Each router's number with its orders: empty ones when it is new, None when its stream has closed."""
        if time.monotonic() - self._words[RELAY_SEEN_MS] / 1000 > self._freeze_timeout:
            raise PortError(f"the worker's gRPC process has stood still for {self._freeze_timeout:g} s")
        orders: list[tuple[int, Orders | None]] = []
        while not orders and self._readable.poll(0):
            if not (data := self._socket.recv(1 << 18)):
                raise PortError("the worker's gRPC process has died")
            self._buffer += data
            for router, message in take_frames(self._buffer):
                orders.append((router, None if message is None else Orders.FromString(message)))
        return orders

    def send(self, router: int, reports: Reports) -> None:
        """Dropped if that router is gone."""
        message = reports.SerializeToString()
        self._socket.sendall(HEADER.pack(router, len(message)) + message)

    def beat(self) -> None:
        """Show progress. From the first beat on, a pause of `freeze_timeout` gets this process killed."""
        self._words[BEATS] += 1

    def beats(self) -> int:
        return self._words[BEATS]

    def close(self) -> None:
        """What has been sent still goes out."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._socket.shutdown(socket.SHUT_WR)
            self._relay.wait(2)
        self._relay.kill()
        self._relay.wait()
        self._socket.close()
