import asyncio
import json
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.table import Table

from tercet.commands import flags
from tercet_common.errors import InvalidRequestError, UnavailableError

_COLUMNS = {
    "requests_per_s": "requests/s",
    "goodput_per_s": "goodput/s",
    "tokens_per_s": "tokens/s",
    "first_token_p50_ms": "first token p50, ms",
    "first_token_p99_ms": "p99",
    "gap_p50_ms": "gap p50, ms",
    "gap_p99_ms": "p99",
}


def bench(
    workloads: Annotated[list[str], typer.Argument(help="Such as single, batch, prefill, json, beam4, image or all.")],
    url: Annotated[
        str, typer.Option(envvar="TERCET_URL", help="Any OpenAI-compatible server.")
    ] = "http://127.0.0.1:8000",
    scale: Annotated[Literal["cpu", "gpu"], typer.Option(help="Small sizes, or sizes for an 8B model.")] = "cpu",
    first_token_ms: Annotated[float, typer.Option(min=0, help="Goodput counts requests that start this soon")] = 2000,
    gap_ms: Annotated[float, typer.Option(min=0, help="and then take at most this long a token.")] = 100,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON line a workload.")] = False,
    api_key: flags.ApiKey = None,
) -> None:
    """Time workloads against a running server: throughput, first token, token gaps and goodput."""
    # These take a while to import, and every command would pay for it.
    import aiohttp
    import numpy as np

    from tercet.bench import load
    from tercet.bench.workloads import choose, make_requests

    try:
        works = choose(scale, workloads, {})
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None
    table = Table("workload", *_COLUMNS.values(), box=None, pad_edge=False)

    async def run() -> None:
        rng = np.random.default_rng()
        async with load.connect(url, api_key) as http:
            model = await load.model_name(http)
            for name, work in works.items():
                requests, beside = make_requests(work, rng, model), make_requests(work.beside, rng, model)
                try:
                    await load.send(http, make_requests(work, rng, model)[0])  # warms up
                    figures = await load.measure(http, work, requests, beside, load.Promise(first_token_ms, gap_ms))
                except load.RefusedError as error:
                    refused.append(f"{name} was refused with {error}")
                    continue
                if as_json:
                    print(json.dumps({"workload": name} | figures), flush=True)
                table.add_row(name, *(f"{figures[key]:,.2f}" if key in figures else "" for key in _COLUMNS))

    refused: list[str] = []
    try:
        asyncio.run(run())
    except (aiohttp.ClientError, load.RefusedError, ValueError) as error:
        raise UnavailableError(flags.printable(f"Cannot measure {url}: {error}")) from None
    if not as_json:
        Console(markup=False, highlight=False).print(table)
    if refused:
        raise InvalidRequestError(flags.printable("; ".join(refused)))
