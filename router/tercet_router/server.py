"""The gRPC server around the service: its port, TLS, the API key, health and reflection."""

import asyncio
import contextlib
import hmac
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tercet_common import errors
from tercet_common.settings import Settings
from tercet_proto import inference_pb2_grpc
from tercet_router.dispatch import Dispatcher
from tercet_router.service import SERVICE, Context, Inference

_HEALTH_POLL_SECONDS = 0.1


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
