"""Python clients of the gRPC API. They raise the errors of `tercet.errors`."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, Unpack

import grpc
from pydantic import BaseModel
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from typing_extensions import TypeVar

from tercet.calls import Files, Messages, Pictures, ShowOptions, TalkOptions, TextOptions, chat_request, text_request
from tercet.replies import Reply
from tercet_common import traces
from tercet_common.errors import InvalidRequestError
from tercet_common.settings import Settings
from tercet_gateway.parsing import Json
from tercet_gateway.rpc import Access, error_of
from tercet_gateway.tasks import gather
from tercet_proto import inference_pb2 as pb
from tercet_proto.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
CONCURRENCY = 64

T = TypeVar("T", bound=BaseModel, default=Any)
Prompt = str | Sequence[int]


class _Connection:
    _channel: Any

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
        access = Access(api_key or os.environ.get("TERCET_API_KEY"), tls, tls_name)
        self.address = address
        self._metadata = access.metadata
        self._channel = self._connect(access)
        self._stub = InferenceStub(self._channel)

    @classmethod
    def of(cls, settings: Settings, address: str) -> Self:
        """A client of the server that has these settings."""
        access = Access.of(settings)
        return cls(address, api_key=access.api_key, tls=access.tls, tls_name=access.tls_name)

    def _connect(self, access: Access) -> Any:
        raise NotImplementedError

    def _call(self, method: Any, request: Any, timeout: float | None = None) -> Any:
        return method(request, metadata=self._metadata + traces.onward(), timeout=timeout)

    @contextmanager
    def _streaming(self, request: pb.GenerateRequest, options: TextOptions) -> Iterator[Any]:
        call = self._call(self._stub.GenerateStream, request, options.get("timeout"))
        with _errors(), ExitStack() as cleanup:
            cleanup.callback(call.cancel)
            yield call


class Client(_Connection):
    """Greedy unless given a temperature. One client may be shared between threads."""

    def _connect(self, access: Access) -> grpc.Channel:
        return access.channel(self.address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def chat(
        self, messages: Messages, *, schema: type[T] | Json | None = None, **options: Unpack[ShowOptions]
    ) -> Reply[T]:
        """Answers a user's message, or a conversation. `images` and `videos` go with the last message."""
        return self._whole(chat_request(messages, schema, options), schema, options)

    def complete(
        self, prompt: Prompt, *, schema: type[T] | Json | None = None, **options: Unpack[TextOptions]
    ) -> Reply[T]:
        """Continues a text or token ids, without the chat template."""
        return self._whole(text_request(prompt, schema, options), schema, options)

    def chat_stream(
        self, messages: Messages, *, schema: type[T] | Json | None = None, **options: Unpack[ShowOptions]
    ) -> Generator[Reply[T], None, None]:
        """The answer in pieces; the last has the usage. Closing the generator cancels the request."""
        return self._pieces(chat_request(messages, schema, options), options)

    def complete_stream(
        self, prompt: Prompt, *, schema: type[T] | Json | None = None, **options: Unpack[TextOptions]
    ) -> Generator[Reply[T], None, None]:
        return self._pieces(text_request(prompt, schema, options), options)

    def batch(
        self,
        conversations: Sequence[Messages],
        *,
        images: Sequence[Pictures] | None = None,
        videos: Sequence[Files] | None = None,
        schema: type[T] | Json | None = None,
        concurrency: int = CONCURRENCY,
        progress: bool = True,
        **options: Unpack[TalkOptions],
    ) -> list[Reply[T]]:
        """`chat` for each conversation, with its `images` and `videos`, in order. A failure cancels the rest."""
        items = _batch_items(conversations, images, videos, concurrency, options)
        free, failed = threading.Semaphore(concurrency), threading.Event()
        calls: list[grpc.Future] = []
        with progress_bar(len(items), progress) as advance, ExitStack() as cleanup:

            def done(call: grpc.Future) -> None:
                if call.cancelled() or call.exception():
                    failed.set()
                advance()
                free.release()

            for number in range(len(items) + concurrency):  # The turns past the last item wait for those in flight.
                free.acquire()
                if failed.is_set():
                    break
                if number < len(items):
                    with _noting(number):
                        request = chat_request(conversations[number], schema, items[number])
                    calls.append(self._call(self._stub.Generate.future, request, options.get("timeout")))
                    calls[-1].add_done_callback(done)
                    cleanup.callback(calls[-1].cancel)
            replies = []
            for number, call in enumerate(calls):
                with _noting(number), _errors():
                    if call.done():
                        replies.append(Reply.of(call.result(), schema))
            return replies

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._unary(
            self._stub.Tokenize, pb.TokenizeRequest(prompt=text, add_special_tokens=add_special_tokens)
        ).ids[:]

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._unary(self._stub.Detokenize, pb.TokenIds(ids=tokens)).text

    def model(self) -> pb.Model:
        return self._unary(self._stub.GetModel, pb.GetModelRequest())

    def workers(self) -> Sequence[pb.WorkerStatus]:
        return self._unary(self._stub.GetCluster, pb.GetClusterRequest()).workers

    def _unary(self, method: Any, request: Any, timeout: float | None = None) -> Any:
        with _errors():
            return self._call(method, request, timeout)

    def _whole(self, request: pb.GenerateRequest, schema: Any, options: TextOptions) -> Reply[Any]:
        return Reply.of(self._unary(self._stub.Generate, request, options.get("timeout")), schema)

    def _pieces(self, request: pb.GenerateRequest, options: TextOptions) -> Generator[Reply[Any], None, None]:
        with self._streaming(request, options) as call:
            yield from (Reply.of(response, None) for response in call if _has_news(response))


class AsyncClient(_Connection):
    """`Client` for asyncio. Make it inside the event loop that uses it."""

    def _connect(self, access: Access) -> grpc.aio.Channel:
        return access.async_channel(self.address)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def chat(
        self, messages: Messages, *, schema: type[T] | Json | None = None, **options: Unpack[ShowOptions]
    ) -> Reply[T]:
        return await self._whole(await _chat_request(messages, schema, options), schema, options)

    async def complete(
        self, prompt: Prompt, *, schema: type[T] | Json | None = None, **options: Unpack[TextOptions]
    ) -> Reply[T]:
        return await self._whole(text_request(prompt, schema, options), schema, options)

    async def chat_stream(
        self, messages: Messages, *, schema: type[T] | Json | None = None, **options: Unpack[ShowOptions]
    ) -> AsyncGenerator[Reply[T], None]:
        with self._streaming(await _chat_request(messages, schema, options), options) as call:
            async for response in call:
                if _has_news(response):
                    yield Reply.of(response, None)

    async def complete_stream(
        self, prompt: Prompt, *, schema: type[T] | Json | None = None, **options: Unpack[TextOptions]
    ) -> AsyncGenerator[Reply[T], None]:
        with self._streaming(text_request(prompt, schema, options), options) as call:
            async for response in call:
                if _has_news(response):
                    yield Reply.of(response, None)

    async def batch(
        self,
        conversations: Sequence[Messages],
        *,
        images: Sequence[Pictures] | None = None,
        videos: Sequence[Files] | None = None,
        schema: type[T] | Json | None = None,
        concurrency: int = CONCURRENCY,
        progress: bool = True,
        **options: Unpack[TalkOptions],
    ) -> list[Reply[T]]:
        items = _batch_items(conversations, images, videos, concurrency, options)
        free = asyncio.Semaphore(concurrency)
        with progress_bar(len(items), progress) as advance:

            async def answer(number: int) -> Reply[T]:
                async with free:
                    with _noting(number):
                        reply = await self.chat(conversations[number], schema=schema, **items[number])
                advance()
                return reply

            return await gather(map(answer, range(len(items))))

    async def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        request = pb.TokenizeRequest(prompt=text, add_special_tokens=add_special_tokens)
        return (await self._unary(self._stub.Tokenize, request)).ids[:]

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return (await self._unary(self._stub.Detokenize, pb.TokenIds(ids=tokens))).text

    async def model(self) -> pb.Model:
        return await self._unary(self._stub.GetModel, pb.GetModelRequest())

    async def workers(self) -> Sequence[pb.WorkerStatus]:
        return (await self._unary(self._stub.GetCluster, pb.GetClusterRequest())).workers

    async def _unary(self, method: Any, request: Any, timeout: float | None = None) -> Any:
        with _errors():
            return await self._call(method, request, timeout)

    async def _whole(self, request: pb.GenerateRequest, schema: Any, options: TextOptions) -> Reply[Any]:
        return Reply.of(await self._unary(self._stub.Generate, request, options.get("timeout")), schema)


@contextmanager
def progress_bar(total: int, shown: bool = True, done: int = 0) -> Iterator[Callable[[], None]]:
    """Gives a function to call for each finished request."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not shown) as bar:
        task = bar.add_task("Requests", total=total, completed=done)
        yield lambda: bar.advance(task)


async def _chat_request(messages: Messages, schema: Any, options: ShowOptions) -> pb.GenerateRequest:
    """Reading and encoding files would stall the event loop."""
    if isinstance(messages, str) and not options.keys() & {"images", "videos"}:
        return chat_request(messages, schema, options)
    return await asyncio.to_thread(chat_request, messages, schema, options)


def _batch_items(
    conversations: Sequence[Messages],
    images: Sequence[Pictures] | None,
    videos: Sequence[Files] | None,
    concurrency: int,
    options: TalkOptions,
) -> list[ShowOptions]:
    """The options of each conversation."""
    if isinstance(conversations, str) or concurrency < 1:
        raise ValueError("batch takes a list of conversations, and a concurrency of 1 or more.")
    items: list[Any] = [dict(options) for _ in conversations]
    for name, entries in (("images", images), ("videos", videos)):
        if entries is not None and (isinstance(entries, str) or len(entries) != len(items)):
            raise ValueError(f"{name} needs one entry for each conversation.")
        for item, entry in zip(items, entries or (), strict=False):
            item[name] = entry
    return items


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
