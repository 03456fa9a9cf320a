"""The `tercet` command. The flags of `serve` are made from the fields of Settings."""

import inspect
import json
import shlex
import signal
import sys
import time
import typing
from pathlib import Path
from typing import Annotated, Any

import typer

from tercet.cluster import Cluster
from tercet.commands.batch import batch
from tercet.commands.bench import bench
from tercet.commands.chat import chat
from tercet.commands.status import status
from tercet.config import make_settings, read_config
from tercet_common.errors import StartError, TercetError
from tercet_common.settings import Settings

_METAVARS = {int: "N", int | None: "N", float: "SECONDS", str: "TEXT", str | None: "TEXT", list[str]: "TEXT..."}


def serve(config: Path | None, **flags: Any) -> None:
    """Serve MODEL over HTTP (OpenAI's API) and gRPC. Ctrl-C stops at once; SIGTERM lets accepted requests finish."""
    began = time.monotonic()
    values = read_config(config) if config else {}
    for field, value in flags.items():
        if value is not None:
            values[field] = _pairs(field, value) if _origin(field) is dict else value

    def progress(line: str) -> None:
        print(f"[{time.monotonic() - began:5.1f} s] {line}", file=sys.stderr, flush=True)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with Cluster(make_settings(values), progress) as cluster:
        signal.signal(signal.SIGTERM, lambda *_: cluster.drain())
        print(_banner(cluster, time.monotonic() - began), flush=True)
        if cluster.wait():
            raise TercetError("One of Ray's own processes died, and the cluster with it.")


def _banner(cluster: Cluster, seconds: float) -> str:
    settings = cluster.settings
    seats = ", ".join(
        f"{seat.roles} on {'the CPU' if seat.gpu is None else f'GPU {seat.gpu}'}" for seat in cluster.seats
    )
    body = {"model": settings.name, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_key else ""
    return (
        f"\nTercet is ready after {seconds:.0f} s, serving {settings.name}\n"
        f"  workers  {seats}\n"
        f"  HTTP     {cluster.http_url}\n"
        f"  gRPC     {cluster.grpc_address}\n\n"
        f"curl {cluster.http_url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"  -d {shlex.quote(json.dumps(body))}\n"
    )


def _pairs(field: str, entries: list[str]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise StartError(f"--{field.replace('_', '-')} {entry} needs a name: NAME={entry}.", field)
    return dict(entry.split("=", 1) for entry in entries)


def _origin(field: str) -> Any:
    return typing.get_origin(Settings.model_fields[field].annotation)


def _parameters() -> list[inspect.Parameter]:
    """Every flag defaults to None, so that only those given override the file."""
    kinds: dict[str, Any] = {
        "config": Annotated[Path | None, typer.Option(help="A YAML file of these settings. Flags override it.")]
    }
    for name, field in Settings.model_fields.items():
        kind: Any = list[str] if _origin(name) in (dict, list, tuple) else field.annotation
        if name == "model":
            kinds[name] = Annotated[
                str | None, typer.Argument(metavar="MODEL", help=field.description, show_default=False)
            ]
            continue
        has_default = field.default is not None and kind != list[str]
        option = typer.Option(
            help=f"{field.description} Default: {field.default}." if has_default else field.description,
            show_default=False,
            envvar="TERCET_API_KEY" if name == "api_key" else None,
            metavar=_METAVARS.get(kind),
        )
        kinds[name] = Annotated[kind | None, option]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in kinds.items()]


serve.__signature__ = inspect.Signature(_parameters())  # type: ignore[attr-defined]
serve.__annotations__ = {name: parameter.annotation for name, parameter in inspect.signature(serve).parameters.items()}

app = typer.Typer(
    help="A serving cluster for language and vision models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, chat, status, batch, bench):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tercet")
    except TercetError as error:
        sys.exit(f"tercet: {error}")
