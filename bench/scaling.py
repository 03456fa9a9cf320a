"""How cost grows with ten times the prompt, the width, the images and the clients: `python -m bench.scaling`."""

import argparse
import asyncio
from dataclasses import replace
from statistics import median

import aiohttp
import numpy as np

from tercet.bench.load import connect, measure
from tercet.bench.workloads import SERVED_NAME, Workload, make_requests
from tercet.cluster import Cluster
from tercet_common.settings import Settings

_RUNS = 3
_SMALL = {
    "prompt": Workload(300, 1, 1, 1),
    "beams": Workload(512, 16, 1, 1, beams=8),
    "images": Workload(16, 1, 1, 1, images=1, side=512, one_tile=True),
    "clients": Workload(32, 16, 8, 8),
}


async def _most_pages(http: aiohttp.ClientSession, until: asyncio.Task[dict[str, float]]) -> int:
    most = 0
    while not (await asyncio.wait([until], timeout=0.03))[0]:
        async with http.get("/cluster") as response:
            most = max(most, sum(worker["pages_held"] for worker in (await response.json())["workers"]))
    return most


async def _cost(http: aiohttp.ClientSession, work: Workload, rng: np.random.Generator) -> tuple[float, int]:
    """Milliseconds for all the requests, and the most pages held. Those are watched in a run that is not timed."""
    watched = asyncio.create_task(measure(http, work, make_requests(work, rng), []))
    pages = await _most_pages(http, watched)
    await watched
    runs = [await measure(http, work, make_requests(work, rng), []) for _ in range(_RUNS)]
    return 1e3 * work.requests / median(run["requests_per_s"] for run in runs), pages


async def _report(port: int) -> None:
    rng = np.random.default_rng(0)
    print("| Size | From, to | Time, ms | Growth | Most pages held |\n|---|---|---|---|---|")
    async with connect(port) as http:
        for size, small in _SMALL.items():
            large = replace(small, **{size: 10 * getattr(small, size)})
            large = replace(large, requests=large.clients)
            (short, few), (long, many) = await _cost(http, small, rng), await _cost(http, large, rng)
            sizes = f"{getattr(small, size):,} to {getattr(large, size):,}"
            print(f"| {size} | {sizes} | {short:,.0f} to {long:,.0f} | {long / short:.1f}x | {few} to {many} |")


def main() -> None:
    parser = argparse.ArgumentParser("bench.scaling", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    for flag in ("--workers", "--load-format"):
        parser.add_argument(flag, default=argparse.SUPPRESS)
    with Cluster(Settings(served_model_name=SERVED_NAME, port=0, grpc_port=0, **vars(parser.parse_args()))) as cluster:
        asyncio.run(_report(cluster.settings.port))


if __name__ == "__main__":
    main()
