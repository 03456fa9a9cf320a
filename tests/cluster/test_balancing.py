"""A gateway's choice among routers that come and go."""

import asyncio
import contextlib
import socket

import pytest
from grpc_health.v1 import health_pb2

from tercet_common import secret
from tercet_common.errors import UnavailableError
from tercet_gateway.routers import _SERVING, Routers
from tercet_gateway.rpc import Access
from tercet_proto import inference_pb2 as api
from tests.gateway.mock import HANG, Router

REQUEST = api.GenerateRequest(prompt="Hi")


@pytest.fixture
def pair():
    with Router() as first, Router() as second:
        yield first, second


def run(addresses, scenario):
    async def main():
        async with contextlib.aclosing(Routers(addresses, Access())) as routers, asyncio.timeout(60):
            await scenario(routers)

    asyncio.run(main())


async def ask_until(routers, reached):
    while not reached():
        await routers.call("Generate", REQUEST)
        await asyncio.sleep(0.01)


def all_serve(routers):
    return all(router.state == _SERVING for router in routers._known())


def test_a_gateway_starts_without_routers_and_follows_those_that_come_and_go(pair):
    (first, second), addresses = pair, []

    async def scenario(routers):
        assert not await routers.ready()
        with pytest.raises(UnavailableError, match="tercet router"):
            await routers.call("Generate", REQUEST)
        addresses.append(first.address)
        assert await routers.ready()
        addresses.append(second.address)
        await ask_until(routers, lambda: all_serve(routers))
        first.reset(), second.reset()
        for _ in range(10):
            await routers.call("Generate", REQUEST)
        assert len(first.requests) == len(second.requests) == 5

        first.server.stop(0).wait()
        addresses.remove(first.address)
        await ask_until(routers, lambda: first.address not in routers._routers)

    run(addresses, scenario)


def test_long_streams_count_against_their_router(pair):
    slow, quick = pair

    async def scenario(routers):
        await ask_until(routers, lambda: all_serve(routers))
        slow.reset(), quick.reset()
        slow.script = [HANG]
        with contextlib.ExitStack() as open_streams:
            while not slow.requests:
                with contextlib.ExitStack() as cleanup:
                    await routers.stream(REQUEST, None, cleanup)
                    if slow.requests:
                        open_streams.push(cleanup.pop_all())
            for _ in range(6):
                await routers.call("Generate", REQUEST)
            assert len(slow.requests) == 1
        slow.reset()
        await ask_until(routers, lambda: slow.requests)

    run([slow.address, quick.address], scenario)


def test_a_router_without_workers_or_one_that_never_answers_gets_no_request(pair):
    idle, serving = pair
    idle.health.set("tercet.v1.Inference", health_pb2.HealthCheckResponse.NOT_SERVING)

    async def scenario(routers):
        assert await routers.ready()
        for _ in range(6):
            await routers.call("Generate", REQUEST)
        assert (len(idle.requests), len(serving.requests)) == (0, 6)

    with socket.create_server(("127.0.0.1", 0)) as mute:
        run([f"127.0.0.1:{mute.getsockname()[1]}", idle.address, serving.address], scenario)


def test_a_router_that_leaves_during_a_health_check_makes_it_fail_without_cancelling_it(monkeypatch):
    monkeypatch.setattr("tercet_gateway.routers.HEALTH_SECONDS", 0.4)

    async def scenario(routers):
        await asyncio.sleep(0.2)  # so that this check outlasts the one after which the router is dropped
        addresses.clear()
        assert not await routers.ready()

    with socket.create_server(("127.0.0.1", 0)) as mute:
        run(addresses := [f"127.0.0.1:{mute.getsockname()[1]}"], scenario)


def test_without_an_api_key_a_gateway_shows_a_token_that_is_not_the_secret(pair, monkeypatch):
    monkeypatch.setenv("TERCET_SECRET", "sixteen characters\n")
    run([pair[0].address], lambda routers: routers.call("Generate", REQUEST))
    assert pair[0].metadata["authorization"] == f"Bearer {secret.token()}"
    assert "sixteen" not in secret.token()


def test_a_gateway_forgets_what_a_replaced_router_said_of_the_model(pair):
    old, new = pair
    new.model.default_sampling.temperature, addresses = 0.5, [old.address]

    async def scenario(routers):
        assert await routers.model() == old.model
        addresses[:] = [new.address]
        old.server.stop(0).wait()
        await ask_until(routers, lambda: old.address not in routers._routers)
        assert await routers.model() == new.model

    run(addresses, scenario)
