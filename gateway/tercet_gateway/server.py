"""The HTTP server: its routes, its start and its end."""

import asyncio
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tercet_common.settings import Settings
from tercet_gateway import about, page
from tercet_gateway.chat import chat_completion
from tercet_gateway.completions import completion
from tercet_gateway.endpoint import Endpoint, Handler
from tercet_gateway.failures import error_body
from tercet_gateway.images import Images
from tercet_gateway.monitor import Monitor
from tercet_gateway.responses import create_response
from tercet_gateway.routers import Routers
from tercet_gateway.rpc import Access

_ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/chat/completions", chat_completion),
    ("POST", "/v1/completions", completion),
    ("POST", "/v1/responses", create_response),
    ("GET", "/v1/models", about.models),
    ("GET", "/v1/models/{model:path}", about.model),
    ("POST", "/tokenize", about.tokenize),
    ("POST", "/detokenize", about.detokenize),
    ("GET", "/health", about.health),
    ("GET", "/live", about.live),
    ("GET", "/cluster", about.cluster),
    ("GET", "/metrics", about.metrics),
]
_PROBES = ("/health", "/live")

# Longer than clients and load balancers keep an idle connection, so that they never write to one that is closing.
KEEP_ALIVE_SECONDS = 75


async def serve(
    settings: Settings, listener: socket.socket, routers: Sequence[str], stop: asyncio.Event, own_router: bool = False
) -> None:
    """Serves HTTP on the bound socket until `stop`, then lets the requests in progress finish.

    With `own_router`, there is one router that no other gateway has, and `/metrics` includes that router's.
    """
    access = replace(Access.of(settings), patience=settings.freeze_timeout)  # a lost host closes no connection
    async with (
        aclosing(Monitor(settings, own_router)) as monitor,
        aclosing(Routers(routers, access)) as links,
        aclosing(Images(settings)) as images,
    ):
        config = uvicorn.Config(
            _application(settings, links, images, monitor),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.drain_timeout),
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        await _Server(config, stop).serve([listener])


class _Connection(HttpToolsProtocol):
    """Closes when it has gone without a request for too long. To uvicorn, any stray byte keeps it alive."""

    _idle: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._idle.cancel()
        self._idle = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stop: asyncio.Event) -> None:
        super().__init__(config)
        self._stop = stop

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever sets `stop`."""
        yield

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop.is_set()


def _application(settings: Settings, routers: Routers, images: Images, monitor: Monitor) -> ASGIApp:
    routes = [
        Route(
            path, Endpoint(handler, settings, routers, images, monitor, needs_key=path not in _PROBES), methods=[method]
        )
        for method, path, handler in _ROUTES
    ]
    posts = {("POST", route.path): route.app for route in routes if route.methods == {"POST"}}
    for _, path in posts:
        monitor.expect(path)
    others = Starlette(routes=routes + page.routes(), exception_handlers={HTTPException: _no_route})

    async def application(scope: Scope, receive: Receive, send: Send) -> None:
        """Streams go around Starlette, which would pass each token through two wrappers."""
        await posts.get((scope["method"], scope["path"]), others)(scope, receive, send)

    if not settings.cors_origin:
        return application
    return CORSMiddleware(application, settings.cors_origin, allow_methods=["*"], allow_headers=["*"])


async def _no_route(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    known = ", ".join(f"{method} {path}" for method, path, _ in _ROUTES if "{" not in path)
    message = f"There is no {request.method} {request.scope['path'][:200]}. There are: {known}."
    return JSONResponse(error_body(message, "invalid_request_error"), error.status_code, error.headers)
