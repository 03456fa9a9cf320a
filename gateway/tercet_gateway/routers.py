"""The routers behind one gateway. Calls take turns among them, and pass over one that cannot take the request."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet_common.errors import OverloadedError, UnavailableError
from tercet_gateway.rpc import Access, error_of
from tercet_proto import inference_pb2 as pb
from tercet_proto.inference_pb2_grpc import InferenceStub

T = TypeVar("T")
Stream = AsyncIterator[pb.GenerateResponse]

HEALTH_SECONDS = 2


class Routers:
    def __init__(self, addresses: Sequence[str], access: Access) -> None:
        self._channels = [access.async_channel(address) for address in addresses]
        self._stubs = [InferenceStub(channel) for channel in self._channels]
        self._metadata = access.metadata
        self._turns = itertools.cycle(range(len(addresses)))
        self._model: pb.Model | None = None

    async def aclose(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def call(self, method: str, request: Message, timeout: float | None = None) -> Any:
        """A unary call. Cancelling the task cancels it."""
        return await self._try_each(
            lambda stub: getattr(stub, method)(request, metadata=self._metadata, timeout=timeout)
        )

    async def stream(self, request: pb.GenerateRequest, timeout: float | None, cleanup: ExitStack) -> Stream:
        """Returns once the request is accepted. `cleanup` cancels it."""

        async def start(stub: InferenceStub) -> Any:
            call = stub.GenerateStream(request, metadata=self._metadata, timeout=timeout)
            cleanup.callback(call.cancel)
            return await call.read(), call

        return _read(*await self._try_each(start))

    async def model(self) -> pb.Model:
        if self._model is None:
            self._model = await self.call("GetModel", pb.GetModelRequest())
        return self._model

    async def ready(self) -> bool:
        request = health_pb2.HealthCheckRequest(service="tercet.v1.Inference")
        checks = [health_pb2_grpc.HealthStub(each).Check(request, timeout=HEALTH_SECONDS) for each in self._channels]
        serving = health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)
        return serving in await asyncio.gather(*checks, return_exceptions=True)

    async def _try_each(self, attempt: Callable[[InferenceStub], Awaitable[T]]) -> T:
        turn = next(self._turns)
        for stub in self._stubs[turn:] + self._stubs[:turn]:
            try:
                return await attempt(stub)
            except grpc.RpcError as failure:
                error = error_of(failure)
                if not isinstance(error, UnavailableError | OverloadedError):
                    break
        raise error


async def _read(first: pb.GenerateResponse, call: Any) -> Stream:
    try:
        yield first
        while (response := await call.read()) is not grpc.aio.EOF:
            yield response
    except grpc.RpcError as failure:
        raise error_of(failure) from None
