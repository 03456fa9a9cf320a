"""The secret that a cluster's hosts share. It lives in the environment alone, never among the settings."""

import hmac
import os

from tercet_common.errors import StartError

VARIABLE = "TERCET_SECRET"
LOOPBACK = ("127.0.0.1", "::1", "localhost")
"""Given any other address, 127.0.0.2 too, Ray may listen on every interface."""
_SHORTEST = 16
_HELP = f"Set {VARIABLE} to the same value on every host; `openssl rand -hex 32` makes one."


def read() -> str:
    """Empty if there is none. One that was read from a file often ends with a newline."""
    secret = os.environ.get(VARIABLE, "").strip()
    if secret and not (len(secret) >= _SHORTEST and secret.isascii() and secret.isprintable()):
        raise StartError(f"{VARIABLE} must be one line of at least {_SHORTEST} ASCII characters. {_HELP}")
    return secret


def require(host: str) -> None:
    if not read() and host not in LOOPBACK:
        raise StartError(f"A cluster that reaches {host} needs a shared secret. {_HELP}")


def token() -> str:
    """The bearer token of Tercet's own gRPC calls. Ray's token is the secret itself, and does not follow from this."""
    return hmac.new(read().encode(), b"tercet grpc", "sha256").hexdigest()


def metadata() -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token()}"),)
