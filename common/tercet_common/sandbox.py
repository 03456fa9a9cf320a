"""Helper processes that can be killed, for work on users' input that must not share the step loop's GIL.

A fresh interpreter, the template, imports the libraries and calls the factory. Helpers are forks of it, so one
costs milliseconds, and none inherits the owner's threads or CUDA context. A thread of the owner waits on each call.
"""

import contextlib
import ctypes
import gc
import logging
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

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
_CANCEL_SECONDS = 0.1  # how soon a cancelled call loses its helper
_BROKEN = (OSError, EOFError, pickle.UnpicklingError)
log = logging.getLogger(__name__)


class _Channel:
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


class _Template:
    """The owner's handle on the template. The thread that makes it must outlive it: see `_die_with`."""

    def __init__(self, factory: Callable[..., Callable[..., Any]], args: tuple[Any, ...]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        self.channel = _Channel(ours)
        self._recipe = factory, args

    def load(self) -> None:
        self.channel.send(self._recipe)
        _unwrap(self.channel.receive())

    def fork(self) -> tuple[int, _Channel]:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.channel.socket, [bytes(4)], [theirs.fileno()])
        return self.channel.receive(), _Channel(ours)

    def kill(self, helper: int) -> None:
        with contextlib.suppress(OSError):
            self.channel.socket.sendall(helper.to_bytes(4))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Sandbox:
    """Runs calls of `factory(*args)` in up to `processes` helpers, one call at a time in each. Calls that are marked
    as long have as many again, so that the others never wait behind them."""

    def __init__(self, factory: Callable[..., Callable[..., Any]], args: tuple[Any, ...], processes: int) -> None:
        self._recipe = factory, args
        self._lock = threading.Lock()
        self._template: _Template | None = None
        self._idle: list[tuple[int, _Channel]] = []  # A stack, so that the warmest helper is used again.
        self._closed = False
        self._queues = {long: ThreadPoolExecutor(processes, thread_name_prefix="sandbox") for long in (False, True)}
        self._started = self._queues[False].submit(lambda: self._idle.append(self._take()))

    def wait_ready(self) -> None:
        """Raises what the factory raised."""
        self._started.result()

    def submit(self, *args: Any, timeout: float, long: bool = False) -> Future[Any]:
        """The time counts from when a helper takes the call. Past it, the future has a TimeoutError. Cancelling the
        future ends the call, even if it is under way."""
        call: Future[Any] = Future()  # The executor's own cannot be cancelled once it runs.
        self._queues[long].submit(self._call, args, timeout, call.cancelled).add_done_callback(partial(_settle, call))
        return call

    def close(self) -> None:
        self._closed = True
        for queue in self._queues.values():
            queue.shutdown(wait=False, cancel_futures=True)
        if self._template:
            self._template.close()
        for queue in self._queues.values():
            queue.shutdown()
        for _, channel in self._idle:
            channel.socket.close()
        if self._template:
            self._template.close()
            self._template.channel.socket.close()

    def _call(self, args: tuple[Any, ...], timeout: float, cancelled: Callable[[], bool]) -> Any:
        if cancelled():
            return None
        helper = pid, channel = self._take()
        reply = None
        try:
            channel.send(args)
            deadline = time.monotonic() + timeout
            while not reply and not cancelled() and (left := deadline - time.monotonic()) > 0:
                if channel.readable(min(left, _CANCEL_SECONDS)):
                    reply = channel.receive()
        except _BROKEN:
            raise InternalError("a helper process crashed on this request") from None
        finally:
            with self._lock:
                if reply:
                    self._idle.append(helper)
                else:
                    self._discard(pid, channel)
        if not reply:
            raise TimeoutError(f"the work took more than {timeout:g} s")
        return _unwrap(reply)

    def _take(self) -> tuple[int, _Channel]:
        with self._lock:
            while self._idle:
                pid, channel = self._idle.pop()
                if not channel.readable(0):  # An idle helper has nothing to say, so anything is its end.
                    return pid, channel
                self._discard(pid, channel)
            if self._closed:
                raise InternalError("the worker is shutting down")
            try:
                if self._template is None or self._template.channel.readable(0):
                    self._start_template()
                assert self._template
                return self._template.fork()
            except _BROKEN as error:
                raise InternalError(f"a helper process could not start: {error!r}") from None

    def _start_template(self) -> None:
        if self._template:
            self._template.close()
            self._template.channel.socket.close()
        self._template = _Template(*self._recipe)
        if self._closed:
            self._template.close()
        try:
            self._template.load()
        except BaseException:
            self._template.close()
            raise

    def _discard(self, pid: int, channel: _Channel) -> None:
        assert self._template
        self._template.kill(pid)
        channel.socket.close()


def _settle(call: Future[Any], work: Future[Any]) -> None:
    if work.cancelled():
        call.cancel()
    elif call.set_running_or_notify_cancel():
        if error := work.exception():
            call.set_exception(error)
        else:
            call.set_result(work.result())


def _attempt(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, TercetError | None]:
    try:
        return function(*args), None
    except TercetError as error:
        return None, error
    except Exception as error:
        logs.fault(log, "a helper process failed", error)
        return None, InternalError(f"a helper process failed: {type(error).__name__}: {error}")


def _unwrap(reply: tuple[Any, TercetError | None]) -> Any:
    result, error = reply
    if error:
        raise error
    return result


def _die_with(parent: int) -> None:
    """Has the kernel kill this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def _run_helper(function: Callable[..., Any], channel: _Channel, template: int) -> NoReturn:
    try:
        _die_with(template)
        while True:
            channel.send(_attempt(function, channel.receive()))
    except _BROKEN:
        pass
    except BaseException as error:
        logs.fault(log, "a helper process failed", error)
    os._exit(0)


def _run_template(owner: _Channel) -> None:
    """Each order is four bytes: a helper to kill, or zero with the socket of a helper to fork."""
    gc.disable()  # Importing torch and transformers would set off hundreds of collections that free nothing.
    factory, args = owner.receive()
    function, error = _attempt(factory, args)
    owner.send((None, error))
    gc.freeze()  # A collection in a helper would otherwise copy every page that holds an object.
    gc.enable()
    template = os.getpid()
    helpers = set()  # Reaped only when killed, so that these ids cannot pass to other processes.
    while True:
        order, ends, _, _ = socket.recv_fds(owner.socket, 4, 1)
        if not order:
            return
        if ends:
            with socket.socket(fileno=ends[0]) as end:
                if not (pid := os.fork()):
                    owner.socket.close()
                    _run_helper(function, _Channel(end), template)
            helpers.add(pid)
            owner.send(pid)
        elif (pid := int.from_bytes(order)) in helpers:
            helpers.remove(pid)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


if __name__ == "__main__":
    _die_with(int(sys.argv[2]))
    logs.inherit("helper")
    # Signals to the whole process group are the owner's to handle: it may still have requests to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(*_BROKEN):
        _run_template(_Channel(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)
