"""The way that this process's NIXL reads take, and how fast they go.

NIXL does not tell which transport UCX has chosen. UCX does, as a table in its log for each kind of peer and memory.
"""

import ctypes
import logging
import os
import re
import threading
import time
from collections.abc import Iterable

log = logging.getLogger(__name__)

_TITLE = re.compile(r"\| remote memory read by ucp_get\S* into (\w+)")
_LARGEST_READS = re.compile(r"\.\.inf \|(?P<how>[^|]*)\|[^|]*?(?P<transport>\w+)/")
_TABLE_LINE = re.compile(r"\[[^]]*\] \[[^]]*\] +[|+]")
_NAMES = {"tcp": "tcp", "cuda_ipc": "cuda-ipc"} | dict.fromkeys(("cma", "knem", "xpmem", "posix", "sysv"), "shm")
_RDMA = ("rc", "dc", "ud", "srd", "gga")
_FADE = 0.9
_LIBC = ctypes.CDLL(None)


class Lanes:
    def __init__(self) -> None:
        self.listening = False
        self._by_memory: dict[str, str] = {}

    @property
    def transport(self) -> str:
        """Those used so far, between commas. A GPU's reads into host memory only fetch the stamps of leases."""
        return self._by_memory.get("cuda") or self._by_memory.get("host", "")

    def listen(self) -> None:
        """Call it before NIXL is imported. A user who has set up UCX's log keeps it, and goes without this."""
        if not {"UCX_LOG_FILE", "UCX_LOG_LEVEL", "UCX_PROTO_INFO"} & os.environ.keys():
            self.listening = True
            ours, theirs = os.pipe()
            os.environ.update(UCX_LOG_FILE=f"/proc/{os.getpid()}/fd/{theirs}", UCX_PROTO_INFO="*read by ucp_get*")
            lines = os.fdopen(ours, errors="replace")
            threading.Thread(target=self.read, args=[lines], name="ucx log", daemon=True).start()

    def read(self, lines: Iterable[str]) -> None:
        memory = ""
        for line in lines:
            if not _TABLE_LINE.match(line):
                log.warning("%s", line.partition("UCX ")[2].strip() or line.strip())
            elif title := _TITLE.search(line):
                memory = title[1]
            elif memory and (row := _LARGEST_READS.search(line)):
                name = "rdma" if row["transport"].startswith(_RDMA) else _NAMES.get(row["transport"], row["transport"])
                if "emulation" in row["how"] and name != "tcp":  # the owner's CPU copies each piece
                    name += "-staged"
                self._by_memory[memory] = ",".join(sorted({name, *self._by_memory.get(memory, name).split(",")}))
                memory = ""


LANES = Lanes()
"""UCX has one log a process."""


class Meter:
    """Bytes read over the time in which any read was under way. Later reads count more."""

    def __init__(self) -> None:
        self.bytes_a_second = 0.0
        self._bytes = self._seconds = self._last_end = 0.0

    def add(self, size: int, asked: float) -> None:
        """A read that was asked for at that monotonic time has just ended."""
        began, self._last_end = max(asked, self._last_end), time.monotonic()
        self._bytes = _FADE * self._bytes + size
        self._seconds = _FADE * self._seconds + self._last_end - began
        self.bytes_a_second = self._bytes / self._seconds
        if LANES.listening:
            _LIBC.fflush(None)  # if this read has made UCX write a table, it still lies in C's buffer
