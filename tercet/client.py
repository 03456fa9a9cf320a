"""Python clients of the gRPC API: two ways to run the calls of `methods`. They raise the errors of `tercet.errors`."""

import asyncio
import os
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Concatenate, Self

import grpc

from tercet import methods
from tercet.calls import snapshot
from tercet.methods import Batch, Call
from tercet.progress import progress_bar
from tercet_common import traces
from tercet_common.errors import InvalidRequestError
from tercet_common.settings import Settings
from tercet_gateway.rpc import Access, error_of, trusting
from tercet_gateway.tasks import gather
from tercet_proto import inference_pb2 as pb
from tercet_proto.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"


def _method[**P, Plan, R](
    plan: Callable[Concatenate[InferenceStub, P], Plan], run: Callable[[Any, Plan], R]
) -> Callable[Concatenate[Any, P], R]:
    """It has the arguments and the docstring of `plan`, and the result of `run`."""

    @wraps(plan)
    def method(client: "_Connection", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return run(client, client._plan(plan, *args, **kwargs))

    return method


class _Connection:
    _connect: ClassVar[Callable[[Access, str], Any]]

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
        tls_name: str | None = None,
    ) -> None:
        """`api_key` defaults to $TERCET_API_KEY. `tls` is True to trust the usual authorities, or a PEM file to trust;
        `tls_name` is the name in the server's certificate, if that is not the address's host."""
        if address.startswith(("http://", "https://")):
            raise InvalidRequestError(f"{address} is an HTTP address; give the gRPC one, such as {DEFAULT_ADDRESS}.")
        if tls == "":
            raise InvalidRequestError("tls is empty. Give True, False or a PEM file to trust.", "tls")
        if isinstance(tls, str | Path):
            trusting(tls := Path(tls).expanduser())  # gRPC would only say that no server answers
        access = Access(api_key or os.environ.get("TERCET_API_KEY"), tls, tls_name)
        self.address = address
        self._metadata = access.metadata
        self._channel = type(self)._connect(access, address)
        self._stub = InferenceStub(self._channel)

    @classmethod
    def of(cls, settings: Settings, address: str) -> Self:
        """A client of the server that has these settings."""
        access = Access.of(settings)
        return cls(address, api_key=access.api_key, tls=access.tls, tls_name=access.tls_name)

    def _plan[Plan](self, plan: Callable[..., Plan], /, *args: Any, **kwargs: Any) -> Plan:
        return plan(self._stub, *args, **kwargs)

    def _send(self, rpc: Any, request: Any, timeout: float | None) -> Any:
        return rpc(request, metadata=self._metadata + traces.onward(), timeout=timeout)

    @contextmanager
    def _streaming(self, request: Any, timeout: float | None) -> Iterator[Any]:
        responses = self._send(self._stub.GenerateStream, request, timeout)
        with _errors(), ExitStack() as cleanup:
            cleanup.callback(responses.cancel)
            yield responses


class Client(_Connection):
    """Greedy unless given a temperature. One client may be shared between threads.

    A stream gives the answer in pieces, the last with the usage. Closing its generator cancels the request.
    """

    _connect = Access.channel

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def _whole[R](self, call: Call[R]) -> R:
        with _errors():
            return call.read(self._send(call.rpc, call.request(), call.timeout))

    def _pieces[R](self, call: Call[R]) -> Generator[R, None, None]:
        request = call.request()  # now, since the caller may add to its messages before it reads a piece

        def pieces() -> Generator[R, None, None]:
            with self._streaming(request, call.timeout) as responses:
                yield from map(call.read, filter(_has_news, responses))

        return pieces()

    def _all[R](self, batch: Batch[R]) -> list[R]:
        unsent, replies = enumerate(batch.calls), dict[int, R]()
        running: dict[grpc.Future, int] = {}
        ended: queue.SimpleQueue[grpc.Future] = queue.SimpleQueue()
        with progress_bar(len(batch.calls), batch.progress) as advance, ExitStack() as cleanup:
            cleanup.callback(lambda: [future.cancel() for future in running])
            for _ in batch.calls:
                for number, call in islice(unsent, batch.concurrency - len(running)):
                    with _noting(number):
                        running[future := self._send(call.rpc.future, call.request(), call.timeout)] = number
                    future.add_done_callback(ended.put)
                number = running.pop(future := ended.get())
                with _noting(number), _errors():
                    replies[number] = batch.calls[number].read(future.result())
                advance()
        return [replies[number] for number in sorted(replies)]

    chat, chat_stream = _method(methods.chat, _whole), _method(methods.chat, _pieces)
    complete, complete_stream = _method(methods.complete, _whole), _method(methods.complete, _pieces)
    batch = _method(methods.batch, _all)
    tokenize, detokenize = _method(methods.tokenize, _whole), _method(methods.detokenize, _whole)
    model, workers = _method(methods.model, _whole), _method(methods.workers, _whole)


class AsyncClient(_Connection):
    """`Client` for asyncio. Make it inside the event loop that uses it."""

    _connect = Access.async_channel

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    def _plan[Plan](self, plan: Callable[..., Plan], /, *args: Any, **kwargs: Any) -> Plan:
        """The request is made once it is awaited, and by then the caller may have added to its messages."""
        return plan(self._stub, *map(snapshot, args), **{name: snapshot(value, name) for name, value in kwargs.items()})

    async def _whole[R](self, call: Call[R]) -> R:
        with _errors():
            return call.read(await self._send(call.rpc, await _request(call), call.timeout))

    async def _pieces[R](self, call: Call[R]) -> AsyncGenerator[R, None]:
        with self._streaming(await _request(call), call.timeout) as responses:
            async for response in responses:
                if _has_news(response):
                    yield call.read(response)

    async def _all[R](self, batch: Batch[R]) -> list[R]:
        free = asyncio.Semaphore(batch.concurrency)
        with progress_bar(len(batch.calls), batch.progress) as advance:

            async def answer(number: int, call: Call[R]) -> R:
                async with free:
                    with _noting(number):
                        reply = await self._whole(call)
                advance()
                return reply

            return await gather(answer(*each) for each in enumerate(batch.calls))

    chat, chat_stream = _method(methods.chat, _whole), _method(methods.chat, _pieces)
    complete, complete_stream = _method(methods.complete, _whole), _method(methods.complete, _pieces)
    batch = _method(methods.batch, _all)
    tokenize, detokenize = _method(methods.tokenize, _whole), _method(methods.detokenize, _whole)
    model, workers = _method(methods.model, _whole), _method(methods.workers, _whole)


async def _request[R](call: Call[R]) -> Any:
    return await asyncio.to_thread(call.request) if call.reads_files else call.request()


def _has_news(response: pb.GenerateResponse) -> bool:
    return bool(response.choices or response.prompt_logprobs) or response.HasField("usage")


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        raise error_of(failure) from None


@contextmanager
def _noting(number: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was item {number} of the batch.")
        raise
