"""The routers behind one gateway. Each call goes to the least busy one, and passes over any that cannot take it."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet_common import secret, traces
from tercet_common.errors import OverloadedError, TercetError, UnavailableError
from tercet_gateway.rpc import Access, error_of
from tercet_proto import inference_pb2 as pb
from tercet_proto.inference_pb2_grpc import InferenceStub

Stream = AsyncIterator[pb.GenerateResponse]

HEALTH_SECONDS = 2
_POLL_SECONDS = 0.5
_SILENT, _ANSWERING, _SERVING = range(3)


class _Router:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.stub = InferenceStub(channel)
        self.state = _SILENT
        self.calls = 0
        """This gateway's open ones."""
        self._health = health_pb2_grpc.HealthStub(channel)

    async def check(self) -> bool:
        """Polled, because a router that drains would wait for an open Watch to end."""
        request = health_pb2.HealthCheckRequest(service="tercet.v1.Inference")
        try:
            reply = await self._health.Check(request, timeout=HEALTH_SECONDS)
            self.state = _SERVING if reply.status == reply.SERVING else _ANSWERING
        except (grpc.RpcError, grpc.aio.UsageError):  # the second, once its channel is closing
            self.state = _SILENT
        return self.state == _SERVING

    def hang_up(self) -> None:
        self.calls -= 1


class Routers:
    def __init__(self, addresses: Sequence[str], access: Access) -> None:
        """The caller may change `addresses` at any time, and they are followed."""
        self._addresses, self._access = addresses, access
        self._metadata = access.metadata or (secret.metadata() if secret.read() else ())
        self._routers: dict[str, _Router] = {}
        self._turns = itertools.count()
        self._model: pb.Model | None = None
        self._tasks = {asyncio.create_task(self._follow())}

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def call(self, method: str, request: Message, timeout: float | None = None) -> Any:
        """A unary call. Cancelling the task cancels it."""
        metadata = self._metadata + traces.onward()
        with ExitStack() as cleanup:
            return await self._try_each(
                lambda stub: getattr(stub, method)(request, metadata=metadata, timeout=timeout), cleanup
            )

    async def stream(self, request: pb.GenerateRequest, timeout: float | None, cleanup: ExitStack) -> Stream:
        """Returns once the request is accepted. `cleanup` cancels it."""

        async def start(stub: InferenceStub) -> Any:
            call = stub.GenerateStream(request, metadata=self._metadata + traces.onward(), timeout=timeout)
            cleanup.callback(call.cancel)
            return await anext(responses := aiter(call)), responses

        return _read(*await self._try_each(start, cleanup))

    async def model(self) -> pb.Model:
        if self._model is None:
            self._model = await self.call("GetModel", pb.GetModelRequest())
        return self._model

    async def ready(self) -> bool:
        """Asks now, and waits for no silent router once another has said yes."""
        for check in asyncio.as_completed([router.check() for router in self._known()]):
            if await check:
                return True
        return False

    def _known(self) -> list[_Router]:
        for address in self._addresses:
            if address not in self._routers:
                self._routers[address] = _Router(self._access.async_channel(address))
                self._tasks.add(task := asyncio.create_task(self._watch(address)))
                task.add_done_callback(self._tasks.discard)
        return list(self._routers.values())

    async def _follow(self) -> None:
        while True:
            self._known()
            await asyncio.sleep(_POLL_SECONDS / 4)

    async def _watch(self, address: str) -> None:
        """A router is kept while it answers, listed or not: only the head may have lost sight of it."""
        router = self._routers[address]
        try:
            await router.check()
            while address in self._addresses or router.state != _SILENT or router.calls:
                await asyncio.sleep(_POLL_SECONDS)
                await router.check()
        finally:
            del self._routers[address]
            self._model = None  # those that replace it may have other settings
            await router.channel.close(2 * HEALTH_SECONDS)  # without grace, it would cancel whoever awaits a check

    async def _try_each[T](self, attempt: Callable[[InferenceStub], Awaitable[T]], cleanup: ExitStack) -> T:
        """A call counts as open until `cleanup`. Connecting to a lost host takes long, so silent routers come last."""
        error: TercetError = UnavailableError("No router has joined the cluster. Start one with `tercet router`.")
        known = self._known()
        turn = next(self._turns) % max(len(known), 1)
        routers = sorted(known[turn:] + known[:turn], key=lambda router: (-router.state, router.calls))
        for router in routers:
            if router.state == _SILENT and isinstance(error, OverloadedError):
                break
            with ExitStack() as open_call:
                router.calls += 1
                open_call.callback(router.hang_up)
                try:
                    answer = await attempt(router.stub)
                except grpc.aio.UsageError:  # it left the cluster while an earlier one was tried
                    continue
                except grpc.RpcError as failure:
                    error = error_of(failure)
                    if not isinstance(error, UnavailableError | OverloadedError):
                        break
                else:
                    cleanup.push(open_call.pop_all())
                    return answer
        raise error


async def _read(first: pb.GenerateResponse, rest: Stream) -> Stream:
    try:
        yield first
        async for response in rest:
            yield response
    except grpc.RpcError as failure:
        raise error_of(failure) from None
