"""The three generations of process behind a sandbox, and their owner's handles on them.

The root is a fresh interpreter, so it has none of the owner's threads or CUDA context. It only imports, once for all
the owner's sandboxes. A template is a fork of the root that has called a factory. A helper is a fork of a template, so
it costs milliseconds. Each dies with its parent.
"""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil

from tercet_common import logs
from tercet_common.errors import InternalError, TercetError

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_PR_SET_PDEATHSIG = 1
BROKEN = (OSError, EOFError, pickle.UnpicklingError)
log = logging.getLogger(__name__)


class Channel:
    """Pickles over a socket. Large buffers go between their own memory and the kernel in one call, without the GIL."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.write = end.sendall

    def send(self, value: Any) -> None:
        pickle.dump(value, self, protocol=5)

    def receive(self) -> Any:
        return pickle.load(self)

    def readable(self, timeout: float) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(timeout * 1000))

    def readinto(self, buffer: Any) -> int:
        rest = memoryview(buffer)
        while rest:
            if not (count := self.socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return len(buffer)

    def read(self, size: int) -> bytes:
        self.readinto(buffer := bytearray(size))
        return bytes(buffer)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("protocol 5 has no lines")


class _Root:
    """Started by its first order, and again by the first after its death."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="root")  # it must outlive the root: see `_die_with`
        self._running: tuple[subprocess.Popen[bytes], Channel] | None = None

    def order(self, module: str, *ends: socket.socket) -> None:
        """Has the module imported, and then a template forked for each end. Does not wait for either."""
        with self._lock:
            if self._running and self._running[1].readable(0):  # It has nothing to say, so anything is its end.
                self._running[0].wait()
                self._running[1].socket.close()
                self._running = None
            self._running = self._running or self._thread.submit(self._start).result()
            socket.send_fds(self._running[1].socket, [module.encode()], [end.fileno() for end in ends])

    @staticmethod
    def _start() -> tuple[subprocess.Popen[bytes], Channel]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        return process, Channel(ours)


ROOT = _Root()


class Template:
    def __init__(self, factory: Callable[..., Callable[..., Any]], args: tuple[Any, ...]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            ROOT.order(factory.__module__, theirs)
        self.channel = Channel(ours)
        self._recipe = factory, args
        self._process: psutil.Process | None = None

    def load(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(self.channel.receive())
        self.channel.send(self._recipe)
        unwrap(self.channel.receive())

    def fork(self) -> tuple[int, Channel]:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.channel.socket, [bytes(4)], [theirs.fileno()])
        return self.channel.receive(), Channel(ours)

    def kill(self, helper: int) -> None:
        with contextlib.suppress(OSError):
            self.channel.socket.sendall(helper.to_bytes(4))

    def close(self) -> None:
        """Ends it and its helpers. One that is not forked yet ends as it finds its socket shut."""
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        if self._process:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()


def unwrap(reply: tuple[Any, TercetError | None]) -> Any:
    result, error = reply
    if error:
        raise error
    return result


def _attempt(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, TercetError | None]:
    try:
        return function(*args), None
    except TercetError as error:
        return None, error
    except Exception as error:
        logs.fault(log, "a helper process failed", error)
        return None, InternalError(f"a helper process failed: {type(error).__name__}: {error}")


def _die_with(parent: int) -> None:
    """Has the kernel kill this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def _fork(orders: socket.socket, end: int, run: Callable[[Channel], None]) -> int:
    """The child leaves `orders` to its parent, and runs on `end` until that is closed."""
    parent = os.getpid()
    if pid := os.fork():
        os.close(end)
        return pid
    try:
        _die_with(parent)
        orders.close()
        run(Channel(socket.socket(fileno=end)))
    except BROKEN:
        pass
    except BaseException as error:
        logs.fault(log, "a helper process failed", error)
    os._exit(0)


def _run_helper(function: Callable[..., Any], owner: Channel) -> None:
    while True:
        owner.send(_attempt(function, owner.receive()))


def _run_template(owner: Channel) -> None:
    """Each order is four bytes: a helper to kill, or zero with the socket of a helper to fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    owner.send(os.getpid())
    function, error = _attempt(*owner.receive())
    owner.send((None, error))
    gc.freeze()  # A collection in a helper would otherwise copy every page that holds an object.
    gc.enable()
    helpers = set()  # Reaped only when killed, so that these ids cannot pass to other processes.
    while True:
        order, ends, _, _ = socket.recv_fds(owner.socket, 4, 1)
        if not order:
            return
        if ends:
            helpers.add(pid := _fork(owner.socket, ends[0], partial(_run_helper, function)))
            owner.send(pid)
        elif (pid := int.from_bytes(order)) in helpers:
            helpers.remove(pid)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _run_root(orders: socket.socket) -> None:
    gc.disable()  # Importing torch and transformers would set off hundreds of collections that free nothing.
    while True:
        module, ends, _, _ = socket.recv_fds(orders, 1024, 1)
        if not module:
            return
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An import may run a program and ask how it ended.
        importlib.import_module(module.decode())
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the templates.
        for end in ends:
            _fork(orders, end, _run_template)


if __name__ == "__main__":
    _die_with(int(sys.argv[2]))
    logs.inherit("helper")
    # Signals to the whole process group are the owner's to handle: it may still have requests to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _run_root(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
