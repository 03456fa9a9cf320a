"""What a gateway records of the requests that it answers: a count, a span and a log line. None holds their text."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from opentelemetry import context, trace
from prometheus_client import CollectorRegistry, Counter, disable_created_metrics

from tercet_common import traces
from tercet_common.settings import Settings

HUNG_UP = 499
"""The status of a request whose client left first, as nginx has it."""
_USUAL_STATUSES = (200, 400, 401, 429, HUNG_UP, 500, 503, 504)
_MAX_ID = 1024
log = logging.getLogger(__name__)


@dataclass
class Visit:
    request_id: str
    trace_id: str | None = None
    status: int = HUNG_UP
    """For a stream that ends with an error, that error's."""

    @property
    def log_fields(self) -> dict[str, object]:
        return {"request_id": self.request_id[:_MAX_ID], "trace_id": self.trace_id}


class Monitor:
    def __init__(self, settings: Settings, own_router: bool) -> None:
        self.own_router = own_router
        """Whether its one router is nobody else's, so that `/metrics` can include that router's."""
        self.registry = CollectorRegistry()
        self._traces = traces.Traces(settings)
        self._tracer = self._traces.tracer("gateway")
        disable_created_metrics()
        meaning = "POST requests that have ended, by HTTP status. 499 is a client that hung up."
        self._requests = Counter("tercet_http_requests", meaning, ["route", "code"], registry=self.registry)

    async def aclose(self) -> None:
        await asyncio.to_thread(self._traces.close)

    def expect(self, route: str) -> None:
        """Prometheus would miss the first rise of a series that appeared at 1."""
        for status in _USUAL_STATUSES:
            self._requests.labels(route, status)

    @contextmanager
    def watch(self, route: str, headers: dict[bytes, bytes], visit: Visit) -> Iterator[None]:
        """Calls to routers that are made inside continue the span."""
        given = {name: headers.get(name.encode(), b"").decode("latin-1") for name in ("traceparent", "tracestate")}
        span = self._tracer.start_span(f"POST {route}", traces.caller(given), trace.SpanKind.SERVER)
        visit.trace_id = traces.id_of(span)
        outer = context.attach(trace.set_span_in_context(span))
        try:
            yield
        finally:
            context.detach(outer)
            self._requests.labels(route, visit.status).inc()
            span.set_attributes(
                {
                    "http.request.method": "POST",
                    "http.route": route,
                    "http.response.status_code": visit.status,
                    "tercet.request_id": visit.request_id[:_MAX_ID],
                }
            )
            if visit.status >= 500:
                span.set_status(trace.StatusCode.ERROR)
            span.end()
            log.debug("a request ended", extra=visit.log_fields | {"route": route, "status": visit.status})

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """A part of the request that is being watched. An exception stays out of it, since it may quote the request."""
        span = self._tracer.start_span(name)
        try:
            yield
        finally:
            span.end()
