"""Figures for overload, caches, drafts and recovery: `python -m bench.operations MEASURE`."""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from statistics import median
from typing import Any

import aiohttp
import numpy as np
import psutil

from tercet.bench.articles import article
from tercet.bench.load import RefusedError, connect, drive, send
from tercet.bench.workloads import SERVED_NAME, Request, Workload, make_requests
from tercet.cluster import Cluster
from tercet_common.settings import Settings

_TEXT_MODEL, _VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUEUE = 16
_RUNS = 3

Figures = dict[str, float]


def _changed(request: Request, **fields: Any) -> Request:
    return Request(request.path, json.dumps(json.loads(request.body) | fields).encode())


async def _seconds_beside_workers(http: aiohttp.ClientSession) -> float:
    """CPU time so far of this client, the gateway, the router and Ray. On a CPU, the model goes without it."""
    async with http.get("/cluster") as response:
        workers = {worker["pid"] for worker in (await response.json())["workers"]}
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes if process.pid not in workers)


async def overload(http: aiohttp.ClientSession, rng: np.random.Generator) -> Figures:
    """The best throughput with a full queue and no refusal, then that under ten times as many arrivals."""
    work = Workload(prompt=128, output=64, clients=_QUEUE, requests=3 * _QUEUE)
    await drive(http, make_requests(replace(work, output=4, requests=_QUEUE), rng), _QUEUE)
    start = time.perf_counter()
    await drive(http, make_requests(work, rng), _QUEUE)
    seconds = time.perf_counter() - start
    best = work.requests / seconds
    ends, refusals, probes = [], [], []

    async def arrive(request: Request, delay: float) -> None:
        await asyncio.sleep(delay)
        sent = time.perf_counter()
        try:
            await send(http, request)
            ends.append(time.perf_counter())
        except RefusedError as error:
            if error.status != 429:
                raise
            refusals.append(time.perf_counter() - sent)

    # The flood goes on until as many have been served as before, so the two runs end alike.
    flood = make_requests(replace(work, requests=30 * work.requests), rng)
    spent, start = await _seconds_beside_workers(http), time.perf_counter()
    arrivals = asyncio.gather(*map(arrive, flood, rng.uniform(0, 3 * seconds, len(flood))))
    while len(ends) < work.requests and not arrivals.done():
        sent = time.perf_counter()
        async with http.get("/health", raise_for_status=True):
            probes.append(time.perf_counter() - sent)
        await asyncio.sleep(0.2)
    arrivals.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await arrivals
    served = ends[: work.requests]
    flooded = len(served) / (served[-1] - start)
    return {
        "best_requests_per_s": best,
        "flooded_requests_per_s": flooded,
        "share_kept": flooded / best,
        "cores_beside_workers": (await _seconds_beside_workers(http) - spent) / (served[-1] - start),
        "slowest_429_ms": 1e3 * max(refusals),
        "slowest_health_ms": 1e3 * max(probes),
    }


async def caches(http: aiohttp.ClientSession, rng: np.random.Generator) -> Figures:
    """Time to the first token of a first and a second turn, after a long text and after an image."""
    figures = {}
    kinds = {"text": Workload(2000, 1, 1, _RUNS), "image": Workload(16, 1, 1, _RUNS, images=1, side=512, one_tile=True)}
    for kind, work in kinds.items():
        firsts, seconds = [], []
        for request in make_requests(work, rng):
            body = json.loads(request.body)
            turn = [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "And what else is there?"}]
            more = {"messages": body["messages"] + turn} if work.images else {"prompt": body["prompt"] + [300] * 16}
            firsts.append((await send(http, request)).seconds)
            seconds.append((await send(http, _changed(request, **more))).seconds)
        figures[f"{kind}_first_ms"], figures[f"{kind}_second_ms"] = 1e3 * median(firsts), 1e3 * median(seconds)
        figures[f"{kind}_speed_up"] = median(firsts) / median(seconds)
    return figures


async def drafts(http: aiohttp.ClientSession, rng: np.random.Generator) -> Figures:
    """Tokens a second of lone greedy requests that copy, that fill in a schema, and that do neither."""
    fields = ("customer_full_name", "delivery_street_address", "preferred_contact_method", "order_reference_number")
    schema = {"type": "object", "properties": {key: {"type": "string", "maxLength": 20} for key in fields}}
    kinds: dict[str, tuple[str, dict[str, Any]]] = {
        "copy": ("Repeat this text word for word:\n\n{}", {}),
        "schema": (
            "Make up an order from this: {:.80}",
            {"structured_outputs": {"json": schema | {"required": fields}}},
        ),
        "free": ("Write a story that starts like this: {:.80}", {}),
    }
    figures = {}
    for kind, (question, more) in kinds.items():
        replies = []
        for _ in range(1 + _RUNS):  # the first compiles the grammar
            messages = [{"role": "user", "content": question.format(article(100, rng))}]
            body = {"model": SERVED_NAME, "messages": messages, "temperature": 0, "max_tokens": 96} | more
            replies.append(await send(http, Request("/v1/chat/completions", json.dumps(body).encode())))
        figures[f"{kind}_tokens_per_s"] = median(reply.tokens / reply.seconds for reply in replies[1:])
    return figures


async def recovery(http: aiohttp.ClientSession, rng: np.random.Generator) -> Figures:
    """The longest gap in a stream whose decode worker is killed, beside the time that its prompt first took."""
    work = Workload(prompt=256, output=96, clients=1, requests=2)
    warm_up, request = make_requests(work, rng)
    calm = await send(http, warm_up)
    streaming = asyncio.create_task(send(http, request))
    await asyncio.sleep(calm.seconds / 2)
    async with http.get("/cluster") as response:
        (victim,) = [w for w in (await response.json())["workers"] if w["requests"] and "d" in w["roles"]]
    os.kill(victim["pid"], signal.SIGKILL)
    arrivals = (await streaming).arrivals
    gap = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
    return {"first_token_ms": 1e3 * arrivals[0], "longest_gap_ms": 1e3 * gap}


_MEASURES: dict[str, tuple[Callable[..., Awaitable[Figures]], dict[str, Any]]] = {
    "overload": (overload, {"model": _TEXT_MODEL, "max_requests": _QUEUE}),
    "caches": (caches, {"model": _VISION_MODEL}),
    "drafts": (drafts, {"model": _TEXT_MODEL}),
    "no-drafts": (drafts, {"model": _TEXT_MODEL, "drafts": False}),
    "recovery": (recovery, {"model": _TEXT_MODEL, "workers": "p,2d"}),
}


def main() -> None:
    parser = argparse.ArgumentParser("bench.operations", description=__doc__)
    parser.add_argument("measure", choices=_MEASURES)
    for flag in ("--model", "--workers", "--load-format"):
        parser.add_argument(flag, default=argparse.SUPPRESS)
    arguments = vars(parser.parse_args())
    measure, usual = _MEASURES[arguments.pop("measure")]

    async def run(port: int) -> Figures:
        async with connect(port) as http:
            return await measure(http, np.random.default_rng(0))

    with Cluster(Settings(served_model_name=SERVED_NAME, port=0, grpc_port=0, **usual | arguments)) as cluster:
        for name, value in asyncio.run(run(cluster.settings.port)).items():
            print(f"{name:24} {value:9.2f}")


if __name__ == "__main__":
    main()
