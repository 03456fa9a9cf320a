"""Start Tercet and then the peer, send both the same requests, and print the table.

    python -m bench                                    every workload, Tercet alone
    python -m bench --peer ~/vllm/bin/python beam4     one workload, beside vLLM
    python -m bench --transformers summaries beam4     beside a library
    python -m bench sweep                              beam widths from 2 up; width48 is one of any width
    python -m bench --times prompt=10 single batch     other sizes

To measure the servers apart, give each run --only, and join their files with `python -m bench.report FILE...`.
"""

import argparse
import asyncio
import contextlib
import glob
import itertools
import json
import shlex
import signal
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from numpy.random import default_rng

from bench import report, servers
from bench.session import Measure, Session, measure_library, prepare
from tercet.bench import load
from tercet.bench.workloads import SCALES, SIZES, Workload, choose, make_requests

_CPU_TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CPU_IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SUMMARY_MODEL = "facebook/bart-large-cnn"
_GPU_MODEL = Path("build/qwen3-vl-8b")


def _factor(text: str) -> tuple[str, float]:
    size, _, factor = text.partition("=")
    if size not in SIZES:
        raise argparse.ArgumentTypeError(f"SIZE is one of: {', '.join(SIZES)}")
    return size, float(factor)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="default: all")
    add("--scale", choices=SCALES, default="gpu" if glob.glob("/dev/nvidia[0-9]*") else "cpu")
    add("--model", help="default: SmolLM2 and SmolVLM on a CPU; Qwen3-VL-8B's dimensions, without weights, on a GPU")
    add("--peer", metavar="PYTHON", help="an interpreter that has vLLM")
    add("--transformers", action="store_const", const=sys.executable, help="also run plain beams in this library")
    add("--ctranslate2", metavar="PYTHON", help="likewise; an interpreter that has it, torch and transformers")
    add("--only", choices=("tercet", "peer"))
    add("--port", type=int, help="measure a running server instead; it must serve the name 'bench'")
    add("--label", default="Tercet", help="the name of Tercet's column, to compare set-ups")
    add("--tercet-args", type=shlex.split, default=[], help="such as --tercet-args='--workers e,p,d'")
    add("--peer-args", type=shlex.split, default=[])
    add("--times", type=_factor, action="append", default=[], metavar="SIZE=FACTOR", help=", ".join(SIZES))
    add("--runs", type=int, default=3)
    add("--limit", type=float, default=120, help="seconds for a workload, all its runs together (default 120)")
    add("--deadline", type=float, help="seconds after which to stop and print what there is")
    add("--seed", type=int, help="default: 0; with --port a new one, since that server keeps its caches")
    add("--out", type=Path, default=Path(time.strftime("build/bench/%Y%m%d-%H%M%S")), help="for results and logs")
    args = parser.parse_intermixed_args()
    if args.only == "peer" and not (args.peer or args.transformers or args.ctranslate2):
        parser.error("--only peer needs --peer, --transformers or --ctranslate2.")
    if args.scale == "gpu" and (args.transformers or args.ctranslate2):
        parser.error("The libraries are measured at --scale cpu only.")
    if args.seed is None:
        args.seed = time.time_ns() if args.port else 0
    try:
        args.works = choose(args.scale, args.names, dict(args.times))
    except ValueError as error:
        parser.error(str(error))
    return args


def _model(args: argparse.Namespace, work: Workload) -> str:
    if work.summary:
        return _SUMMARY_MODEL
    if args.model:
        return args.model
    if args.scale == "cpu":
        return _CPU_IMAGE_MODEL if work.most_images else _CPU_TEXT_MODEL
    if not (_GPU_MODEL / "config.json").exists():
        from bench.make_model import make_model  # slow to import

        make_model(_GPU_MODEL)
    return str(_GPU_MODEL)


def _session(args: argparse.Namespace, server: str, measure: Measure) -> Session:
    return Session(server, measure, args.out / "results.jsonl", args.limit)


async def _run(args: argparse.Namespace, session: Session, works: Mapping[str, Workload]) -> None:
    await session.run(works, asyncio.to_thread(prepare, works, args.runs, args.seed))


async def _launch(
    args: argparse.Namespace, server: str, command: servers.Command, model: str, works: Mapping[str, Workload]
) -> None:
    port, start = servers.free_port(), f"start {Path(model).name}"
    log = args.out / ("peer.log" if server in report.PEERS else "tercet.log")
    command.words += ["--port", str(port)]
    print(shlex.join(command.words), file=sys.stderr)
    async with load.connect(port) as http:
        session = _session(args, server, partial(load.measure, http))

        async def measure() -> None:
            preparing = asyncio.create_task(asyncio.to_thread(prepare, works, args.runs, args.seed))
            session.record(start, "seconds", {"seconds": await session.first_answer()})
            await session.run(works, preparing)

        async with servers.running(command, log) as process:
            measuring, exited = asyncio.create_task(measure()), asyncio.create_task(process.wait())
            try:
                await asyncio.wait((measuring, exited), return_when=asyncio.FIRST_COMPLETED)
            finally:
                measuring.cancel()
            error = f"Exited with status {exited.result()}." if exited.done() else measuring.exception()
            if error:
                session.record(start, "seconds", {"error": f"{error} See {log}."})
                print(log.read_text(errors="replace")[-3000:], file=sys.stderr)


async def _call_library(args: argparse.Namespace, library: str, model: str, name: str, work: Workload) -> None:
    """In a process for this workload alone, since a call that runs past the limit cannot be taken back."""
    command, log = (
        servers.Command([getattr(args, library.lower()), "-m", "bench.libraries", library, model]),
        "peer.log",
    )
    async with servers.running(command, args.out / log, talks=True) as process:
        session = _session(args, library, partial(measure_library, process))
        try:
            await session.measure(work, make_requests(replace(work, requests=1, output=2), default_rng()), [])  # loads
            await _run(args, session, {name: work})
        except json.JSONDecodeError:
            session.record(name, work.headline, {"error": f"It exited. See {args.out / log}."})


async def _measure(args: argparse.Namespace) -> None:
    if args.port:
        async with load.connect(args.port) as http:
            return await _run(args, _session(args, args.label, partial(load.measure, http)), args.works)
    models: dict[str, dict[str, Workload]] = {}
    for name, work in args.works.items():
        models.setdefault(_model(args, work), {})[name] = work
    for model, works in models.items():
        if args.only != "peer":
            command = servers.tercet(args.scale, model, works.values())
            command.words += args.tercet_args
            await _launch(args, args.label, command, model, works)
        if args.only == "tercet":
            continue
        if args.peer and model != _SUMMARY_MODEL:  # vLLM does not serve it
            command = servers.vllm(args.peer, args.scale, model, works.values())
            command.words += args.peer_args
            await _launch(args, "vLLM", command, model, works)
        for library, (name, work) in itertools.product(("CTranslate2", "transformers"), works.items()):
            if getattr(args, library.lower()) and work.plain_beams:
                await _call_library(args, library, model, name, work)


async def _until_stopped(args: argparse.Namespace) -> bool:
    """Return whether it got to the end."""
    measuring = asyncio.create_task(_measure(args))
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, measuring.cancel)
    with contextlib.suppress(TimeoutError, asyncio.CancelledError):
        await asyncio.wait_for(measuring, args.deadline)
        return True
    print("Stopped before the end.", file=sys.stderr)
    return False


def main() -> None:
    args, began = _arguments(), time.time()
    args.out.mkdir(parents=True, exist_ok=True)
    results = args.out / "results.jsonl"
    results.touch()
    whole = asyncio.run(_until_stopped(args))
    records = report.read([results])
    print(f"\n{report.table(records)}\n\nResults and logs: {args.out}")
    failed = any("error" in r and r["server"] == args.label and r["launch"] >= began for r in records)
    sys.exit(failed or not whole)


if __name__ == "__main__":
    main()
