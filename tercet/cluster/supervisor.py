"""The command's side of its keeper: starting it, hearing from it, and starting another when it has ended."""

import contextlib
import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from tercet.cluster.messages import Charter, Health, Order
from tercet.cluster.node import ray_environment
from tercet.cluster.plan import Plan
from tercet_common.errors import StartError, TercetError
from tercet_common.settings import Settings

log = logging.getLogger(__name__)

_SET_BY_RAY = ("HOME", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
_LONGEST_TEMP_PATH = 24
"""Ray's sockets lie deep in its folder, and a socket's path has at most 107 bytes."""
_QUIET_SECONDS, _STUCK_SECONDS = 45, 90


class Supervisor:
    def __init__(self, settings: Settings, service: str, shared_secret: str) -> None:
        self.health = Health()
        self.error: TercetError | None = None
        self.ending: Order | None = None
        self._charter = Charter(settings, service, {variable: os.environ.get(variable) for variable in _SET_BY_RAY})
        self._secret = shared_secret
        self._environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._orders: list[Charter | Plan | Order] = [self._charter]
        self._lock = threading.RLock()  # a signal handler may take it too
        self._silence = 0
        self._start_keeper()
        self._stopped = threading.Event()  # a join that Ctrl-C interrupts would take the thread for ended
        threading.Thread(target=self._attend, name="supervisor", daemon=True).start()

    @property
    def pid(self) -> int:
        """The keeper. All the host's other processes descend from it."""
        return self._keeper.pid

    @property
    def live(self) -> bool:
        return self.health.moving and self._silence < _QUIET_SECONDS

    def send(self, order: Plan | Order) -> None:
        """To this keeper, and to those after it."""
        with self._lock, contextlib.suppress(OSError):
            if isinstance(order, Order):
                self.ending = order
            self._orders.append(order)
            self._connection.send(order)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the host has stopped."""
        return self._stopped.wait(seconds)

    def close(self) -> None:
        self.send(Order.STOP)  # a fork of this process could keep the connection open
        self.wait()

    def _start_keeper(self) -> None:
        parent = tempfile.gettempdir()
        self._home = tempfile.mkdtemp(prefix="tercet-", dir=parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp")
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", "tercet.cluster", str(theirs.fileno()), self._home],
                env=self._environment | ray_environment(Path(self._home), self._secret),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the command
            )
        for order in self._orders:
            self._connection.send(order)

    def _attend(self) -> None:
        try:
            while self._outlive_keeper():
                time.sleep(1)
                with self._lock:
                    if self.ending:
                        return
                    self._start_keeper()
        except OSError as error:
            self.error = StartError(f"Ray cannot be started again: {error}")
        finally:
            self._stopped.set()

    def _outlive_keeper(self) -> bool:
        """Return whether another is wanted."""
        self._listen()
        for pid in psutil.pids():  # what a killed keeper has left is still in its session
            with contextlib.suppress(OSError):
                if os.getsid(pid) == self._keeper.pid:
                    os.kill(pid, signal.SIGKILL)
        code = self._keeper.wait()
        shutil.rmtree(self._home, ignore_errors=True)
        with self._lock:
            self._connection.close()
        has_started, self.health, self._silence = self.health.lendable is not None, Health(), 0
        if self.ending or self.error or code == 0:
            return False
        if not has_started and not self._charter.settings.ray_address:
            self.error = StartError(f"Ray ended with status {code} while it was starting.")
        return not self.error

    def _listen(self) -> None:
        """Until the keeper has ended, or is stuck."""
        with contextlib.suppress(EOFError, OSError):
            while self._silence < _STUCK_SECONDS:
                if not self._connection.poll(1):
                    self._silence += 1
                elif isinstance(news := self._connection.recv(), Health):
                    self.health, self._silence = news, 0
                else:
                    self.error = news
            log.error("the process that keeps Ray has stood still for %d s: killing it", self._silence)
