"""OpenTelemetry. Without `otlp_endpoint` nothing is recorded, and the SDK is not loaded."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tercet_common.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor

_W3C = TraceContextTextMapPropagator()
_EXPORT_SECONDS = 3  # a batch, so that a collector that is away does not hold up a stop for long
_MAX_STATE = 512  # what W3C asks to be passed on; gRPC refuses a call with much more


class Traces:
    def __init__(self, settings: Settings) -> None:
        self._tracers: dict[str, trace.Tracer] = {}
        self._processor: SpanProcessor | None = None
        if settings.otlp_endpoint:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            url = settings.otlp_endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
            self._processor = BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_SECONDS))

    def tracer(self, service: str) -> trace.Tracer:
        """A router writes the spans of its workers too, each under the name of its role."""
        if self._processor is None:
            return trace.NoOpTracer()
        if service not in self._tracers:
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider

            resource = Resource.create({"service.name": f"tercet-{service}"})
            provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            provider.add_span_processor(self._processor)
            self._tracers[service] = provider.get_tracer("tercet")
        return self._tracers[service]

    def close(self) -> None:
        """Sends what is left."""
        if self._processor:
            self._processor.shutdown()


def caller(headers: Mapping[str, str]) -> Context:
    """The trace that `traceparent` and `tracestate` continue. If they are missing or malformed, a new one begins."""
    state = headers.get("tracestate", "")
    return _W3C.extract({**headers, "tracestate": state if len(state) <= _MAX_STATE else ""})


def onward() -> tuple[tuple[str, str], ...]:
    """The gRPC metadata that makes the current span a call's parent."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return tuple(headers.items())


def id_of(span: trace.Span) -> str | None:
    context = span.get_span_context()
    return trace.format_trace_id(context.trace_id) if context.is_valid else None
