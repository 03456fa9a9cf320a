"""The same workloads through HTTP, gRPC and the Python client: `python -m bench.interfaces [WORKLOAD...]`."""

import argparse
import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import grpc
import numpy as np

import tercet
from tercet.bench import load
from tercet.bench.workloads import SCALES, SERVED_NAME, Request, Workload, choose, make_requests
from tercet.calls import chat_request, text_request
from tercet.cluster import Cluster
from tercet_common.settings import Settings
from tercet_proto.inference_pb2_grpc import InferenceStub

_RUNS = 3
Call = Callable[[], Awaitable[object]]


def _arguments(request: Request) -> tuple[bool, bool, Any, dict[str, Any]]:
    """Whether it is a chat, whether it is streamed, its prompt, and the Python client's options."""
    options = json.loads(request.body)
    chat, streamed = "messages" in options, options.pop("stream", False)
    if options.pop("use_beam_search", False):
        options["beams"] = options["n"]
    for only_http in ("model", "stream_options"):
        options.pop(only_http, None)
    return chat, streamed, options.pop("messages" if chat else "prompt"), options


async def _to_the_end(pieces: Any) -> None:
    async for _ in pieces:
        pass


def _by_grpc(stub: Any, request: Request) -> Call:
    chat, streamed, prompt, options = _arguments(request)
    message = (chat_request if chat else text_request)(prompt, None, options)
    return lambda: _to_the_end(stub.GenerateStream(message)) if streamed else stub.Generate(message)


def _by_python(client: tercet.AsyncClient, request: Request) -> Call:
    chat, streamed, prompt, options = _arguments(request)
    call = partial(getattr(client, ("chat" if chat else "complete") + "_stream" * streamed), prompt, **options)
    return (lambda: _to_the_end(call())) if streamed else call


async def _seconds(calls: Sequence[Call], clients: int) -> float:
    pending, began = iter(calls), time.perf_counter()

    async def client() -> None:
        for call in pending:
            await call()

    await asyncio.gather(*(client() for _ in range(clients)))
    return time.perf_counter() - began


async def _report(cluster: Cluster, works: dict[str, Workload]) -> None:
    rng, address = np.random.default_rng(0), cluster.grpc_address
    print("| Requests a second | HTTP | gRPC | Python |\n|---|---|---|---|")
    async with (
        load.connect(cluster.settings.port) as http,
        grpc.aio.insecure_channel(address) as channel,
        tercet.AsyncClient(address) as client,
    ):
        ways: list[Callable[[Request], Call]] = [
            lambda request: partial(load.send, http, request),
            partial(_by_grpc, InferenceStub(channel)),
            partial(_by_python, client),
        ]
        for name, work in works.items():
            await load.send(http, make_requests(work, rng)[0])
            runs = [
                [await _seconds(list(map(way, make_requests(work, rng))), work.clients) for way in ways]
                for _ in range(_RUNS)
            ]
            rates = (f"{work.requests / median(seconds):.3g}" for seconds in zip(*runs, strict=True))
            print(f"| `{name}` | {' | '.join(rates)} |")


def main() -> None:
    parser = argparse.ArgumentParser("bench.interfaces", description=__doc__)
    parser.add_argument("names", nargs="*", default=["json", "beam16", "image_beam_json"], metavar="WORKLOAD")
    parser.add_argument("--scale", choices=SCALES, default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    for flag in ("--workers", "--load-format"):
        parser.add_argument(flag, default=argparse.SUPPRESS)
    arguments = vars(parser.parse_args())
    works = choose(arguments.pop("scale"), arguments.pop("names"), {})
    with Cluster(Settings(served_model_name=SERVED_NAME, port=0, grpc_port=0, **arguments)) as cluster:
        asyncio.run(_report(cluster, works))


if __name__ == "__main__":
    main()
