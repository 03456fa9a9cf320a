"""One launch of one server or library: each workload's runs, recorded as they end."""

import asyncio
import json
import time
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from tercet.bench import load
from tercet.bench.workloads import Request, Workload, make_requests

_FIRST = Workload(prompt=8, output=1, clients=1, requests=1)
_FAILURES = (load.RefusedError, aiohttp.ClientError)


class Prepared(NamedTuple):
    warm_up: list[Request]
    runs: list[tuple[list[Request], list[Request]]]
    """The timed requests, and those that run beside them."""


def prepare(works: Mapping[str, Workload], runs: int, seed: int) -> dict[str, Prepared]:
    """A workload's requests depend on its name and the seed alone, so every server gets the same ones."""
    prepared = {}
    for name, work in works.items():
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        short = [replace(part, requests=1, output=min(part.output, 8)) for part in (work, work.beside) if part]
        prepared[name] = Prepared(
            [request for part in short for request in make_requests(part, rng)],
            [(make_requests(work, rng), make_requests(work.beside, rng)) for _ in range(runs)],
        )
    return prepared


Measure = Callable[[Workload, Sequence[Request], Sequence[Request]], Awaitable[dict[str, float]]]
"""Runs a workload's requests, with others beside them, and gives the figures."""


async def measure_library(
    process: asyncio.subprocess.Process, work: Workload, requests: Sequence[Request], _: Sequence[Request]
) -> dict[str, float]:
    """What the clients would have in flight together is one batch. `process` runs bench.libraries."""
    assert process.stdin and process.stdout
    bodies = [json.loads(request.body) for request in requests]
    batches = [bodies[first : first + work.clients] for first in range(0, len(bodies), work.clients)]
    process.stdin.write(json.dumps(batches).encode() + b"\n")
    return json.loads(await process.stdout.readline())


@dataclass
class Session:
    server: str
    measure: Measure
    results: Path
    limit: float
    """Seconds for a workload, all its runs together."""
    launch: float = field(default_factory=time.time)

    def record(self, workload: str, headline: str, figures: Mapping[str, Any]) -> None:
        record = {"server": self.server, "workload": workload, **figures}
        print(json.dumps(record), flush=True)
        with self.results.open("a") as file:
            file.write(json.dumps(record | {"headline": headline, "launch": self.launch}) + "\n")

    async def first_answer(self) -> float:
        """Seconds since the launch."""
        [request] = make_requests(_FIRST, np.random.default_rng())
        while True:
            try:
                await self.measure(_FIRST, [request], [])
                return round(time.time() - self.launch, 2)
            except _FAILURES as error:
                if isinstance(error, load.RefusedError) and error.status != 503:
                    raise
            await asyncio.sleep(0.1)

    async def run(self, works: Mapping[str, Workload], preparing: Awaitable[dict[str, Prepared]]) -> None:
        prepared = await preparing
        for name, work in works.items():
            try:
                await self._repeat(name, work, prepared[name])
            except _FAILURES as error:
                self.record(name, work.headline, {"error": f"{type(error).__name__}: {error}"})

    async def _repeat(self, name: str, work: Workload, prepared: Prepared) -> None:
        """As many runs as fit the limit, after a short one that is not timed."""
        clock = asyncio.get_running_loop().time
        deadline, began, done = clock() + self.limit, None, False
        try:
            async with asyncio.timeout_at(deadline):
                await self.measure(replace(work, clients=1), prepared.warm_up, [])
                for requests, beside in prepared.runs:
                    began = clock()
                    self.record(name, work.headline, await self.measure(work, requests, beside))
                    done = True
                    if clock() + 1.1 * (clock() - began) > deadline:
                        return
        except TimeoutError:
            figures: dict[str, Any] = {"error": f"Not done in {self.limit:g} s."}
            if began and not done and work.headline == "requests_per_s":
                figures["ceiling"] = work.requests / (deadline - began)
            self.record(name, work.headline, figures)
