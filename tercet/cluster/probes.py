"""A host's HTTP probes. The command's own process answers, so they do while the services load, restart or freeze."""

import contextlib
import http.client
import http.server
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tercet.cluster.addresses import local_host
from tercet_common import secret
from tercet_common.settings import Settings

if TYPE_CHECKING:
    from tercet_proto import inference_pb2 as api

Probe = Callable[[], tuple[int, str]]
_SECONDS = 5


def verdict(fault: Callable[[], str]) -> Probe:
    return lambda: (503, f"{found}\n") if (found := fault()) else (200, "ok\n")


@contextlib.contextmanager
def serve(listener: socket.socket, paths: dict[str, Probe]) -> Iterator[None]:
    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = _SECONDS

        def do_GET(self) -> None:
            probe = paths.get(self.path.partition("?")[0], lambda: (404, f"There are: {', '.join(paths)}\n"))
            status, text = probe()
            with contextlib.suppress(OSError):  # the caller has given up
                self.send_response(status)
                self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
                self.send_header("Content-Length", str(len(text.encode())))
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, *_: Any) -> None:
            pass

    with socketserver.ThreadingTCPServer(listener.getsockname(), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket, server.daemon_threads = listener, True
        listener.listen()
        threading.Thread(target=server.serve_forever, args=[0.1], name="probes", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def gateway_is_ready(settings: Settings) -> bool:
    address = f"{local_host(settings.host)}:{settings.port}"
    connection = http.client.HTTPConnection(address, timeout=_SECONDS)
    if settings.tls_cert:  # it is our own gateway, under a name that its certificate need not have
        connection = http.client.HTTPSConnection(address, timeout=_SECONDS, context=ssl._create_unverified_context())
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def router_is_ready(settings: Settings, address: str) -> bool:
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    reply = _ask(settings, address, health_pb2_grpc.HealthStub, "Check", health_pb2.HealthCheckRequest())
    return reply is not None and reply.status == reply.SERVING


def router_metrics(settings: Settings, address: str | None) -> tuple[int, str]:
    from tercet_proto.inference_pb2 import GetMetricsRequest
    from tercet_proto.inference_pb2_grpc import InferenceStub

    reply = _ask(settings, address, InferenceStub, "GetMetrics", GetMetricsRequest()) if address else None
    return (503, "the router does not answer\n") if reply is None else (200, reply.text)


def linked_workers(settings: Settings, address: str) -> "Sequence[api.WorkerStatus]":
    from tercet_proto.inference_pb2 import GetClusterRequest
    from tercet_proto.inference_pb2_grpc import InferenceStub

    reply = _ask(settings, address, InferenceStub, "GetCluster", GetClusterRequest())
    return [] if reply is None else reply.workers


def _ask(settings: Settings, address: str, stub: Any, method: str, request: Any) -> Any:
    """None if the router does not answer. gRPC is loaded late, which keeps the command line quick."""
    import grpc

    from tercet_gateway.rpc import Access

    access = Access.of(settings)
    with access.channel(address) as channel, contextlib.suppress(grpc.RpcError):
        return getattr(stub(channel), method)(request, metadata=access.metadata or secret.metadata(), timeout=_SECONDS)
