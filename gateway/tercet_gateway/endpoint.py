"""What happens around every handler: the key, the body, the reply, errors, and a client that hangs up."""

import asyncio
import hmac
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import orjson
from starlette.types import Receive, Scope, Send

from tercet_common.errors import UnauthenticatedError
from tercet_common.settings import Settings
from tercet_gateway.exchange import Events, Exchange
from tercet_gateway.failures import ForbiddenError, ToldError, TooLargeError, TooSlowError, failure_of
from tercet_gateway.images import Images
from tercet_gateway.monitor import Monitor, Visit
from tercet_gateway.parsing import Json, load_object
from tercet_gateway.routers import Routers

Handler = Callable[[Json, Exchange], Awaitable[Json | str | Events]]
"""Takes a POST's body or a GET's path parameters. Text is Prometheus' format."""

# A body has this long to arrive, and a second more for each so many bytes that have come.
BODY_SECONDS = 30
BODY_BYTES_A_SECOND = 16_000

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_UNNAMED_HOST = re.compile(rb"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?")
_JSON = (b"content-type", b"application/json")
_METRICS = (b"content-type", b"text/plain; version=0.0.4; charset=utf-8")
_EVENTS = ((b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no"))


@dataclass
class Endpoint:
    """An ASGI application. It writes its reply itself, since a streamed token has only microseconds to spend."""

    handler: Handler
    settings: Settings
    routers: Routers
    images: Images
    monitor: Monitor
    needs_key: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        visit = Visit(given.decode() if _REQUEST_ID.fullmatch(given) else os.urandom(16).hex())
        exchange = Exchange(self.settings, self.routers, self.images, self.monitor, visit)
        watching = self.monitor.watch(scope["path"], headers, visit) if scope["method"] == "POST" else nullcontext()
        try:
            async with asyncio.timeout(None) as hang_up:
                with watching, exchange.cleanup:
                    await self._answer(scope, receive, _Reply(send, visit), exchange, hang_up)
        except (TimeoutError, ConnectionAbortedError):
            pass  # Nobody is left to answer.

    async def _answer(
        self, scope: Scope, receive: Receive, reply: "_Reply", exchange: Exchange, hang_up: asyncio.Timeout
    ) -> None:
        try:
            headers = dict(scope["headers"])
            self._check_key(headers.get(b"authorization", b""))
            if b"origin" in headers:
                self._check_origin(headers[b"origin"].decode("latin-1"), scope["scheme"], headers.get(b"host", b""))
            body = await self._read(receive, int(headers.get(b"content-length", 0)))
            exchange.cleanup.callback(asyncio.create_task(_watch(receive, hang_up)).cancel)
            answer = await self.handler(
                load_object(body) if scope["method"] == "POST" else scope["path_params"], exchange
            )
            if isinstance(answer, dict):
                await reply.whole(200, [_JSON], orjson.dumps(answer))
            elif isinstance(answer, str):
                await reply.whole(200, [_METRICS], answer.encode())
            else:
                await reply.stream(answer)
        except ConnectionAbortedError:
            raise
        except ToldError as told:
            await reply.end(failure_of(told.error, exchange.visit, {}).status, b"")
        except Exception as error:
            failure = failure_of(error, exchange.visit, exchange.field_names)
            if reply.started:
                await reply.end(failure.status, b"data: %b\n\n" % orjson.dumps(failure.body))
            else:
                await reply.whole(failure.status, [_JSON, *failure.headers], orjson.dumps(failure.body))

    def _check_key(self, authorization: bytes) -> None:
        if self.needs_key and self.settings.api_key:
            scheme, _, key = authorization.partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self.settings.api_key.encode()):
                raise UnauthenticatedError("The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")

    def _check_origin(self, origin: str, scheme: str, host: bytes) -> None:
        """Without a key, any page that the operator visits could otherwise post to a server on loopback.

        The gateway's own page may, unless it was reached by a name: anyone's name can be pointed at this address.
        """
        own = _UNNAMED_HOST.fullmatch(host) and origin == f"{scheme}://{host.decode()}"
        if not (self.settings.api_key or own or {origin, "*"} & set(self.settings.cors_origin)):
            raise ForbiddenError(f"Pages from {origin[:200]} may not call this server; see --cors-origin.")

    async def _read(self, receive: Receive, announced: int) -> bytes:
        chunks, size, limit = [], 0, self.settings.max_request_bytes
        deadline = asyncio.get_running_loop().time() + BODY_SECONDS
        while max(size, announced) <= limit:
            try:
                async with asyncio.timeout_at(deadline + size / BODY_BYTES_A_SECOND):
                    message = await receive()
            except TimeoutError:
                raise TooSlowError(f"The request's body came too slowly; {size:,} bytes of it arrived.") from None
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError
            chunks.append(message["body"])
            size += len(message["body"])
            if not message["more_body"] and size <= limit:
                return b"".join(chunks)
        raise TooLargeError(f"The request is larger than {limit:,} bytes (--max-request-bytes).")


async def _watch(receive: Receive, hang_up: asyncio.Timeout) -> None:
    """Once the body is read, all that can still arrive is the end of the connection."""
    await receive()
    hang_up.reschedule(0)


class _Reply:
    def __init__(self, send: Send, visit: Visit) -> None:
        self._send = send
        self._visit = visit
        self._request_id = visit.request_id  # the header's, whatever the body goes on to say
        self.started = False

    async def whole(self, status: int, headers: Sequence[tuple[bytes, bytes]], body: bytes) -> None:
        await self._start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.end(status, body)

    async def stream(self, events: Events) -> None:
        await self._start(200, _EVENTS)
        async for event in events:
            await self._send({"type": "http.response.body", "body": event, "more_body": True})
        await self.end(200, b"")

    async def end(self, status: int, body: bytes) -> None:
        self._visit.status = status
        await self._send({"type": "http.response.body", "body": body})

    async def _start(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self.started = True
        headers = [*headers, (b"x-request-id", self._request_id.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
