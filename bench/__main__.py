"""Start Tercet and then the peer, send both the same requests, and print the table.

    python -m bench                                    every workload, Tercet alone
    python -m bench --peer ~/vllm/bin/python beam4     one workload, beside vLLM
    python -m bench sweep                              beam widths from 2 up; width48 is one of any width
    python -m bench --times prompt=10 single batch     other sizes

To measure the servers apart, give each run --only, and join their files with `python -m bench.report FILE...`.
"""

import argparse
import asyncio
import contextlib
import glob
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from bench import load, report, servers
from bench.session import Session, prepare
from bench.workloads import SCALES, SIZES, Workload, choose

_CPU_TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CPU_IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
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
    if args.only == "peer" and not args.peer:
        parser.error("--only peer needs --peer.")
    if args.seed is None:
        args.seed = time.time_ns() if args.port else 0
    try:
        args.works = choose(args.scale, args.names, dict(args.times))
    except ValueError as error:
        parser.error(str(error))
    return args


def _by_model(args: argparse.Namespace) -> Iterator[tuple[str, dict[str, Workload]]]:
    if args.model:
        yield args.model, args.works
    elif args.scale == "gpu":
        if not (_GPU_MODEL / "config.json").exists():
            from bench.make_model import make_model  # slow to import

            make_model(_GPU_MODEL)
        yield str(_GPU_MODEL), args.works
    else:
        for model, sees in ((_CPU_TEXT_MODEL, False), (_CPU_IMAGE_MODEL, True)):
            if works := {name: work for name, work in args.works.items() if bool(work.most_images) == sees}:
                yield model, works


async def _launch(
    args: argparse.Namespace, server: str, command: servers.Command, model: str, works: Mapping[str, Workload]
) -> None:
    port, start = servers.free_port(), f"start {Path(model).name}"
    log = args.out / ("peer.log" if server == report.PEER else "tercet.log")
    command.words += ["--port", str(port)]
    print(shlex.join(command.words), file=sys.stderr)
    async with load.connect(port) as http:
        session = Session(server, http, args.out / "results.jsonl", args.limit)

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


async def _measure(args: argparse.Namespace) -> None:
    if args.port:
        async with load.connect(args.port) as http:
            session = Session(args.label, http, args.out / "results.jsonl", args.limit)
            return await session.run(args.works, asyncio.to_thread(prepare, args.works, args.runs, args.seed))
    for model, works in _by_model(args):
        if args.only != "peer":
            command = servers.tercet(args.scale, model, works.values())
            command.words += args.tercet_args
            await _launch(args, args.label, command, model, works)
        if args.peer and args.only != "tercet":
            command = servers.vllm(args.peer, args.scale, model, works.values())
            command.words += args.peer_args
            await _launch(args, report.PEER, command, model, works)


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
