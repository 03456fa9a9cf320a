"""The command lines of Tercet and of the peer, and a server's life as a child process."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tercet.bench.workloads import SERVED_NAME, Workload

_GRACE_SECONDS = 8
# Without these two, vLLM reaches for outside hosts.
_PEER_STAYS_HOME = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


@dataclass
class Command:
    words: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def tercet(scale: str, model: str, works: Collection[Workload]) -> Command:
    return Command([sys.executable, "-m", "tercet", "serve", model, "--grpc-port", "0", *_shared(scale, works)])


def vllm(python: str, scale: str, model: str, works: Collection[Workload]) -> Command:
    images = max(work.most_images for work in works)
    words = [*_shared(scale, works), "--max-logprobs", str(max(256, *(2 * work.beams for work in works)))]
    if scale == "gpu":
        words += ["--limit-mm-per-prompt", json.dumps({"image": max(images, 4), "video": 0})]
        own = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
        program = ["vllm.entrypoints.openai.api_server", "--model", model]
    else:
        words += ["--generation-config", "vllm"]
        if images:
            words += ["--limit-mm-per-prompt", json.dumps({"image": images})]
            words += ["--skip-mm-profiling", "--trust-request-mm-kwargs"]
        cores = sorted(os.sched_getaffinity(0))
        own = {
            "VLLM_CPU_KVCACHE_SPACE": "2",
            "VLLM_CPU_OMP_THREADS_BIND": f"{cores[0]}-{cores[-1]}",
            "LD_PRELOAD": str(Path(python).absolute().parents[1] / "lib" / "libiomp5.so"),
        }
        program = ["vllm.entrypoints.cli.main", "serve", model]
    return Command([python, "-m", *program, *words], _PEER_STAYS_HOME | own)


def _shared(scale: str, works: Collection[Workload]) -> list[str]:
    """The flags that both servers spell alike."""
    length = max(16384 if scale == "gpu" else 4096, *(work.common + work.prompt + work.output for work in works))
    weights = ["--load-format", "dummy"] if scale == "gpu" else ["--dtype", "float32"]
    context = [] if any(work.summary for work in works) else ["--max-model-len", str(length)]
    return ["--served-model-name", SERVED_NAME, "--host", "127.0.0.1", *context, *weights]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.asynccontextmanager
async def running(command: Command, log: Path, talks: bool = False) -> AsyncIterator[asyncio.subprocess.Process]:
    """On leaving, the server and all its descendants are gone, and with them their hold on the device.

    If it `talks`, its standard output is a pipe instead of the log.
    """
    with log.open("ab") as output:
        process = await asyncio.create_subprocess_exec(
            *command.words,
            env=os.environ | command.environment | {"PYTHONUNBUFFERED": "1"},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE if talks else output,
            stderr=output,
            process_group=0,
        )
    try:
        yield process
    finally:
        descendants = []
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, TimeoutError):
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            await asyncio.wait_for(process.wait(), _GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        await process.wait()
        psutil.wait_procs(descendants, timeout=2)
