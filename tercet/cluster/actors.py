"""The Ray actors of a cluster. Each works on a thread of its own and leaves the main one to Ray and to signals.

An actor whose work ends, drained or broken, exits its process. Ray starts it again with the same arguments, and its
watch tells it when to begin.
"""

import asyncio
import contextlib
import gc
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ray
import uvloop

from tercet.cluster import memory, transports
from tercet.cluster.addresses import Ports, bind, local_host
from tercet.cluster.directory import Directory
from tercet.cluster.download import fetch_model
from tercet.cluster.plan import CPU_SHARE, GPU_SHARE, Plan, Seat
from tercet_common import forks, logs, secret
from tercet_common.errors import StartError, TercetError
from tercet_core.lanes import LANES

log = logging.getLogger(__name__)


class Surroundings(NamedTuple):
    """What an actor takes over from the command that started it."""

    environment: dict[str, str | None]
    log_pipe: Path | None
    """None on another's node, where Ray forwards the log."""


class Pulse(NamedTuple):
    pid: int
    begun: bool
    address: str | None
    """None while it starts; empty for one that nobody calls."""
    progress: int | None
    """It stands still when the work does. None if there is nothing to go by."""
    error: TercetError | None
    """Why it could not start."""
    finished: bool


class Service:
    """No method may be a coroutine: Ray would then run all of them off the main thread."""

    def __init__(self, plan: Plan, surroundings: Surroundings, name: str) -> None:
        self._plan, self._settings = plan, plan.settings
        self._address: str | None = None
        self._error: TercetError | None = None
        self._progress: Callable[[], int | None] = lambda: None
        self._stop: Callable[[], object] = partial(os._exit, 0)
        self._retired = False
        self._thread = threading.Thread(target=self._live, name=name, daemon=True)
        for variable, value in surroundings.environment.items():
            os.environ.pop(variable, None)
            if value is not None:
                os.environ[variable] = value
        if surroundings.log_pipe:
            with open(surroundings.log_pipe, "wb") as pipe:
                for descriptor in (1, 2):
                    os.dup2(pipe.fileno(), descriptor)
        sys.path.append(os.getcwd())  # where a logits processor's module may lie
        logs.configure(plan.settings, name)
        signal.signal(signal.SIGTERM, lambda *_: self._drain())

    def begin(self) -> None:
        if not self._thread.ident:
            self._thread.start()

    def pulse(self) -> Pulse:
        begun, finished = bool(self._thread.ident), not self._thread.is_alive()
        return Pulse(os.getpid(), begun, self._address, self._progress(), self._error, finished)

    def retire(self) -> None:
        """Finish the accepted work and take no more. The process stays, so that Ray starts no other."""
        self._retired = True
        self._stop()

    def _drain(self) -> None:
        """Finish the accepted work, and exit."""
        deadline = threading.Timer(self._settings.drain_timeout + 1, os._exit, [0])
        deadline.daemon = True
        deadline.start()
        self._stop()

    def _serve(self) -> None:
        raise NotImplementedError

    def _live(self) -> None:
        name = self._thread.name
        try:
            self._serve()
        except BaseException as error:
            if not isinstance(error, TercetError):
                log.exception("%s failed", name)
                error = StartError(f"{name} failed to start: {type(error).__name__}: {error}")
            elif self._address is not None:
                log.error("%s failed: %s", name, error)
            if self._address is None:
                self._error = error
                return
        if not self._retired:
            sys.stderr.flush()
            os._exit(1)

    def _on_loop(self) -> asyncio.Event:
        """Take the running event loop for the work. Return the event that asks it to stop."""
        stop, loop, turns = asyncio.Event(), asyncio.get_running_loop(), 0

        def turn() -> None:
            nonlocal turns
            turns += 1

        def soon(action: Callable[[], None]) -> int:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(action)
            return turns

        self._stop, self._progress = partial(soon, stop.set), partial(soon, turn)
        return stop

    def _directory(self) -> Directory:
        head = self._settings.ray_address or ray.get_runtime_context().gcs_address
        return Directory(self._settings, head, self._plan.edition)


class Worker(Service):
    """One rank of a worker. Only the first has an address."""

    def __init__(self, plan: Plan, surroundings: Surroundings, seat: Seat) -> None:
        super().__init__(plan, surroundings, seat.name)
        self._seat = seat
        self._host = ray.util.get_node_ip_address()
        self._given_gpus = [str(gpu) for gpu in ray.get_gpu_ids()]

    def _serve(self) -> None:
        settings, seat, ports = self._settings, self._seat, Ports.of(self._settings)
        secret.require(self._host)
        folder, gpu, memory_bytes = self._place()
        transports.configure(self._host, ports.nixl)
        LANES.listen()
        if gpu is None and len(self._plan.seats) > 1:  # or an idle worker's threads would spin on shared cores
            os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        if "d" in seat.roles and not seat.rank.number:
            forks.ROOT.order("xgrammar")  # so that the helpers' imports run beside this process's
        gc.disable()  # importing torch and transformers would set off hundreds of collections that free nothing
        from tercet import compose
        from tercet_common.port import Port

        gc.freeze()
        gc.enable()
        if seat.rank.number:
            follower = compose.build_follower(settings, folder, gpu, memory_bytes, seat.rank)
            gc.freeze()
            self._stop, self._address = follower.drain, ""
            follower.run()
            return
        worker_id = f"{seat.name}-{secrets.token_hex(3)}"
        worker = compose.build_worker(settings, folder, worker_id, seat.roles, gpu, memory_bytes, seat.rank)
        gc.freeze()  # a full collection over the model's and tokenizer's objects would stall a step
        port = Port(worker.card, local_host(self._host), settings.freeze_timeout, ports.workers)
        self._stop, self._progress, self._address = worker.drain, port.beats, port.address
        try:
            worker.run(port)
        finally:
            port.close()

    def _place(self) -> tuple[Path, int | None, int]:
        """The model's folder, the GPU and the memory. On a node that Ray chose, they are found out here."""
        plan, seat = self._plan, self._seat
        if plan.folder and seat.memory_bytes is not None:
            return plan.folder, seat.gpu, seat.memory_bytes
        folder = fetch_model(self._settings, log.info)
        if not self._given_gpus:
            return folder, None, int(memory.free_on_host() * CPU_SHARE / len(plan.seats))
        (given,), visible = self._given_gpus, os.environ.get("CUDA_VISIBLE_DEVICES")
        if not (free := memory.free_on_gpus(given)):
            raise StartError(f"Ray gave {seat.name} GPU {given} of {self._host}, which CUDA does not find.")
        return folder, visible.split(",").index(given) if visible else int(given), int(free[0] * GPU_SHARE)


class Router(Service):
    def _serve(self) -> None:
        # Only the tokenizer is wanted of transformers, which would import torch if it found it: 600 MB, and seconds.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from tercet_router.dispatch import Dispatcher
        from tercet_router.server import serve

        settings, node = self._settings, ray.util.get_node_ip_address()
        if not self._plan.gateway and settings.host in secret.LOOPBACK and node not in secret.LOOPBACK:
            # Gateways must reach it, and nobody has asked for it to be public.
            settings = settings.model_copy(update={"host": node, "api_key": settings.api_key or secret.token()})
        host = local_host(node if settings.host in ("0.0.0.0", "::") else settings.host)
        workers: list[str] = []

        def started(port: int) -> None:
            gc.freeze()
            self._address = f"{host}:{port}"

        async def route() -> None:
            assert self._plan.folder
            dispatcher = Dispatcher(settings, workers)
            following = asyncio.create_task(self._directory().follow("worker", workers))
            linking = asyncio.create_task(dispatcher.run())
            await serve(settings, self._plan.folder, dispatcher, started, self._on_loop())
            following.cancel()
            linking.cancel()

        uvloop.run(route())


class Gateway(Service):
    def _serve(self) -> None:
        from tercet_gateway.server import serve

        settings, own_router = self._settings, self._plan.router
        host = local_host(settings.host)
        routers = [f"{host}:{settings.grpc_port}"] if own_router else []

        async def listen() -> None:
            following = None if own_router else asyncio.create_task(self._directory().follow("router", routers))
            with bind(settings.host, settings.port) as listener:
                listener.listen(socket.SOMAXCONN)
                gc.freeze()
                stop, self._address = self._on_loop(), f"{host}:{settings.port}"
                await serve(settings, listener, routers, stop, own_router)
            if following:
                following.cancel()

        uvloop.run(listen())
