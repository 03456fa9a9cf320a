"""Errors as OpenAI reports them."""

import logging
from typing import NamedTuple

from tercet_common import errors, logs
from tercet_gateway.monitor import Visit
from tercet_gateway.parsing import Json

log = logging.getLogger(__name__)


class TooLargeError(errors.InvalidRequestError):
    """The body is past the size limit."""


class TooSlowError(errors.InvalidRequestError):
    """The body is taking too long to arrive."""


class ForbiddenError(errors.TercetError):
    """A web page that the operator has not named is calling."""


class ToldError(Exception):
    """A stream has ended with its own account of this error."""

    def __init__(self, error: errors.TercetError) -> None:
        self.error = error


class _Kind(NamedTuple):
    status: int
    type: str
    code: str | None = None
    header: tuple[bytes, bytes] | None = None


_RETRY = (b"retry-after", b"1")
_KINDS: dict[type, _Kind] = {
    errors.InvalidRequestError: _Kind(400, "invalid_request_error"),
    errors.UnauthenticatedError: _Kind(
        401, "invalid_request_error", "invalid_api_key", (b"www-authenticate", b"Bearer")
    ),
    ForbiddenError: _Kind(403, "invalid_request_error", "origin_not_allowed"),
    errors.NotFoundError: _Kind(404, "invalid_request_error", "model_not_found"),
    TooSlowError: _Kind(408, "invalid_request_error", "request_timeout", (b"connection", b"close")),
    TooLargeError: _Kind(413, "invalid_request_error", "request_too_large"),
    errors.OverloadedError: _Kind(429, "rate_limit_error", "rate_limit_exceeded", _RETRY),
    errors.UnavailableError: _Kind(503, "server_error", "unavailable", _RETRY),
    errors.DeadlineError: _Kind(504, "server_error", "timeout"),
}


class Failure(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: Json


def error_body(message: str, kind: str, param: str | None = None, code: str | None = None) -> Json:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def failure_of(error: Exception, visit: Visit, field_names: dict[str, str]) -> Failure:
    if not isinstance(error, errors.TercetError):
        logs.fault(log, "a request failed", error, **visit.log_fields)
        error = errors.InternalError(f"The gateway failed on request {visit.request_id}; its log has the cause.")
    kind = _KINDS.get(type(error), _Kind(500, "server_error"))
    param = field_names.get(error.field, error.field) or None
    headers = [kind.header] if kind.header else []
    return Failure(kind.status, headers, error_body(error.message, kind.type, param, kind.code))
