"""The Ray actors of a cluster. Each works on a thread of its own and leaves the main one to Ray and to signals.

An actor whose work ends, drained or broken, exits its process, and Ray starts it again with the same arguments.
"""

import asyncio
import gc
import json
import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import ray
import uvloop
from ray.experimental import internal_kv

from tercet.cluster.addresses import bind, local_host
from tercet.cluster.plan import Plan, Seat
from tercet_common.errors import StartError, TercetError

log = logging.getLogger(__name__)

WORKER_PREFIX = "worker:"
_STEADY_SECONDS = 30
_LONGEST_BACK_OFF = 16


class Service:
    """No method may be a coroutine: Ray would then run all of them off the main thread."""

    def __init__(self, plan: Plan, name: str) -> None:
        self._plan = plan
        self._name = name
        self._address: Future[str] = Future()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pulsed = threading.Event()
        self._stop: Callable[[], object] = partial(os._exit, 0)
        for variable, value in plan.environment.items():
            os.environ.pop(variable, None)
            if value is not None:
                os.environ[variable] = value
        sys.path.append(os.getcwd())  # where a logits processor's module may lie
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%X", force=True)
        for package in ("tercet", "tercet_core", "tercet_router", "tercet_gateway"):
            logging.getLogger(package).setLevel(logging.INFO)
        signal.signal(signal.SIGTERM, lambda *_: self._drain())
        self._restarted = self._retired = False
        self._thread = threading.Thread(target=self._live, name=name, daemon=True)
        self._thread.start()

    def address(self) -> str | TercetError | None:
        """None while it starts. The short wait lets a caller ask in a loop, and still lets signals in."""
        try:
            return self._address.result(0.5)
        except TimeoutError:
            return None
        except TercetError as error:
            return error

    def pulse(self) -> tuple[int | None, bool]:
        """The process, once it has started, and whether its event loop has run since the last pulse."""
        running = self._loop is None or self._pulsed.is_set()
        self._pulsed.clear()
        if self._loop:
            self._loop.call_soon_threadsafe(self._pulsed.set)
        return os.getpid() if self._address.done() else None, running

    def retire(self, seconds: float) -> None:
        """Finish the accepted work and take no more. The process stays, so that Ray starts no other."""
        self._retired = True
        self._stop()
        self._thread.join(seconds)

    def _drain(self) -> None:
        """Finish the accepted work, and exit."""
        deadline = threading.Timer(self._plan.settings.drain_timeout + 1, os._exit, [0])
        deadline.daemon = True
        deadline.start()
        self._stop()

    def _serve(self) -> None:
        raise NotImplementedError

    def _live(self) -> None:
        try:
            self._back_off()
            self._serve()
        except BaseException as error:
            if not isinstance(error, TercetError):
                log.exception("%s failed", self._name)
                error = StartError(f"{self._name} failed to start: {type(error).__name__}: {error}")
            elif self._restarted:
                log.error("%s failed: %s", self._name, error)
            if not self._restarted and not self._address.done():
                self._address.set_exception(error)  # the cluster's start fails with it
                return
        if not self._retired:
            sys.stderr.flush()
            os._exit(1)

    def _back_off(self) -> None:
        """Wait longer after each short life in a row. Ray's key-value store remembers the last one."""
        key = f"tercet/lives/{self._name}"
        born, short_lives = json.loads(internal_kv._internal_kv_get(key) or "[0, 0]")
        self._restarted = bool(born)
        short_lives = short_lives + 1 if time.time() - born < _STEADY_SECONDS else 0
        delay = min(0.25 * 2**short_lives, _LONGEST_BACK_OFF) if short_lives else 0
        internal_kv._internal_kv_put(key, json.dumps([time.time() + delay, min(short_lives, 8)]))
        if self._restarted:
            log.warning("restarting %s%s", self._name, f" in {delay:g} s" if delay else "")
        time.sleep(delay)

    def _stop_event(self) -> asyncio.Event:
        stop, self._loop = asyncio.Event(), asyncio.get_running_loop()
        self._stop = partial(self._loop.call_soon_threadsafe, stop.set)
        return stop


class Worker(Service):
    def __init__(self, plan: Plan, seat: Seat) -> None:
        self._seat = seat
        super().__init__(plan, seat.name)

    def _serve(self) -> None:
        if (
            self._seat.gpu is None and len(self._plan.seats) > 1
        ):  # or an idle worker's threads would spin on shared cores
            os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        gc.disable()  # importing torch and transformers would set off hundreds of collections that free nothing
        from tercet.compose import build_worker
        from tercet_common.port import Port

        gc.freeze()
        gc.enable()
        settings, seat = self._plan.settings, self._seat
        worker_id = f"{seat.name}-{secrets.token_hex(3)}"
        worker = build_worker(settings, self._plan.folder, worker_id, seat.roles, seat.gpu, seat.memory_bytes)
        gc.freeze()  # a full collection over the model's and tokenizer's objects would stall a step
        port = Port(worker.card, "127.0.0.1", settings.freeze_timeout)
        self._stop = worker.drain
        self._address.set_result(port.address)
        try:
            worker.run(port)
        finally:
            port.close()


class Router(Service):
    def workers(self) -> list[tuple[str, str]]:
        """The id and state of each worker that the router is linked to."""

        async def look() -> list[tuple[str, str]]:
            return [(worker.id, worker.state) for worker in self._dispatcher.cluster().workers]

        assert self._loop
        return asyncio.run_coroutine_threadsafe(look(), self._loop).result()

    def _serve(self) -> None:
        # Only the tokenizer is wanted of transformers, which would import torch if it found it: 600 MB, and seconds.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from tercet_router.dispatch import Dispatcher
        from tercet_router.server import serve

        settings = self._plan.settings

        def started(port: int) -> None:
            gc.freeze()
            self._address.set_result(f"{local_host(settings.host)}:{port}")

        async def route() -> None:
            self._dispatcher = Dispatcher(settings, _Directory().addresses)
            linking = asyncio.create_task(self._dispatcher.run())
            await serve(settings, self._plan.folder, self._dispatcher, started, self._stop_event())
            linking.cancel()

        uvloop.run(route())


class Gateway(Service):
    def _serve(self) -> None:
        from tercet_gateway.server import serve

        settings = self._plan.settings
        host = local_host(settings.host)

        async def listen() -> None:
            with bind(settings.host, settings.port) as listener:
                listener.listen(socket.SOMAXCONN)
                gc.freeze()
                self._address.set_result(f"{host}:{settings.port}")
                await serve(settings, listener, [f"{host}:{settings.grpc_port}"], self._stop_event())

        uvloop.run(listen())


class _Directory:
    """The addresses of Ray's named workers. A thread keeps them current, so that a slow Ray holds nobody up."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}
        threading.Thread(target=self._follow, name="directory", daemon=True).start()

    async def addresses(self) -> list[str]:
        return list(self._known.values())

    def _follow(self) -> None:
        questions: dict[ray.ObjectRef, str] = {}
        while True:
            try:
                self._ask_for_a_second(questions)
            except Exception as error:
                log.warning("cannot ask Ray for the workers: %s", error)
                time.sleep(1)

    def _ask_for_a_second(self, questions: "dict[ray.ObjectRef, str]") -> None:
        end = time.monotonic() + 1
        names = {name for name in ray.util.list_named_actors() if name.startswith(WORKER_PREFIX)}
        self._known = {name: address for name, address in self._known.items() if name in names}
        for name in names - set(questions.values()):
            questions[ray.get_actor(name).address.remote()] = name
        while questions and (left := end - time.monotonic()) > 0:
            for answer in ray.wait(list(questions), timeout=left)[0]:
                name = questions.pop(answer)
                try:
                    address = ray.get(answer)
                except ray.exceptions.RayActorError:
                    address = ""  # it is being restarted
                if address and isinstance(address, str):
                    self._known = {**self._known, name: address}
                else:
                    self._known = {other: known for other, known in self._known.items() if other != name}
                    if address is None:
                        questions[ray.get_actor(name).address.remote()] = name
        time.sleep(max(end - time.monotonic(), 0))
