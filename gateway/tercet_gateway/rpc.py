"""What every client of the public gRPC API needs: a way to connect, and its errors as exceptions."""

import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from tercet_common import errors
from tercet_common.settings import Settings
from tercet_proto import inference_pb2 as pb

FINISH_REASONS = {pb.UNFINISHED: None, pb.STOP: "stop", pb.LENGTH: "length", pb.TOOL_CALLS: "tool_calls"}

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # One name may stand for several routers, and a restarted one is found within a second.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
_PING_OPTIONS = ("grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms")

_ERRORS: dict[grpc.StatusCode, type[errors.TercetError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: errors.NotFoundError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.OverloadedError,
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
    grpc.StatusCode.CANCELLED: errors.UnavailableError,
    grpc.StatusCode.UNAUTHENTICATED: errors.UnauthenticatedError,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineError,
}


@dataclass(frozen=True)
class Access:
    """How to be let in by a router, and how to know it."""

    api_key: str | None = field(default=None, repr=False)
    tls: bool | str | Path = False
    tls_name: str | None = None
    patience: float | None = None
    """Calls fail once the router has been silent for this long, and then as long again after a ping."""

    @classmethod
    def of(cls, settings: Settings) -> "Access":
        """For the server that has these settings. It is known by its own certificate, at whatever address."""
        if not settings.tls_cert:
            return cls(settings.api_key)
        return cls(settings.api_key, settings.tls_cert, _certified_name(Path(settings.tls_cert)))

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.api_key.strip()}"),) if self.api_key else ()

    def channel(self, address: str) -> grpc.Channel:
        if self.tls:
            return grpc.secure_channel(address, self._credentials(), self._options())
        return grpc.insecure_channel(address, self._options())

    def async_channel(self, address: str) -> grpc.aio.Channel:
        if self.tls:
            return grpc.aio.secure_channel(address, self._credentials(), self._options())
        return grpc.aio.insecure_channel(address, self._options())

    def _credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(None if isinstance(self.tls, bool) else Path(self.tls).read_bytes())

    def _options(self) -> tuple[tuple[str, int | str], ...]:
        name = [("grpc.ssl_target_name_override", self.tls_name)] if self.tls_name else []
        pings = [(option, int(self.patience * 1000)) for option in _PING_OPTIONS] if self.patience else []
        return (*_OPTIONS, *name, *pings)


def trusting(path: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=path)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise errors.InvalidRequestError(f"Cannot trust {path} for TLS: {cause}.", "tls") from None


def _certified_name(path: Path) -> str:
    from cryptography import x509  # Loaded late: only TLS needs it.

    try:
        extensions = x509.load_pem_x509_certificate(path.read_bytes()).extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        name = (names.get_values_for_type(x509.DNSName) or names.get_values_for_type(x509.IPAddress))[0]
    except (ValueError, IndexError, x509.ExtensionNotFound):
        raise errors.StartError(f"--tls-cert: {path} must be a PEM certificate with a subjectAltName.") from None
    return str(name).replace("*", "any")


def error_of(failure: grpc.RpcError) -> errors.TercetError:
    trailers: Iterable[Any] = failure.trailing_metadata() or ()
    kind = _ERRORS.get(failure.code(), errors.InternalError)
    message = failure.details() or failure.code().name
    if "message larger than max" in message:  # gRPC's own refusal, which has the code of a full queue.
        return errors.InvalidRequestError(f"The request is past the server's --max-request-bytes. {message}")
    return kind(message, next((value for key, value in trailers if key == "tercet-field"), ""))
