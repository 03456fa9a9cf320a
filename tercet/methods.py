"""The Python clients' methods. Each says what to call, and leaves it to its client to wait or to await."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from google.protobuf.message import Message
from typing_extensions import TypeVar

from tercet.calls import Messages, ShowOptions, TalkOptions, TextOptions, chat_request, text_request
from tercet.files import Pictures, Videos, is_file
from tercet.replies import Reply
from tercet_common.errors import InvalidRequestError
from tercet_gateway.parsing import Json
from tercet_proto import inference_pb2 as pb
from tercet_proto.inference_pb2_grpc import InferenceStub

T = TypeVar("T", default=Any)


@dataclass(frozen=True)
class Call[R]:
    rpc: Any
    make: Callable[[], Message]
    read: Callable[[Any], R]
    timeout: float | None = None
    reads_files: bool = False
    """Whether making the request may stall an event loop."""

    def request(self) -> Message:
        try:
            return self.make()
        except UnicodeEncodeError as error:  # Python keeps a byte that it cannot decode as half a surrogate pair.
            near = ascii(error.object[max(error.start - 20, 0) : error.start + 1])
            raise InvalidRequestError(f"The text is not valid UTF-8, at the end of {near}.") from None


@dataclass(frozen=True)
class Batch[R]:
    calls: list[Call[R]]
    concurrency: int
    progress: bool


def chat(
    stub: InferenceStub, /, messages: Messages, *, schema: type[T] | Json | None = None, **options: Unpack[ShowOptions]
) -> Call[Reply[T]]:
    """Answers a user's message, or a conversation. `images` and `videos` go with the last message."""
    files = not isinstance(messages, str) or "images" in options or "videos" in options
    request = partial(chat_request, messages, schema, options)
    return Call(stub.Generate, request, partial(Reply.of, schema=schema), options.get("timeout"), files)


def complete(
    stub: InferenceStub,
    /,
    prompt: str | Sequence[int],
    *,
    schema: type[T] | Json | None = None,
    **options: Unpack[TextOptions],
) -> Call[Reply[T]]:
    """Continues a text or token ids, without the chat template."""
    request = partial(text_request, prompt, schema, options)
    return Call(stub.Generate, request, partial(Reply.of, schema=schema), options.get("timeout"))


def batch(
    stub: InferenceStub,
    /,
    conversations: Sequence[Messages],
    *,
    images: Sequence[Pictures] | None = None,
    videos: Sequence[Videos] | None = None,
    schema: type[T] | Json | None = None,
    concurrency: int = 64,
    progress: bool = True,
    **options: Unpack[TalkOptions],
) -> Batch[Reply[T]]:
    """`chat` for each conversation, with its `images` and `videos`, in order. A failure cancels the rest."""
    if isinstance(conversations, str) or concurrency < 1:
        raise ValueError("batch takes a list of conversations, and a concurrency of 1 or more.")
    items: list[Any] = [dict(options, messages=messages) for messages in conversations]
    for name, entries in (("images", images), ("videos", videos)):
        if entries is not None and (
            is_file(entries) or not isinstance(entries, Collection) or len(entries) != len(items)
        ):
            raise ValueError(f"{name} needs one entry for each conversation.")
        for item, entry in zip(items, entries or (), strict=False):
            item[name] = entry
    return Batch([chat(stub, schema=schema, **item) for item in items], concurrency, progress)


def tokenize(stub: InferenceStub, /, text: str, *, add_special_tokens: bool = True) -> Call[list[int]]:
    request = partial(pb.TokenizeRequest, prompt=text, add_special_tokens=add_special_tokens)
    return Call(stub.Tokenize, request, lambda response: response.ids[:])


def detokenize(stub: InferenceStub, /, tokens: Sequence[int]) -> Call[str]:
    return Call(stub.Detokenize, partial(pb.TokenIds, ids=tokens), lambda response: response.text)


def model(stub: InferenceStub, /) -> Call[pb.Model]:
    return Call(stub.GetModel, pb.GetModelRequest, lambda response: response)


def workers(stub: InferenceStub, /) -> Call[Sequence[pb.WorkerStatus]]:
    return Call(stub.GetCluster, pb.GetClusterRequest, lambda response: response.workers)
