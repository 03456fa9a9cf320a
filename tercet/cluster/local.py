"""A whole cluster on this machine, for the length of a `with` statement."""

import contextlib
import errno
import http.client
import multiprocessing
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import psutil

from tercet.cluster import head, memory
from tercet.cluster.addresses import bind, local_host
from tercet.cluster.download import fetch_model, has_encoder
from tercet.cluster.plan import Plan, Seat, default_workers, seat_workers, without_encoders
from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tercet_common.spec import parse_spec

if TYPE_CHECKING:
    from tercet.client import Client

_SET_BY_RAY = ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
_LONGEST_TEMP_PATH = 24
"""Ray's sockets lie deep in its folder, and a socket's path has at most 107 bytes."""
_HEALTH_SECONDS = 60


class Cluster:
    """Entering returns once a request can be served, or raises StartError. Leaving stops every process at once."""

    def __init__(self, settings: Settings, progress: Callable[[str], None] = lambda line: None) -> None:
        self.settings = settings
        self.seats: list[Seat] = []
        self._progress = progress

    @property
    def http_url(self) -> str:
        scheme = "https" if self.settings.tls_cert else "http"
        return f"{scheme}://{local_host(self.settings.host)}:{self.settings.port}"

    @property
    def grpc_address(self) -> str:
        return f"{local_host(self.settings.host)}:{self.settings.grpc_port}"

    @property
    def pid(self) -> int:
        """The head process. All the cluster's others descend from it."""
        return self._head.pid

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def drain(self) -> None:
        """Begin to stop: refuse new requests and finish the accepted ones, within `drain_timeout`."""
        self._head.terminate()

    def wait(self) -> int:
        """Block until the cluster has stopped. Return 0 if it drained."""
        return self._head.wait()

    def _start(self, stack: contextlib.ExitStack) -> None:
        settings = self.settings
        workers = None if settings.workers is None else parse_spec(settings.workers)
        _check(settings)
        ports = {field: self._reserve(stack, field) for field in ("port", "grpc_port")}
        environment = self._start_head(stack)
        with ThreadPoolExecutor(1) as pool:
            probe = pool.submit(memory.free_on_gpus)
            folder = fetch_model(settings, self._progress)
        encodes = has_encoder(folder)
        workers = workers or default_workers(len(probe.result()), encodes)
        workers = workers if encodes else without_encoders(workers)
        self.seats = seat_workers(workers, probe.result(), memory.free_on_host(psutil.virtual_memory().available))
        self.settings = settings.model_copy(update={**ports, "workers": ",".join(workers)})

        self._progress(f"Loading {settings.model} as {self.settings.workers}")
        try:
            with contextlib.suppress(OSError):  # if the head has failed, its last message says why
                self._connection.send(Plan(self.settings, folder, self.seats, environment))
            while (news := self._connection.recv()) is not head.READY:
                if isinstance(news, Exception):
                    raise news
                self._progress(news)
        except (EOFError, ConnectionError):
            raise StartError("Ray's head process ended while the cluster was starting.") from None
        self._wait_for_health()

    def _reserve(self, stack: contextlib.ExitStack, field: str) -> int:
        host, port, flag = self.settings.host, getattr(self.settings, field), "--" + field.replace("_", "-")
        try:
            return stack.enter_context(bind(host, port)).getsockname()[1]
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StartError(f"Port {port} is taken. Stop what uses it, or choose another with {flag}.") from None
            raise StartError(f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and {flag}.") from None

    def _start_head(self, stack: contextlib.ExitStack) -> dict[str, str | None]:
        """Return what the actors must put back in their environment."""
        parent = tempfile.gettempdir()
        home = Path(tempfile.mkdtemp(prefix="tercet-", dir=parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp"))
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        for_ray = head.ray_environment(home)
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._head = subprocess.Popen(
                [sys.executable, "-P", "-m", "tercet.cluster", str(theirs.fileno()), str(home)],
                env={"UCX_NET_DEVICES": "lo", **os.environ, "PYTHONPATH": path, **for_ray},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the owner
            )
        stack.callback(self._head.wait)
        stack.callback(self._hang_up)
        return {variable: os.environ.get(variable) for variable in ("HOME", *_SET_BY_RAY)}

    def _hang_up(self) -> None:
        with self._connection, contextlib.suppress(OSError):
            self._connection.send(head.STOP)  # a fork of this process could keep the connection open

    def _wait_for_health(self) -> None:
        address = f"{local_host(self.settings.host)}:{self.settings.port}"
        deadline = time.monotonic() + _HEALTH_SECONDS
        while time.monotonic() < deadline:
            connection = http.client.HTTPConnection(address, timeout=5)
            if self.settings.tls_cert:  # it is our own gateway, under a name that its certificate need not have
                connection = http.client.HTTPSConnection(address, timeout=5, context=ssl._create_unverified_context())
            with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.05)
        raise StartError(f"{self.http_url}/health did not answer 200 within {_HEALTH_SECONDS} s; see the log above.")


def _check(settings: Settings) -> None:
    if settings.port == settings.grpc_port != 0:
        raise StartError(f"--port and --grpc-port are both {settings.port}. Give each its own.")
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise StartError("TLS needs both --tls-cert and --tls-key.")
    for field in ("tls_cert", "tls_key", "chat_template"):
        if (file := getattr(settings, field)) and not os.path.isfile(file):
            raise StartError(f"--{field.replace('_', '-')}: there is no file {file}.", field)


@contextlib.contextmanager
def serve(model: str | os.PathLike[str], **settings: Any) -> Iterator["Client"]:
    """Start a cluster and give a client of it. `settings` are fields of Settings; the ports default to free ones."""
    from tercet.client import Client
    from tercet.config import make_settings

    chosen = make_settings({"model": os.fspath(model), "port": 0, "grpc_port": 0, **settings})
    with Cluster(chosen) as cluster, Client.of(cluster.settings, cluster.grpc_address) as client:
        yield client
