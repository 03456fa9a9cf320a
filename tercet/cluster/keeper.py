"""The process that owns a host's Ray node and actors, so that the command's process keeps its signals and environment.

When it has drained, on STOP, or when the connection closes because the command has died, it kills all that descends
from it. It does the same when its node is of no more use, and the command then starts another keeper.
"""

import asyncio
import contextlib
import ctypes
import logging
import os
import secrets
import signal
import sys
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil
import ray

from tercet.cluster import sweep
from tercet.cluster.actors import Surroundings
from tercet.cluster.addresses import address_towards
from tercet.cluster.directory import Directory, HeadAway
from tercet.cluster.launch import Launch
from tercet.cluster.messages import Charter, Health, Order
from tercet.cluster.node import start_node
from tercet.cluster.plan import Plan
from tercet.cluster.watch import Watch
from tercet_common import logs, secret
from tercet_common.errors import StartError, TercetError

log = logging.getLogger(__name__)

_PR_SET_CHILD_SUBREAPER = 36
_TICK_SECONDS = 0.1
_TICKS_A_SECOND = 10
_JOIN_SECONDS = 180


class NodeLost(Exception):
    """This host needs a new Ray node."""


class Keeper:
    def __init__(self, owner: Connection, home: Path, charter: Charter) -> None:
        self._owner, self._home, self._charter, self._settings = owner, home, charter, charter.settings
        self._tag = f"host-{secrets.token_hex(4)}"
        self._plan: Future[Plan] = Future()
        self._draining = False
        self._health = Health()
        self._launch: Launch | None = None
        self._own: list[psutil.Process] = []

    def listen(self) -> NoReturn:
        with contextlib.suppress(EOFError, OSError):
            while (order := self._owner.recv()) is not Order.STOP:
                if order is Order.DRAIN:
                    self.drain()
                else:
                    self._plan.set_result(order)
        self.tear_down(0)

    def drain(self) -> None:
        self._draining = True

    async def run(self) -> None:
        """Return once the host has drained."""
        tasks = [asyncio.create_task(work) for work in (self._serve(), self._report())]
        try:
            for finished in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                finished.result()
        except NodeLost as reason:
            log.warning("%s: starting this host's part of the cluster again", reason)
            self.tear_down(1)
        except Exception as error:
            if self._settings.ray_address and not isinstance(error, TercetError):
                log.error("cannot join the head at %s: %s", self._settings.ray_address, error or type(error).__name__)
            else:
                self._owner.send(error if isinstance(error, TercetError) else StartError(f"Ray failed: {error!r}"))
            self.tear_down(1)
        self.tear_down(0)

    def tear_down(self, code: int) -> NoReturn:
        logging.disable()
        if self._launch:
            giving_back = threading.Thread(target=self._launch.give_back, daemon=True)
            giving_back.start()
            giving_back.join(5)
        try:
            os.execv(sys.executable, [sys.executable, "-P", sweep.__file__, str(self._home), str(code)])
        finally:
            os._exit(code)  # the command sweeps up after a keeper that could not

    @property
    def _watches(self) -> list[Watch]:
        return self._launch.watches if self._launch else []

    async def _serve(self) -> None:
        """Calls into Ray wait for the head without end, so each has a thread and a deadline."""
        settings = self._settings
        address = await self._find_head() if settings.ray_address else settings.node_address or "127.0.0.1"
        self._health = Health()
        borrows = self._charter.service == "serve" and bool(settings.ray_address)
        async with asyncio.timeout(_JOIN_SECONDS):
            node = await asyncio.to_thread(start_node, settings, self._home, address, self._tag, borrows)
            free = await asyncio.to_thread(ray.available_resources)
        self._own = psutil.Process().children()
        if not secret.read():
            log.warning("%s is not set, so any user of this machine can run code in this cluster", secret.VARIABLE)
        self._health = Health("the model", lendable=(free.get("CPU", 0), free.get("GPU", 0)))
        plan, here = await asyncio.wrap_future(self._plan), Surroundings(self._charter.environment, self._log_pipe())
        async with asyncio.timeout(_JOIN_SECONDS):
            self._launch = await asyncio.to_thread(Launch, plan, here, self._tag)
        await asyncio.gather(self._keep_listed(node, plan), *(watch.run() for watch in self._watches))

    async def _find_head(self) -> str:
        """Wait until it answers, and return this host's address."""
        head = self._settings.ray_address
        assert head
        directory = Directory(self._settings, head)
        while True:
            try:
                await directory.check_secret()
                return self._settings.node_address or address_towards(head)
            except (HeadAway, OSError):
                self._health = Health(f"the head at {head}")
                await asyncio.sleep(0.5)

    async def _keep_listed(self, node: Any, plan: Plan) -> None:
        """Without a head, or under a new one, actors go on; but Ray no longer restarts them."""
        head = self._settings.ray_address or node.gcs_address
        directory, trouble = Directory(plan.settings, head, plan.edition), None
        while True:
            listed = {watch: watch.address for watch in self._watches}
            try:
                for watch, address in listed.items():
                    if watch.kind:
                        await directory.publish(watch.kind, f"{watch.name.split()[-1]}@{self._tag}", address)
                is_known = await directory.knows(node.node_id)
                absent = [watch.name for watch in listed if not watch.present]
                if absent and not is_known and not self._draining:
                    await self._retire()
                    raise NodeLost(f"the head does not know this node, so it cannot restart {absent[0]}")
            except (HeadAway, StartError) as error:
                if type(error) is not trouble:
                    log.warning("serving on without the head at %s: %s", head, error)
                trouble = type(error)
            else:
                if trouble:
                    log.info("the head at %s is back", head)
                trouble = None
            for _ in range(_TICKS_A_SECOND):
                if all(watch.address == address for watch, address in listed.items()):
                    await asyncio.sleep(_TICK_SECONDS)

    async def _report(self) -> None:
        """Return once the host has drained."""
        told, retiring = None, None
        while not (retiring and retiring.done()):
            self._mind_processes()
            for tick in range(_TICKS_A_SECOND):
                for watch in self._watches:
                    watch.tick(_TICK_SECONDS)
                if (health := self._survey()) != told or not tick:
                    self._owner.send(told := health)
                if self._draining:
                    retiring = retiring or asyncio.create_task(self._retire())
                await asyncio.sleep(_TICK_SECONDS)
                if retiring and retiring.done():
                    break

    def _survey(self) -> Health:
        if not self._launch:
            return self._health
        return self._health._replace(
            waiting_for=", ".join(watch.name for watch in self._watches if watch.address is None),
            moving=all(watch.moving for watch in self._watches),
            router=next((watch.address for watch in self._launch.routers), None),
        )

    def _mind_processes(self) -> None:
        """End the helper processes of dead workers: all children but Ray's own."""
        for child in psutil.Process().children() if self._own else []:
            with contextlib.suppress(psutil.Error, ChildProcessError):
                if child not in self._own:
                    child.kill()
                    os.waitpid(child.pid, os.WNOHANG)
                elif child.name() in ("gcs_server", "raylet") and child.status() == psutil.STATUS_ZOMBIE:
                    raise NodeLost(f"Ray's {child.name()} has died")

    async def _retire(self) -> None:
        """From the outside in, so that each still has the next while it finishes."""
        if launch := self._launch:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.drain_timeout):
                    for watches in (launch.gateways, launch.routers, launch.workers):
                        await asyncio.gather(*(watch.retire() for watch in watches))

    def _log_pipe(self) -> Path:
        """Ray would carry the actors' lines by way of the head, and put a prefix on each."""

        def copy(pipe: int) -> None:
            while data := os.read(pipe, 1 << 16):
                with contextlib.suppress(OSError):
                    sys.stderr.buffer.write(data)
                    sys.stderr.buffer.flush()

        os.mkfifo(path := self._home / "log")
        threading.Thread(target=copy, args=[os.open(path, os.O_RDWR)], daemon=True).start()
        return path


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    owner, home = Connection(int(sys.argv[1])), Path(sys.argv[2])
    charter: Charter = owner.recv()
    logs.configure(charter.settings, charter.service)
    keeper = Keeper(owner, home, charter)
    signal.signal(signal.SIGTERM, lambda *_: keeper.drain())
    threading.Thread(target=keeper.listen, daemon=True).start()
    try:
        asyncio.run(keeper.run())
    finally:
        keeper.tear_down(1)
