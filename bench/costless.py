"""The processes that bench.overhead measures: the real gateway, the real router, and a worker that computes nothing.

python -m bench.costless worker FOLDER | router FOLDER WORKER | gateway FOLDER ROUTER...

Each prints its address when it is ready.
"""

import asyncio
import gc
import select
import socket
import sys
import time
from pathlib import Path

import uvloop

from tercet_common.port import Port
from tercet_common.settings import Settings
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb

NAME = "bench"
TOKEN = 260  # " the", to SmolLM2


def work() -> None:
    """Gives each job a token a step. A job's `priority` is the least time that a step takes, in microseconds."""
    facts = pb.ModelFacts(max_model_len=8192, vocabulary=49152, eos_tokens=[2])
    port = Port(pb.Card(peer=pb.Peer(id="pd"), model=facts, page_tokens=16, kv_tokens=1 << 30), "127.0.0.1", 30)
    print(port.address, flush=True)
    jobs: dict[int, dict[int, int]] = {}  # For each router, the tokens that each attempt has to go.
    step_seconds = 0.0
    while True:
        port.beat()
        began = time.perf_counter()
        if not any(jobs.values()):
            select.select([port], [], [], 0.2)
        reports = {router: pb.Reports() for router in jobs if jobs[router]}
        for router, orders in port.receive():
            if orders is None:
                jobs[router] = {}
                continue
            if router not in jobs:
                jobs[router] = {}
                reports[router] = pb.Reports(status=api.WorkerStatus(id="pd", roles="pd", state="ready"))
            for signal in orders.signals:
                if signal.HasField("job"):
                    jobs[router][signal.attempt] = signal.job.max_tokens
                    step_seconds = signal.job.prompt.priority / 1e6
                    accepted = pb.Signal(attempt=signal.attempt, sender="pd", accepted=pb.Accepted())
                    reports.setdefault(router, pb.Reports()).signals.append(accepted)
                else:
                    jobs[router].pop(signal.attempt, None)
        for router, report in reports.items():
            for attempt, left in jobs[router].items():
                if left > 1:
                    report.tokens.add(attempt=attempt, tokens=[TOKEN])
                else:
                    report.tokens.add(attempt=attempt, tokens=[TOKEN], finish_reason=api.LENGTH, last=True)
            jobs[router] = {attempt: left - 1 for attempt, left in jobs[router].items() if left > 1}
            port.send(router, report)
        if (rest := began + step_seconds - time.perf_counter()) > 0:
            time.sleep(rest)


async def route(settings: Settings, worker: str) -> None:
    from tercet_router.dispatch import Dispatcher
    from tercet_router.server import serve

    def started(port: int) -> None:
        gc.freeze()
        print(f"127.0.0.1:{port}", flush=True)

    dispatcher = Dispatcher(settings, [worker])
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(dispatcher.run())
        while not dispatcher.ready:
            await asyncio.sleep(0.02)
        await serve(settings, Path(settings.model), dispatcher, started, asyncio.Event())


async def listen(settings: Settings, routers: list[str]) -> None:
    from tercet_gateway.server import serve

    with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
        gc.freeze()
        print(f"127.0.0.1:{listener.getsockname()[1]}", flush=True)
        await serve(settings, listener, routers, asyncio.Event())


if __name__ == "__main__":
    role, folder, *addresses = sys.argv[1:]
    chosen = Settings(model=folder, served_model_name=NAME, grpc_port=0)
    if role == "worker":
        work()
    else:
        uvloop.run(route(chosen, addresses[0]) if role == "router" else listen(chosen, addresses))
