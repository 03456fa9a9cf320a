"""The `tercet` command. The flags of the servers are made from the fields of Settings."""

import inspect
import itertools
import json
import logging
import os
import shlex
import signal
import sys
import time
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tercet.cluster import Cluster, Host
from tercet.cluster.host import Command
from tercet.cluster.plan import Seat
from tercet.commands.batch import batch
from tercet.commands.bench import bench
from tercet.commands.chat import chat
from tercet.commands.flags import printable
from tercet.commands.status import status
from tercet.config import make_settings, read_config
from tercet_common import logs
from tercet_common.errors import StartError, TercetError
from tercet_common.settings import Settings
from tercet_common.spec import Shape

log = logging.getLogger(__name__)

_ROLES = "Any of e (encode), p (prefill) and d (decode), such as pd. A list, such as e,2d, starts several workers."
_KEY_VARIABLE = "TERCET_API_KEY"
_METAVARS = {int: "N", int | None: "N", float: "SECONDS", str: "TEXT", str | None: "TEXT", list[str]: "TEXT..."}


def serve(config: Path | None, **flags: Any) -> None:
    """Serve MODEL over HTTP (OpenAI's API) and gRPC. Ctrl-C stops at once; SIGTERM lets accepted requests finish."""
    began, settings = time.monotonic(), _settings(config, flags)
    logs.configure(settings, "serve")

    def progress(line: str) -> None:
        print(f"[{time.monotonic() - began:5.1f} s] {line}", file=sys.stderr, flush=True)

    cluster = Cluster(settings, progress if settings.log_format == "text" else log.info)
    _run(cluster, lambda: print(_banner(cluster, time.monotonic() - began), flush=True))


def head(config: Path | None, **flags: Any) -> None:
    """Start the head that other hosts join. It needs no model, and keeps nothing that must outlast it."""
    _run_part("head", _settings(config, flags, needs_model=False))


def router(config: Path | None, **flags: Any) -> None:
    """Start a router, which serves gRPC and hands requests to all the workers that have joined the head."""
    _run_part("router", _settings(config, flags))


def gateway(config: Path | None, **flags: Any) -> None:
    """Start a gateway, which serves HTTP and spreads requests over all the routers that have joined the head."""
    _run_part("gateway", _settings(config, flags))


def worker(config: Path | None, roles: str, **flags: Any) -> None:
    """Start a worker on this host's GPUs, and join the head. SIGTERM lets its requests finish or move."""
    _run_part("worker", _settings(config, flags), roles)


def doctor(config: Path | None, **flags: Any) -> None:
    """Check this host's GPUs, transports and shared memory, its way to the head and to MODEL, and say what to fix."""
    from tercet.doctor import Doctor

    faults = 0
    for topic, (level, text) in Doctor(_settings(config, flags, needs_model=False)).findings():
        print(f"{level:5}{topic:9}{printable(text)}", flush=True)
        faults += level == "FIX"
    if faults:
        raise typer.Exit(1)


def _run_part(command: Command, settings: Settings, roles: str = "") -> None:
    logs.configure(settings, command)
    _run(Host(settings, command, roles, log.info), lambda: log.info("the %s has started", command))


def _run(host: Host, announce: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with host:
        signal.signal(signal.SIGTERM, lambda *_: host.drain())
        announce()
        host.wait()


def _settings(config: Path | None, flags: dict[str, Any], needs_model: bool = True) -> Settings:
    values = read_config(config) if config else {}
    for field, value in flags.items():
        if value is not None:
            values[field] = _pairs(field, value) if _origin(field) is dict else value
    if "api_key" not in values and os.environ.get(_KEY_VARIABLE) == "":  # typer takes an empty one for unset
        raise StartError(f"{_KEY_VARIABLE} is empty. Give it a key, or unset it to serve without one.", "api_key")
    return make_settings(values, needs_model)


def _banner(cluster: Cluster, seconds: float) -> str:
    settings = cluster.settings
    seats = ", ".join(_seating(list(ranks)) for _, ranks in itertools.groupby(cluster.seats, lambda seat: seat.worker))
    body = {"model": settings.name, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_key else ""
    return (
        f"\nTercet is ready after {seconds:.0f} s, serving {settings.name}\n"
        f"  workers  {seats}\n"
        f"  HTTP     {cluster.http_url}\n"
        f"  page     {cluster.http_url}/\n"
        f"  gRPC     {cluster.grpc_address}\n\n"
        f"curl {cluster.http_url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"  -d {shlex.quote(json.dumps(body))}\n"
    )


def _seating(ranks: list[Seat]) -> str:
    first, gpus = ranks[0], "+".join(str(seat.gpu) for seat in ranks)
    place = "Ray's nodes" if first.memory_bytes is None else "the CPU" if first.gpu is None else f"GPU {gpus}"
    return f"{Shape(first.roles, len(ranks))} on {place}"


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
            envvar=_KEY_VARIABLE if name == "api_key" else None,
            metavar=_METAVARS.get(kind),
        )
        kinds[name] = Annotated[kind | None, option]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in kinds.items()]


def _with_settings(command: Callable[..., None], **required: Any) -> Callable[..., None]:
    own = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind) for name, kind in required.items()]
    parameters = own + _parameters()
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


app = typer.Typer(
    help="A serving cluster for language and vision models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (_with_settings(serve), chat, status, batch, bench, _with_settings(doctor)):
    app.command()(command)
_with_settings(worker, roles=Annotated[str, typer.Option(help=_ROLES)])
for command in (*map(_with_settings, (head, router, gateway)), worker):
    app.command(rich_help_panel="On many hosts")(command)


def main() -> None:
    try:
        app(prog_name="tercet")
    except TercetError as error:
        sys.exit(f"tercet: {error}")
