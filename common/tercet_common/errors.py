"""Errors whose message is meant for the user. Each names its cause and, where there is one, the fix."""


class TercetError(Exception):
    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message, field)
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return self.message


class StartError(TercetError):
    """The server cannot start with these settings or this model."""


class InvalidRequestError(TercetError):
    """The request is at fault, and would fail again."""


class NotFoundError(TercetError):
    """The request names a model that is not served."""


class OverloadedError(TercetError):
    """The queue is full."""


class UnavailableError(TercetError):
    """No worker can take the request now."""


class InternalError(TercetError):
    """The server, or code registered with it, failed on this request."""


class UnauthenticatedError(TercetError):
    """The API key is missing or wrong."""


class DeadlineError(TercetError):
    """The time that the caller allowed ran out."""
