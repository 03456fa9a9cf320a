"""One host's part of a cluster, for the length of a `with` statement."""

import contextlib
import errno
import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, Self

from tercet.cluster import checks, memory, probes
from tercet.cluster.addresses import bind, host_of, local_host
from tercet.cluster.download import edition_of, fetch_model, has_encoder
from tercet.cluster.messages import Order
from tercet.cluster.plan import Plan, Seat, default_workers, open_seats, seat_workers, without_encoders
from tercet.cluster.supervisor import Supervisor
from tercet_common import secret
from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tercet_common.spec import Shape, parse_spec, parse_workers

Command = Literal["serve", "head", "router", "gateway", "worker"]
_PATIENCE_SECONDS = 60


class Host:
    """Entering returns once its services are up, or raises StartError. Leaving stops every process at once."""

    def __init__(
        self, settings: Settings, command: Command, roles: str = "", progress: Callable[[str], None] = lambda line: None
    ) -> None:
        """`roles` are those of the command `worker`."""
        if command == "head":  # so that all hosts can share one file
            settings = settings.model_copy(
                update={"ray_address": None, "node_address": settings.node_address or "127.0.0.1"}
            )
        elif command == "serve" and settings.ray_address and not settings.cluster_name:  # that Ray may have other users
            settings = settings.model_copy(update={"cluster_name": f"serve-{secrets.token_hex(4)}"})
        self.settings, self.command = settings, command
        self.seats: list[Seat] = []
        self._roles, self._progress = roles, progress
        self._has_router, self._has_gateway = (command in ("serve", part) for part in ("router", "gateway"))
        self._started = False

    @property
    def http_url(self) -> str:
        scheme = "https" if self.settings.tls_cert else "http"
        return f"{scheme}://{local_host(self.settings.host)}:{self.settings.port}"

    @property
    def pid(self) -> int:
        """The keeper. All the host's other processes descend from it."""
        return self._supervisor.pid

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self._started = True
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def drain(self) -> None:
        """Begin to stop: refuse new requests and finish the accepted ones, within `drain_timeout`."""
        self._supervisor.send(Order.DRAIN)

    def wait(self) -> None:
        """Block until the host has drained. Raise the error that keeps it from starting again, if one does."""
        self._supervisor.wait()
        if self._supervisor.error:
            raise self._supervisor.error

    def _start(self, stack: contextlib.ExitStack) -> None:
        settings, workers = self.settings, self._workers()
        self._check()
        public = ["port"] * self._has_gateway + ["grpc_port"] * (self.command == "serve")
        ports = {field: stack.enter_context(self._reserve(field, "host")).getsockname()[1] for field in public}
        self.settings = settings = settings.model_copy(update=ports)
        if settings.node_address:
            self._reserve("ray_port" if not settings.ray_address else "internal_ports", "node_address").close()
        is_private = not settings.ray_address and not settings.node_address
        self._supervisor = Supervisor(settings, self.command, secrets.token_hex(32) if is_private else secret.read())
        stack.callback(self._supervisor.close)
        if settings.probe_port:
            listener = self._reserve("probe_port", "node_address" if settings.node_address else "host")
            stack.enter_context(probes.serve(listener, self._probes()))
        self._supervisor.send(self._plan(workers))
        self._wait_until(lambda: not self._supervisor.health.waiting_for)

    def _workers(self) -> list[Shape] | None:
        """None leaves it to the devices."""
        settings = self.settings
        if self.command == "worker":
            return parse_workers(self._roles, settings.tensor_parallel, "roles")
        listed = None if settings.workers is None else parse_spec(settings.workers, settings.tensor_parallel)
        return listed if self.command == "serve" else []

    def _plan(self, workers: list[Shape] | None) -> Plan:
        settings = self.settings
        if workers == []:
            folder = fetch_model(settings, self._progress, weights=False) if self._has_router else None
            return Plan(settings, folder, [], self._has_router, self._has_gateway, edition_of(folder) if folder else "")
        ray_places = self.command == "serve" and bool(settings.ray_address)
        sizes = {worker.ranks for worker in workers} if workers else {settings.tensor_parallel}
        with ThreadPoolExecutor(1) as pool:
            probe = pool.submit(lambda: [] if ray_places else memory.free_on_gpus())
            folder = fetch_model(settings, self._progress, weights=not ray_places, sizes=sizes)
        encodes, gpus = has_encoder(folder), self._lendable_gpus() if ray_places else len(probe.result())
        if not gpus and not ray_places:
            checks.check_no_gpu_was_given()
        workers = workers or default_workers(gpus, encodes, settings.tensor_parallel)
        workers = workers if encodes else without_encoders(workers)
        spec = ",".join(map(str, workers))
        self.seats = open_seats(workers) if ray_places else seat_workers(workers, probe.result(), memory.free_on_host())
        self._progress(f"Loading {settings.model} as {spec}" if spec else f"{settings.model} has nothing to encode")
        if self.command == "serve":
            self.settings = settings.model_copy(update={"workers": spec})
        there = {"model": str(folder), "served_model_name": settings.name} if os.path.isdir(settings.model) else {}
        settings = self.settings.model_copy(update=there)
        return Plan(settings, folder, self.seats, self._has_router, self._has_gateway, edition_of(folder))

    def _lendable_gpus(self) -> int:
        self._wait_until(lambda: self._supervisor.health.lendable is not None)
        cpus, gpus = self._supervisor.health.lendable or (0, 0)
        if not cpus and not gpus:
            raise StartError(
                f"The Ray cluster at {self.settings.ray_address} has no CPU or GPU free for workers. "
                "To add a host to `tercet head`, use `tercet worker`.",
                "ray_address",
            )
        return int(gpus)

    def _wait_until(self, reached: Callable[[], object], fault: str = "") -> None:
        """With a `fault` to name, it gives up after a while."""
        told, deadline = {"", "Ray", "the model"}, time.monotonic() + _PATIENCE_SECONDS
        while not reached():
            if fault and time.monotonic() > deadline:
                raise StartError(f"{fault} after {_PATIENCE_SECONDS} s; see the log above.")
            if (waiting_for := self._supervisor.health.waiting_for) not in told:
                told.add(waiting_for)
                self._progress(f"Waiting for {waiting_for}")
            if self._supervisor.wait(0.02):
                raise self._supervisor.error or StartError("The cluster was stopped while it was starting.")

    def _probes(self) -> dict[str, probes.Probe]:
        supervisor = self._supervisor

        def unready() -> str:
            health = supervisor.health
            if supervisor.ending:
                return "draining"
            if health.waiting_for and self.command != "serve":  # a whole cluster may have workers to spare
                return f"waiting for {health.waiting_for}"
            if self._has_gateway:
                return "" if probes.gateway_is_ready(self.settings) else "no router can serve a request"
            if health.router and not probes.router_is_ready(self.settings, health.router):
                return "some role has no worker"
            return "" if health.moving else "standing still"

        paths = {
            "/started": probes.verdict(lambda: "" if self._started else f"waiting for {supervisor.health.waiting_for}"),
            "/ready": probes.verdict(unready),
            "/live": probes.verdict(lambda: "" if supervisor.live else "standing still"),
        }
        if self._has_router:
            paths["/metrics"] = lambda: probes.router_metrics(self.settings, supervisor.health.router)
        return paths

    def _reserve(self, port_field: str, host_field: str) -> socket.socket:
        host, port = getattr(self.settings, host_field), getattr(self.settings, port_field) or 0
        try:
            return bind(host, port)
        except OSError as error:
            flag, host_flag = checks.flag(port_field), checks.flag(host_field)
            if error.errno == errno.EADDRINUSE:
                raise StartError(f"Port {port} is taken. Stop what uses it, or choose another with {flag}.") from None
            raise StartError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Check {host_flag} and {flag}."
            ) from None

    def _check(self) -> None:
        settings = self.settings
        if self.command not in ("serve", "head") and not settings.ray_address:
            raise StartError("Give the address of `tercet head` with --ray-address HOST:PORT.", "ray_address")
        if settings.ray_address:
            secret.require(host_of(settings.ray_address))
        if settings.node_address:
            secret.require(settings.node_address)
        for fault in checks.faults(settings, self._has_router, self._has_gateway):
            raise fault
