"""The public gRPC service, with health, reflection, the API key and TLS."""

import asyncio
import contextlib
import hmac
import logging
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import generate_latest

from tercet_common import errors, logs
from tercet_common.settings import Settings
from tercet_common.traces import Traces
from tercet_proto import inference_pb2 as api
from tercet_proto import inference_pb2_grpc
from tercet_router.checks import MAX_LABEL
from tercet_router.dispatch import Dispatcher
from tercet_router.generation import Generator, Send
from tercet_router.metrics import RequestMetrics
from tercet_router.spans import SERVER_FAULTS, RequestSpans
from tercet_router.template import ChatTemplate, find_template
from tercet_router.timeline import Timeline
from tercet_router.tokenizer import Tokenizer

T = TypeVar("T")
Context = grpc.aio.ServicerContext

SERVICE = api.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH_POLL_SECONDS = 0.1
# The status's text travels in a header, and clients refuse large ones.
_MAX_DETAIL_BYTES = 2000
_CODES = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
log = logging.getLogger(__name__)


class Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, settings: Settings, folder: Path, dispatcher: Dispatcher) -> None:
        self._settings = settings
        self._dispatcher = dispatcher
        self._metrics = RequestMetrics(dispatcher.registry)
        self.traces = Traces(settings)
        self._tokenizer = Tokenizer.load(folder)
        pretrained = self._tokenizer.pretrained
        source = find_template(settings, folder, pretrained)
        self._template = ChatTemplate(source, pretrained.special_tokens_map) if source else None
        self._generator: Generator | None = None

    async def generator(self) -> Generator:
        """The rest of the model's description comes from the first worker."""
        if self._generator is None:
            facts = (await self._dispatcher.card()).model
            self._generator = self._generator or Generator(
                self._settings, facts, self._tokenizer, self._template, self._dispatcher
            )
        return self._generator

    async def _answer(self, context: Context, work: Callable[[Generator], Awaitable[T]], **log_fields: object) -> T:
        try:
            return await work(await self.generator())
        except errors.TercetError as error:
            code, message, field = _CODES.get(type(error), grpc.StatusCode.INTERNAL), error.message, error.field
        except Exception as error:
            if context.done():  # A write to a client that has gone.
                raise asyncio.CancelledError from None
            logs.fault(log, "a request failed", error, **log_fields)
            code, message, field = grpc.StatusCode.INTERNAL, "The router failed on this request; see its log.", ""
        detail = message.encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
        named = field and field.isascii() and field.isprintable()
        await context.abort(code, detail, (("tercet-field", field[:200]),) if named else ())

    async def _generate(self, request: api.GenerateRequest, context: Context, send: Send | None) -> Any:
        timeline = Timeline(request.request_id[:MAX_LABEL] or uuid.uuid4().hex)
        metadata = {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
        spans = RequestSpans(self.traces, f"{SERVICE}/Generate{'Stream' if send else ''}", metadata, timeline)
        status = grpc.StatusCode.CANCELLED
        try:
            response = await self._answer(
                context, lambda generator: generator.generate(request, send, timeline), **timeline.log_fields
            )
            status = grpc.StatusCode.OK
        except grpc.aio.AbortError:
            status = context.code()
            raise
        finally:
            timeline.close()
            self._metrics.count(timeline, status)
            spans.end(self._settings.name, status)
            _log_end(timeline, status)
        if request.timings:
            timeline.write(response)
        return response

    async def Generate(self, request: api.GenerateRequest, context: Context) -> api.GenerateResponse:
        return await self._generate(request, context, None)

    async def GenerateStream(self, request: api.GenerateRequest, context: Context) -> None:
        await context.write(await self._generate(request, context, context.write))

    async def Tokenize(self, request: api.TokenizeRequest, context: Context) -> api.TokenIds:
        return await self._answer(context, lambda generator: generator.tokenize(request))

    async def Detokenize(self, request: api.TokenIds, context: Context) -> api.DetokenizeResponse:
        return await self._answer(context, lambda generator: generator.detokenize(request))

    async def GetModel(self, request: api.GetModelRequest, context: Context) -> api.Model:
        return await self._answer(context, Generator.model)

    async def GetCluster(self, request: api.GetClusterRequest, context: Context) -> api.Cluster:
        return self._dispatcher.cluster()

    async def GetMetrics(self, request: api.GetMetricsRequest, context: Context) -> api.Metrics:
        return api.Metrics(text=generate_latest(self._dispatcher.registry).decode())


def _log_end(timeline: Timeline, status: grpc.StatusCode) -> None:
    level = logging.WARNING if status in SERVER_FAULTS else logging.DEBUG
    if log.isEnabledFor(level):
        fields = timeline.log_fields | {
            "status": status.name,
            "prompt_tokens": timeline.prompt_tokens,
            "completion_tokens": timeline.completion_tokens,
            "attempts": len(timeline.attempts),
            "seconds": round(timeline.seconds, 4),
            "stages": {stage: round(seconds, 4) for stage, seconds in timeline.totals().items()},
        }
        log.log(level, "a request ended", extra=fields)


class KeyGuard(grpc.aio.ServerInterceptor):
    """Refuses every call but health checks, before its message is read, unless it has the key."""

    def __init__(self, key: str) -> None:
        self._key = key.encode()

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        scheme, _, key = dict(handler_call_details.invocation_metadata).get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._key)
        if has_key or handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    @staticmethod
    async def _refuse(requests: Any, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Send the API key as `authorization: Bearer KEY`.")


def _bind(server: grpc.aio.Server, settings: Settings) -> int:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    address = f"{host}:{settings.grpc_port}"
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise errors.StartError("TLS needs both --tls-cert and --tls-key.")
    try:
        if settings.tls_cert and settings.tls_key:
            pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
            return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        return server.add_insecure_port(address)
    except OSError as error:
        raise errors.StartError(f"The TLS certificate or key cannot be read: {error}") from error
    except RuntimeError as error:
        tls = ", and check that --tls-key belongs to --tls-cert" if settings.tls_cert else ""
        raise errors.StartError(
            f"gRPC cannot listen on {address}. If the port is in use, choose another with --grpc-port{tls}."
        ) from error


async def serve(
    settings: Settings, folder: Path, dispatcher: Dispatcher, started: Callable[[int], None], stop: asyncio.Event
) -> None:
    """Serves until `stop`, then lets the accepted requests finish. `started` is called with the bound port."""
    inference = await asyncio.to_thread(Inference, settings, folder, dispatcher)
    server = grpc.aio.server(
        interceptors=[KeyGuard(settings.api_key)] if settings.api_key else [],
        options=[
            ("grpc.max_receive_message_length", min(settings.max_request_bytes, 2**31 - 1)),
            ("grpc.so_reuseport", 0),  # Or a second server would silently share the port.
            # A burst waits for admission, which answers it, instead of being cancelled inside gRPC.
            ("grpc.server.max_pending_requests", 1 << 16),
            ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
            # A gateway pings a quiet connection. By default, gRPC hangs up on the third ping in five minutes.
            ("grpc.http2.min_ping_interval_without_data_ms", int(settings.freeze_timeout * 500)),
        ],
    )
    port = _bind(server, settings)
    checks = health.aio.HealthServicer()
    inference_pb2_grpc.add_InferenceServicer_to_server(inference, server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def publish(ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", SERVICE):
            await checks.set(service, states.SERVING if ready else states.NOT_SERVING)

    await publish(ready := dispatcher.ready)
    await server.start()
    try:
        started(port)
        while not stop.is_set():
            if ready != dispatcher.ready:
                await publish(ready := dispatcher.ready)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _HEALTH_POLL_SECONDS)
        await checks.enter_graceful_shutdown()
        await server.stop(settings.drain_timeout)
    finally:
        await server.stop(None)
        await asyncio.to_thread(inference.traces.close)
