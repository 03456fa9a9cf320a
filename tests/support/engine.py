"""Real workers and a real router on threads of this process, with NIXL between the workers, but no Ray or gateway.

After the first, it starts in a second or two, and a test can patch the code that the workers run.
"""

import asyncio
import contextlib
import re
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from secrets import token_hex

import torch

from tercet.compose import build_follower, build_worker, check_model
from tercet_common.errors import StartError
from tercet_common.port import Port
from tercet_common.rank import Rank
from tercet_router import server
from tercet_router.dispatch import Dispatcher
from tests.support.served import Served

_MEMORY_BYTES = 4 << 30
_NEVER_FROZEN = 1e6  # a port kills the process of a frozen worker, which here is the one that runs the tests


@contextlib.contextmanager
def start_engine(setup, gpu=None):
    """On the GPU, if there is one."""
    settings = setup.settings()
    folder, gpu = Path(settings.model), 0 if torch.cuda.is_available() else gpu
    spec = settings.workers or "epd"
    if not check_model(settings, folder):
        spec = spec.replace("e", "")
    seats = [
        (roles, 1 if roles == "e" else int(size or settings.tensor_parallel))
        for count, roles, size in re.findall(r"(\d*)([epd]+)(?::(\d+))?", spec)
        for _ in range(int(count or 1))
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())  # ranks that load side by side each halve them
        workers = [_build(settings, roles, size, gpu, stack) for roles, size in seats]
        ports = [Port(worker.card, "127.0.0.1", _NEVER_FROZEN) for worker in workers]
        for worker, port in zip(workers, ports, strict=True):
            stack.enter_context(_running(worker, port))
        addresses = [port.address for port in ports]
        served = Served(setup, stack.enter_context(start_router(settings, addresses)))
        served.worker_addresses = addresses
        stack.enter_context(served.channel)
        deadline = time.monotonic() + 30
        while len(served.workers()) < len(workers):
            assert time.monotonic() < deadline, "A worker never reached the router."
            time.sleep(0.02)
        yield served


def _build(settings, roles, size, gpu, stack):
    """The other ranks are threads too, and take the same GPU."""
    folder, name = Path(settings.model), f"{roles}-{token_hex(3)}"

    def follow(number):
        with contextlib.suppress(StartError):  # rank 0 raises it too
            build_follower(settings, folder, gpu, _MEMORY_BYTES, Rank(name, number, size)).run()

    for number in range(1, size):
        thread = threading.Thread(target=follow, args=(number,), daemon=True)
        thread.start()
        stack.callback(thread.join, 5)
    return build_worker(settings, folder, name, roles, gpu, _MEMORY_BYTES, Rank(name, 0, size))


@contextlib.contextmanager
def _running(worker, port):
    def run():
        with contextlib.closing(port):  # so that the requests of a worker that has crashed fail instead of waiting
            worker.run(port)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        if thread.is_alive():
            worker.drain()
        thread.join(30)


@contextlib.contextmanager
def start_router(settings, addresses):
    """Gives the gRPC address."""
    stop, started = asyncio.Event(), Future()

    async def serve():
        loop, dispatcher = asyncio.get_running_loop(), Dispatcher(settings, addresses)
        links = asyncio.create_task(dispatcher.run())
        try:
            async with asyncio.timeout(30):
                while not dispatcher.ready:
                    await asyncio.sleep(0.02)
            folder = Path(settings.model)
            await server.serve(settings, folder, dispatcher, lambda port: started.set_result((loop, port)), stop)
        except BaseException as error:
            if not started.done():
                started.set_exception(error)
            raise
        finally:
            links.cancel()

    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(asyncio.run, serve())
        loop, port = started.result()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            loop.call_soon_threadsafe(stop.set)
            serving.result()
