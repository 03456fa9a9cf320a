"""The real Dispatcher, gRPC and Port, with toy workers in processes of their own."""

import asyncio
import contextlib
import select
import subprocess
import sys
import time

import psutil
import pytest

from tercet_common.port import Port
from tercet_common.settings import Settings
from tercet_router.dispatch import Dispatcher
from tests.support.toy import Toy, ask, toy_answer

FREEZE_SECONDS = 2


def run_toy(name):
    toy, router = Toy(name, images=True), None
    port = Port(toy.card, "127.0.0.1", FREEZE_SECONDS)
    print(port.address, flush=True)
    while True:
        port.beat()
        select.select([port], [], [], 0.005)
        for router, orders in port.receive():  # noqa: B007
            if orders is None:
                print("closed", flush=True)
            else:
                toy.obey(orders)
        if router:
            port.send(router, toy.step())


@contextlib.contextmanager
def toy_process(name):
    command = [sys.executable, "-c", f"from tests.router.test_links import run_toy; run_toy({name!r})"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        address = process.stdout.readline().strip()
        (relay,) = process.children()
        try:
            yield address, process, relay
        finally:
            for started in (process, relay):
                with contextlib.suppress(psutil.NoSuchProcess):
                    started.kill()


@contextlib.asynccontextmanager
async def linked(addresses):
    dispatcher = Dispatcher(Settings(model="toy", freeze_timeout=FREEZE_SECONDS), addresses)
    running = asyncio.create_task(dispatcher.run())
    async with asyncio.timeout(60):
        while len(dispatcher.cluster().workers) < len(addresses):
            await asyncio.sleep(0.01)
        yield dispatcher
    running.cancel()
    await asyncio.wait([running])


def has_ended(process, seconds=20):
    deadline = time.monotonic() + seconds
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True


@pytest.mark.parametrize("harm", ["kill", "suspend"])
@pytest.mark.parametrize("part", ["step loop", "relay"])
def test_a_stream_moves_on_when_either_process_of_its_worker_dies_or_freezes(harm, part):
    async def scenario():
        async with linked([address, spare]) as dispatcher:
            asked = [asyncio.create_task(ask(dispatcher, [number], max_tokens=200)) for number in (2, 3)]
            while not all(worker.requests for worker in dispatcher.cluster().workers):
                await asyncio.sleep(0.005)
            getattr(process if part == "step loop" else relay, harm)()
            answers = await asyncio.gather(*asked)
            assert [worker.id for worker in dispatcher.cluster().workers] == ["epd1"]
            return answers

    with toy_process("epd0") as (address, process, relay), toy_process("epd1") as (spare, *_):
        assert asyncio.run(scenario()) == [[toy_answer([number], 0, 200)] for number in (2, 3)]
        assert has_ended(process)
        assert (harm, part) == ("suspend", "relay") or has_ended(relay)


def test_large_messages_pass_after_the_worker_has_left_the_list_and_the_worker_hears_of_the_close():
    async def scenario():
        async with linked(addresses := [address]) as dispatcher:
            addresses.clear()
            return await ask(dispatcher, [1], image=b"x" * (20 << 20))

    with toy_process("epd0") as (address, process, _):
        assert asyncio.run(scenario()) == [toy_answer([1], 0, 8)]
        assert process.stdout.readline() == "closed\n"
