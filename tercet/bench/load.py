"""The client that measures any OpenAI-compatible server."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from tercet.bench.workloads import Request, Workload


class RefusedError(Exception):
    """The server answered with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status}: {text[:300]}")
        self.status = status


@dataclass
class Reply:
    tokens: int = 0
    seconds: float = 0.0
    text: str = ""  # of the first choice
    arrivals: list[float] = field(default_factory=list)  # since the request was sent


class Promise(NamedTuple):
    """What a request must meet to count towards goodput. One that is not streamed is held to the sum."""

    first_token_ms: float
    gap_ms: float

    def kept(self, reply: Reply, tokens: int) -> bool:
        if reply.arrivals and 1e3 * reply.arrivals[0] > self.first_token_ms:
            return False
        first = 1e3 * reply.arrivals[0] if reply.arrivals else self.first_token_ms
        return 1e3 * reply.seconds <= first + self.gap_ms * tokens


def connect(server: int | str, api_key: str | None = None) -> aiohttp.ClientSession:
    """`server` is a URL, or a port on this host."""
    return aiohttp.ClientSession(
        f"http://127.0.0.1:{server}" if isinstance(server, int) else server.rstrip("/").removesuffix("/v1"),
        connector=aiohttp.TCPConnector(limit=0, force_close=True),  # some servers drop a connection after a stream
        headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        timeout=aiohttp.ClientTimeout(),
    )


async def model_name(http: aiohttp.ClientSession) -> str:
    async with http.get("/v1/models") as response:
        if response.status != 200:
            raise RefusedError(response.status, await response.text())
        return (await response.json())["data"][0]["id"]


async def send(http: aiohttp.ClientSession, request: Request) -> Reply:
    reply, start = Reply(), time.perf_counter()
    async with http.post(request.path, data=request.body) as response:
        if response.status != 200:
            raise RefusedError(response.status, await response.text())
        if response.content_type != "text/event-stream":
            whole = await response.json()
            reply.tokens, reply.text = whole["usage"]["completion_tokens"], _text(whole["choices"][0])
        else:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    _note(reply, json.loads(line[6:]), time.perf_counter() - start)
    reply.seconds = time.perf_counter() - start
    return reply


def _note(reply: Reply, event: dict[str, Any], seconds: float) -> None:
    if "error" in event:
        raise RefusedError(200, str(event["error"]))
    if event.get("usage"):
        reply.tokens = event["usage"]["completion_tokens"]
    for choice in event["choices"]:
        if choice["index"] == 0 and (text := _text(choice)):
            reply.arrivals.append(seconds)
            reply.text += text


def _text(choice: dict[str, Any]) -> str:
    return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""


@contextlib.asynccontextmanager
async def _tasks() -> AsyncIterator[asyncio.TaskGroup]:
    """The first failure ends all tasks, and is raised by itself."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def drive(http: aiohttp.ClientSession, requests: Sequence[Request], clients: int) -> list[Reply]:
    pending, replies = iter(requests), []

    async def client() -> None:
        for request in pending:
            replies.append(await send(http, request))

    async with _tasks() as group:
        for _ in range(clients):
            group.create_task(client())
    return replies


async def measure(
    http: aiohttp.ClientSession,
    work: Workload,
    requests: Sequence[Request],
    beside: Sequence[Request],
    promise: Promise | None = None,
) -> dict[str, float]:
    async with _tasks() as group:
        others = group.create_task(drive(http, beside, work.beside.clients if work.beside else 0))
        start = time.perf_counter()
        replies = await drive(http, requests, work.clients)
        wall = time.perf_counter() - start
    tokens = sum(reply.tokens for reply in replies)
    figures: dict[str, Any] = {
        "requests_per_s": len(replies) / wall,
        "tokens_per_s": tokens / wall,
        "tokens_per_request": tokens / len(replies),
        "latency_p50_ms": 1e3 * np.median([reply.seconds for reply in replies]),
    }
    if work.guided:
        starts = ["".join(reply.text.split())[:9] for reply in replies]
        figures["grammar_held"] = np.mean([bool(start) and '{"notes":'.startswith(start) for start in starts])
    if firsts := [reply.arrivals[0] for reply in replies if reply.arrivals]:
        figures["first_token_p50_ms"], figures["first_token_p99_ms"] = 1e3 * np.percentile(firsts, [50, 99])
    if promise:
        figures["goodput_per_s"] = sum(promise.kept(reply, work.output) for reply in replies) / wall
    if gaps := [gap for reply in replies for gap in np.diff(reply.arrivals)]:
        figures["gap_p50_ms"], figures["gap_p99_ms"] = 1e3 * np.percentile(gaps, [50, 99])
    if beside:
        figures["beside_latency_p50_ms"] = 1e3 * np.median([reply.seconds for reply in others.result()])
    return {name: float(f"{value:.5g}") for name, value in figures.items()}
