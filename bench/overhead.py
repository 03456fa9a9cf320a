"""What the gateway and the router add to a request, measured with a worker that computes nothing.

    python -m bench.overhead

Latency is the median round trip of a one-token chat request, sent one at a time. It includes the client and the
worker's gRPC port. Streaming sends each stream one token a step, at a pace that the servers keep up with, and divides
the tokens by each process's CPU time; "a write" shows whether tokens were merged on the way, which would flatter it.
"""

import argparse
import asyncio
import contextlib
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import grpc
import orjson
import psutil
import uvloop
from huggingface_hub import snapshot_download

import tercet
from bench.costless import NAME
from tercet_proto import inference_pb2 as api
from tercet_proto.inference_pb2_grpc import InferenceStub

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Describe the weather today in one short and friendly sentence, please."
_LAST_CHUNK = b"\r\n0\r\n\r\n"


@dataclass
class Server:
    address: str
    process: psutil.Process

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


@contextlib.contextmanager
def start(role: str, *arguments: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "bench.costless", role, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            if not (address := child.stdout.readline().strip() if child.stdout else ""):
                raise SystemExit(f"The {role} did not start.")
            yield Server(address, psutil.Process(child.pid))
        finally:
            child.kill()


def http_request(**fields: object) -> bytes:
    """Written by hand, so that the figures hold no HTTP library's time."""
    body = orjson.dumps({"model": NAME, "messages": [{"role": "user", "content": QUESTION}]} | fields)
    return b"POST /v1/chat/completions HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def connect(server: Server) -> socket.socket:
    host, port = server.address.split(":")
    return socket.create_connection((host, int(port)))


def latencies(router: Server, gateway: Server, requests: int) -> None:
    message = api.Message(role="user", content=[api.Part(text=QUESTION)])
    request = api.GenerateRequest(chat=api.Chat(messages=[message]), max_tokens=1)
    with (
        connect(gateway) as http,
        grpc.insecure_channel(router.address) as channel,
        tercet.Client(router.address) as client,
    ):
        stub = InferenceStub(channel)

        def post(sent: bytes, end: bytes) -> None:
            http.sendall(sent)
            reply = b""
            while not reply.endswith(end):
                reply += http.recv(1 << 16)
                assert reply.startswith(b"HTTP/1.1 200"), reply

        whole, streamed = http_request(max_tokens=1), http_request(max_tokens=1, stream=True)
        ways: dict[str, Callable[[], object]] = {
            "HTTP": lambda: post(whole, b"}}"),
            "HTTP, streamed": lambda: post(streamed, _LAST_CHUNK),
            "gRPC": lambda: stub.Generate(request),
            "Python": lambda: client.chat(QUESTION, max_tokens=1),
        }
        print("| One request | median ms | p99 ms | gateway CPU ms | router CPU ms |\n|---|---|---|---|---|")
        for name, ask in ways.items():
            for _ in range(requests // 10):
                ask()
            times = []
            with cpu_seconds(gateway, router) as spent:
                for _ in range(requests):
                    began = time.perf_counter()
                    ask()
                    times.append(time.perf_counter() - began)
            p99 = statistics.quantiles(times, n=100)[-1]
            figures = statistics.median(times), p99, *(seconds / requests for seconds in spent)
            print(f"| {name} | " + " | ".join(f"{1e3 * figure:.2f}" for figure in figures) + " |")


class Reader(asyncio.Protocol):
    """Counts the tokens and the writes of one stream."""

    def __init__(self) -> None:
        self.done = asyncio.get_running_loop().create_future()
        self.received = bytearray()

    def data_received(self, data: bytes) -> None:
        self.received += data
        if self.received.endswith(_LAST_CHUNK) or not self.received.startswith(b"HTTP/1.1 200"):
            self.done.set_result(None)


async def stream(gateway: Server, streams: int, tokens: int, step_ms: float) -> int:
    """Returns the number of events that had text."""
    loop, request = (
        asyncio.get_running_loop(),
        http_request(max_tokens=tokens, stream=True, priority=int(1e3 * step_ms)),
    )
    connections = [await loop.create_connection(Reader, sock=connect(gateway)) for _ in range(streams)]
    for transport, _ in connections:
        transport.write(request)
    for transport, reader in connections:
        await reader.done
        transport.close()
        assert reader.received.count(b" the") == tokens, reader.received[-500:]
    return sum(reader.received.count(b'"content":" ') for _, reader in connections)


def throughput(router: Server, gateway: Server, streams: int, seconds: float, paces: list[float]) -> None:
    print(f"\n| {streams} HTTP streams | tokens/s | tokens a write | gateway, a core | router, a core | both, a core |")
    print("|---|---|---|---|---|---|")
    for step_ms in paces:
        tokens, began = int(1e3 * seconds / step_ms), time.perf_counter()
        with cpu_seconds(gateway, router) as spent:
            events = uvloop.run(stream(gateway, streams, tokens, step_ms))
        total, wall = streams * tokens, time.perf_counter() - began
        rates = " | ".join(f"{total / cpu:,.0f}" for cpu in (*spent, sum(spent)))
        print(f"| a step every {step_ms:g} ms | {total / wall:,.0f} | {total / events:.2f} | {rates} |")


@contextlib.contextmanager
def cpu_seconds(*servers: Server) -> Iterator[list[float]]:
    """On leaving, the list holds what each server spent."""
    before = [server.cpu_seconds() for server in servers]
    spent: list[float] = []
    yield spent
    spent += [server.cpu_seconds() - earlier for server, earlier in zip(servers, before, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(
        "bench.overhead", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=4, help="for each pace")
    parser.add_argument("--step-ms", type=float, nargs="+", default=[20, 10, 5])
    args = parser.parse_args()
    folder = snapshot_download(TOKENIZER, allow_patterns=["*.json", "*.jinja", "*.txt"], ignore_patterns=["*/*"])
    with (
        start("worker", folder) as worker,
        start("router", folder, worker.address) as router,
        start("gateway", folder, router.address) as gateway,
    ):
        latencies(router, gateway, args.requests)
        throughput(router, gateway, args.streams, args.seconds, args.step_ms)


if __name__ == "__main__":
    main()
