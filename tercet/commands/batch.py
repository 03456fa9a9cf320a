import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer

from tercet.commands import flags


def batch(
    requests: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A JSONL file in OpenAI's batch form.")],
    results: Annotated[Path, typer.Argument(dir_okay=False, help="The JSONL file to write, or to go on with.")],
    url: Annotated[str, typer.Option(envvar="TERCET_URL", help="The server's HTTP address.")] = "http://127.0.0.1:8000",
    concurrency: Annotated[int, typer.Option(min=1, help="Requests in flight.")] = 64,
    api_key: flags.ApiKey = None,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Answer a file of requests. Run it again to resume, or to retry the lines that failed."""
    from tercet.commands.batch_file import run  # Loaded late, which keeps --help quick.

    tally = asyncio.run(run(requests, results, url, api_key, tls_ca, concurrency))
    print(
        f"{tally.answered} answered, {tally.kept} kept from before, {tally.failed} failed: {results}", file=sys.stderr
    )
    if tally.failed:
        raise typer.Exit(1)
