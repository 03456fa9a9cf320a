"""The process that owns a cluster's Ray and its actors, so that the user's process keeps its signals and environment.

Its owner sends it a Plan; it answers with lines of progress, then READY or an error. On SIGTERM it drains the cluster.
After that, on STOP, or when the connection closes because the owner has died, it kills all that descends from it.
"""

import contextlib
import ctypes
import logging
import os
import queue
import secrets
import shutil
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from tercet.cluster.plan import Plan
from tercet_common.errors import StartError, TercetError

READY, STOP = True, False
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
_PR_SET_CHILD_SUBREAPER = 36
_TICK_SECONDS = 1
# One heap of huge pages that keeps freed blocks: otherwise each layer on a CPU faults its activations in anew.
_MALLOC = {"arena_max": 1, "hugetlb": 1, "mmap_threshold": 32 << 20, "trim_threshold": 256 << 20}
_TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())


def ray_environment(home: Path) -> dict[str, str]:
    """Ray asks cloud metadata addresses at its start, unless its HOME has a bootstrap file: so it gets its own."""
    (home / BOOTSTRAP_FILE).write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # pools are sized to fill memory; that is no reason to kill a worker
        "RAY_DEDUP_LOGS": "0",
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _TUNABLES),
        "RAY_worker_niceness": "0",  # by default, any other process on the host would come before a step
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def _start_ray(home: Path) -> None:
    import ray

    if not (Path.home() / BOOTSTRAP_FILE).exists() or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        raise StartError("The head must be started through tercet.cluster.Cluster.")
    ray.init(
        address="local",
        namespace="tercet",
        num_cpus=0,
        num_gpus=0,
        object_store_memory=80 << 20,  # the least that Ray accepts; nothing is put there
        include_dashboard=False,
        logging_level=logging.ERROR,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(home),
        _plasma_directory=str(home),
    )


def _start_actors(plan: Plan, owner: Connection) -> dict[str, Any]:
    """Return them by name, once a request can be served."""
    import ray

    from tercet.cluster import actors

    def start(kind: type, name: str, argument: object) -> Any:
        actor: Any = ray.remote(kind)
        return actor.options(name=name, lifetime="detached", max_restarts=-1, num_cpus=0).remote(plan, argument)

    services = {
        f"worker {seat.name}": start(actors.Worker, actors.WORKER_PREFIX + seat.name, seat) for seat in plan.seats
    }
    router = services["the router"] = start(actors.Router, "router", "router")
    services["the gateway"] = start(actors.Gateway, "gateway", "gateway")
    questions = {service.address.remote(): name for name, service in services.items()}
    while questions:
        answer = ray.wait(list(questions))[0][0]
        name = questions.pop(answer)
        try:
            address = ray.get(answer)
        except ray.exceptions.RayActorError as error:
            raise StartError(f"While starting, {name} died, perhaps for lack of memory. Ray says: {error}") from None
        if isinstance(address, TercetError):
            raise address
        if address is None:
            questions[services[name].address.remote()] = name
        elif questions:
            owner.send(f"Waiting for {', '.join(sorted(questions.values()))}")
    while len(workers := ray.get(router.workers.remote())) < len(plan.seats):
        time.sleep(0.02)
    if odd := [worker for worker, state in workers if state == "mismatched"]:
        raise StartError(f"Worker {odd[0]} does not match the others; the log names the field.")
    return services


class _Watch:
    """Kills an actor that stands still, so that Ray restarts it. A worker's relay is quicker, but can freeze too."""

    def __init__(self, name: str, actor: Any, patience: float) -> None:
        self._name, self._actor, self._patience = name, actor, patience
        self._question = actor.pulse.remote()
        self._process: psutil.Process | None = None
        self._silence = 0

    def tick(self) -> None:
        import ray

        self._silence += _TICK_SECONDS
        if ray.wait([self._question], timeout=0)[0]:
            answer, self._question, self._process = self._question, self._actor.pulse.remote(), None
            with contextlib.suppress(ray.exceptions.RayError, psutil.Error):
                pid, running = ray.get(answer)
                self._process = psutil.Process(pid) if pid else None
                self._silence = 0 if running or not pid else self._silence
        if self._process and self._silence > self._patience:
            with contextlib.suppress(psutil.Error):
                self._process.kill()
                print(f"{self._name} stood still for {self._silence} s and was killed", file=sys.stderr)
            self._process, self._silence = None, 0


def _drain(services: list[Any], seconds: float) -> None:
    """From the outside in, so that each still has the next while it finishes."""
    import ray

    deadline = time.monotonic() + seconds
    for service in services:
        left = max(deadline - time.monotonic(), 0)
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(service.retire.remote(left), timeout=left + 1)


def _tear_down(home: Path, code: int) -> NoReturn:
    """This process adopts its orphans, so nothing escapes by losing its parent."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    shutil.rmtree(home, ignore_errors=True)
    os._exit(code)


def _bury_orphans(own: list[psutil.Process]) -> None:
    """End the helper processes of dead workers: all children but Ray's `own`."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error, ChildProcessError):
            if child not in own:
                child.kill()
                os.waitpid(child.pid, os.WNOHANG)


def main() -> None:
    owner, home = Connection(int(sys.argv[1])), Path(sys.argv[2])
    plans: queue.SimpleQueue[Plan] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while (order := owner.recv()) is not STOP:
                plans.put(order)
        logging.disable()
        _tear_down(home, 0)

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    threading.Thread(target=listen, daemon=True).start()
    try:
        _start_ray(home)
        own = psutil.Process().children()
        vital = [process for process in own if process.name() in ("gcs_server", "raylet")]
        plan = plans.get()
        services = _start_actors(plan, owner)
        draining = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: draining.set())
        owner.send(READY)
        watches = [_Watch(name, actor, 2 * plan.settings.freeze_timeout) for name, actor in services.items()]
        while not draining.wait(_TICK_SECONDS):
            for watch in watches:
                watch.tick()
            _bury_orphans(own)
            if any(process.status() == psutil.STATUS_ZOMBIE for process in vital):
                _tear_down(home, 1)
        _drain([services["the gateway"], services["the router"]], plan.settings.drain_timeout)
        _tear_down(home, 0)
    except Exception as error:
        owner.send(error if isinstance(error, TercetError) else StartError(f"Ray failed: {error!r}"))
    finally:
        _tear_down(home, 1)
