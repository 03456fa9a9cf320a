"""Helper processes that can be killed, for work on users' input that must not share the step loop's GIL.

A thread of the owner waits on each call. forks.py makes the processes.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from tercet_common.errors import InternalError
from tercet_common.forks import BROKEN, Channel, Template, unwrap

_CANCEL_SECONDS = 0.1  # how soon a cancelled call loses its helper


class Sandbox:
    """Runs calls of `factory(*args)` in up to `processes` helpers, one call at a time in each. Calls that are marked
    as long have as many again, so that the others never wait behind them."""

    def __init__(self, factory: Callable[..., Callable[..., Any]], args: tuple[Any, ...], processes: int) -> None:
        self._recipe = factory, args
        self._lock = threading.Lock()
        self._template: Template | None = None
        self._idle: list[tuple[int, Channel]] = []  # A stack, so that the warmest helper is used again.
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
        except BROKEN:
            raise InternalError("a helper process crashed on this request") from None
        finally:
            with self._lock:
                if reply:
                    self._idle.append(helper)
                else:
                    self._discard(pid, channel)
        if not reply:
            raise TimeoutError(f"the work took more than {timeout:g} s")
        return unwrap(reply)

    def _take(self) -> tuple[int, Channel]:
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
            except BROKEN as error:
                raise InternalError(f"a helper process could not start: {error!r}") from None

    def _start_template(self) -> None:
        if self._template:
            self._template.close()
            self._template.channel.socket.close()
        self._template = Template(*self._recipe)
        if self._closed:
            self._template.close()
        try:
            self._template.load()
        except BaseException:
            self._template.close()
            raise

    def _discard(self, pid: int, channel: Channel) -> None:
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
