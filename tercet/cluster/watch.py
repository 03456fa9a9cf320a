"""Looking after one actor: letting it begin, knowing its state, and ending it when it stands still."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import psutil
import ray

from tercet.cluster.actors import Pulse
from tercet.cluster.directory import Kind
from tercet_common.errors import StartError

log = logging.getLogger(__name__)

_PULSE_SECONDS = 0.5
_STARTING_PULSE_SECONDS = 0.25
_STEADY_SECONDS = 30
_LONGEST_BACK_OFF = 16


class Watch:
    def __init__(self, name: str, kind: Kind | None, actor: Any, is_local: bool, freeze_timeout: float) -> None:
        """`kind` is what the directory lists it as."""
        self.name, self.kind = name, kind
        self.address: str | None = None
        """None unless it is up."""
        self.actor, self._is_local, self._freeze_timeout = actor, is_local, freeze_timeout
        self._process: psutil.Process | None = None
        self._progress: int | None = None
        self._still = 0.0
        self._was_up = self._retiring = False
        self._born: float | None = None
        self._back_off = 0.0
        self._idle = asyncio.Event()

    @property
    def moving(self) -> bool:
        return self._still < max(self._freeze_timeout / 2, 4 * _PULSE_SECONDS)

    @property
    def present(self) -> bool:
        """Whether it has a process on this host."""
        with contextlib.suppress(psutil.Error):
            return bool(self._process and self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE)
        return False

    async def run(self) -> None:
        """Raises StartError if the first start fails. Later ones are tried again and again."""
        while True:
            try:
                await self._heard(await self.actor.pulse.remote())
            except ray.exceptions.RayError as error:  # a kill by Ray's memory monitor is no RayActorError
                if not self._was_up and (self._born or not isinstance(error, ray.exceptions.ActorUnavailableError)):
                    cause = "perhaps for lack of memory" if self._born else "perhaps as its node lacks Tercet"
                    raise StartError(f"While starting, {self.name} died, {cause}. Ray says: {error}") from None
                if not self.present:
                    self._lose()
            await asyncio.sleep(_STARTING_PULSE_SECONDS if self.address is None or self._retiring else _PULSE_SECONDS)

    def tick(self, seconds: float) -> None:
        """Time is counted in ticks, so that a pause of the whole machine is not held against the actor."""
        if self._process and not self.present:
            self._lose()
        if self.address is not None and not self._retiring:
            self._still += seconds
        if self._still > 2 * self._freeze_timeout and self.address is not None:  # a worker's relay is quicker
            log.error("%s has stood still for %.0f s: killing it", self.name, self._still)
            self.address = None
            self._kill()

    async def retire(self) -> None:
        """Return once it has finished its work."""
        self._retiring = True
        if self.address is not None:
            self._idle.clear()
            self.actor.retire.remote()
            await self._idle.wait()

    async def _heard(self, pulse: Pulse) -> None:
        if self._is_local and not self.present:
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(pulse.pid)
        if pulse.progress is None or pulse.progress != self._progress:
            self._still = 0
        self.address, self._progress = pulse.address, pulse.progress
        self._was_up |= pulse.address is not None
        if self._retiring:
            if pulse.finished:
                self._idle.set()
        elif not pulse.begun:
            await self._begin()
        elif pulse.error:
            if not self._was_up:
                raise pulse.error
            log.error("%s failed: %s", self.name, pulse.error)
            self._kill()

    async def _begin(self) -> None:
        """Wait longer after each short life in a row."""
        if self._born:
            was_short = time.monotonic() - self._born < _STEADY_SECONDS
            self._back_off = min(max(2 * self._back_off, 0.5), _LONGEST_BACK_OFF) if was_short else 0
            log.warning("restarting %s%s", self.name, f" in {self._back_off:g} s" if self._back_off else "")
            await asyncio.sleep(self._back_off)
        self._born = time.monotonic()
        await self.actor.begin.remote()

    def _lose(self) -> None:
        self.address, self._process, self._still = None, None, 0
        self._idle.set()

    def _kill(self) -> None:
        if not self._is_local:
            ray.kill(self.actor, no_restart=False)
        elif self._process:
            with contextlib.suppress(psutil.Error):
                self._process.kill()
