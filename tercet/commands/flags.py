"""What the client commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tercet_common.errors import UnavailableError

if TYPE_CHECKING:
    from tercet.client import Client

Address = Annotated[str, typer.Option(envvar="TERCET_ADDRESS", help="The server's gRPC address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="TERCET_API_KEY", help="The server's key, if it has one.")]
Tls = Annotated[bool, typer.Option("--tls", help="Connect with TLS.")]
TlsCa = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="Use TLS, and trust this PEM file.")]

ADDRESS = "127.0.0.1:50051"

# Control characters from a model or a server must not drive the terminal.
_CONTROLS = {code: "\ufffd" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"} | {ord("\r"): ""}


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


@contextmanager
def connect(address: str, api_key: str | None, tls: bool | Path) -> Iterator["Client"]:
    from tercet.client import Client  # Loaded late, which keeps --help quick.

    with Client(address, api_key=api_key, tls=tls) as client:
        try:
            client.workers()
        except UnavailableError as error:
            hint = "Start one with `tercet serve MODEL`, or give its gRPC address with --address."
            raise UnavailableError(f"No server answers at {address}. {hint} ({error})") from None
        yield client
