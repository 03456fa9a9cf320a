"""The child process behind a `Port`: it serves Worker.Attach, passes bytes on unparsed, and watches the worker."""

import asyncio
import contextlib
import hmac
import itertools
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
import uvloop

from tercet_common import logs, secret
from tercet_common.port import BEATS, CLOSED, HEADER, RELAY_SEEN_MS, shared_words, take_frames

log = logging.getLogger(__name__)


class Relay(asyncio.Protocol):
    def __init__(self) -> None:
        self.card: asyncio.Future[bytes | None] = asyncio.Future()
        self.closed = asyncio.Event()
        self._buffer = bytearray()
        self._numbers = itertools.count(1)
        self._outboxes: dict[int, asyncio.Queue[bytes | None]] = {}

    def connection_made(self, transport: Any) -> None:
        self._worker = transport

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        for router, message in take_frames(self._buffer):
            if not self.card.done():
                self.card.set_result(message)
            elif outbox := self._outboxes.get(router):
                outbox.put_nowait(message)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        self.card.cancel()
        for outbox in self._outboxes.values():
            outbox.put_nowait(None)

    def tell(self, router: int, message: bytes | None) -> None:
        if not self._worker.is_closing():
            self._worker.writelines([HEADER.pack(router, CLOSED if message is None else len(message)), message or b""])

    def heartbeat(self) -> None:
        for outbox in self._outboxes.values():
            if outbox.empty():
                outbox.put_nowait(b"")

    async def attach(self, orders: AsyncIterator[bytes], context: grpc.aio.ServicerContext) -> None:
        shown = str(dict(context.invocation_metadata() or ()).get("authorization"))
        if not hmac.compare_digest(shown.encode(), f"Bearer {secret.token()}".encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"This worker has another {secret.VARIABLE}.")
        router = next(self._numbers)
        outbox = self._outboxes[router] = asyncio.Queue()
        outbox.put_nowait(self.card.result())
        self.tell(router, b"")

        async def listen() -> None:
            try:
                async for message in orders:
                    self.tell(router, message)
            finally:
                outbox.put_nowait(None)

        listening = asyncio.create_task(listen())
        try:
            while (message := await outbox.get()) is not None:
                await context.write(message)
        finally:
            listening.cancel()
            del self._outboxes[router]
            self.tell(router, None)


async def _watch(relay: Relay, words: memoryview, freeze_timeout: float) -> None:
    """Time is counted in ticks, so that a pause of the whole machine is not held against the worker."""
    worker, tick = os.getppid(), min(0.5, freeze_timeout / 8)
    beats, still = 0, 0.0
    while os.getppid() == worker:
        words[RELAY_SEEN_MS] = int(time.monotonic() * 1000)
        relay.heartbeat()
        still = still + tick if 0 < words[BEATS] == beats else 0
        beats = words[BEATS]
        if still >= freeze_timeout:
            log.error("worker process %d made no progress for %g s: killing it", worker, freeze_timeout)
            os.kill(worker, signal.SIGKILL)
            break
        await asyncio.sleep(tick)
    relay.connection_lost(None)


def _listen(server: grpc.aio.Server, host: str, ports: range) -> int:
    for port in ports:
        with contextlib.suppress(OSError, RuntimeError):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host.strip("[]"), port), family=family).close()  # gRPC would log each taken port
            return server.add_insecure_port(f"{host}:{port}")
    sys.exit(f"cannot listen on {host}, at any port from {ports[0]} to {ports[-1]}")


async def _serve(host: str, ports: range, freeze_timeout: float, worker: socket.socket, words: memoryview) -> None:
    _, relay = await asyncio.get_running_loop().create_connection(Relay, sock=worker)
    await relay.card
    patience_ms = int(freeze_timeout * 1000)
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", -1),
            ("grpc.so_reuseport", 0),
            # A router that stands still loses its stream, and with it all that it holds here.
            ("grpc.keepalive_time_ms", patience_ms),
            ("grpc.keepalive_timeout_ms", patience_ms),
            ("grpc.http2.ping_timeout_ms", patience_ms),
        ]
    )
    methods: dict[str, Any] = {"Attach": grpc.stream_stream_rpc_method_handler(relay.attach)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("tercet.workers.v1.Worker", methods)])
    port = _listen(server, host, ports)
    await server.start()
    watching = asyncio.create_task(_watch(relay, words, freeze_timeout))
    await asyncio.sleep(0)
    relay.tell(port, None)  # the greeting: a bare header, with the port in the router's place
    await relay.closed.wait()
    watching.cancel()
    await server.stop(1)


if __name__ == "__main__":
    for ignored in (signal.SIGINT, signal.SIGTERM):  # a draining worker needs its relay to the end
        signal.signal(ignored, signal.SIG_IGN)
    logs.inherit("relay")
    host, freeze_timeout = sys.argv[1], float(sys.argv[2])
    first, end, socket_fd, memory_fd = map(int, sys.argv[3:])
    uvloop.run(
        _serve(host, range(first, end), freeze_timeout, socket.socket(fileno=socket_fd), shared_words(memory_fd))
    )
