"""From the Python client's arguments to a GenerateRequest."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Required, get_origin

from PIL import Image
from pydantic import BaseModel, PydanticUserError, TypeAdapter

from tercet.files import Pictures, Videos, file_bytes, is_file, picture_bytes, several
from tercet.files import Video as Video
from tercet_gateway.data_urls import is_data_url
from tercet_gateway.formats import Formats, grammar_of
from tercet_gateway.messages import ChatBuilder, ChatOptions, Detail, Message, ToolOptions
from tercet_gateway.options import Options, beams_of, request_of
from tercet_gateway.parsing import Checker, Count, Json, Many, TokenId, refusal
from tercet_proto import inference_pb2 as pb

Messages = str | Sequence[Mapping[str, Any]]
"""A user's message, or a conversation in OpenAI's form."""

Schema = type | Json | None
"""A JSON schema, or a type that pydantic can validate."""


class TextOptions(Options, Formats, total=False):
    beams: Count
    regex: str
    choices: Many[str]
    logprobs: Count
    request_id: str
    timings: bool


class TalkOptions(TextOptions, ChatOptions, ToolOptions, total=False):
    detail: Detail


class ShowOptions(TalkOptions, total=False):
    images: Pictures
    videos: Videos


class _TextCall(TextOptions):
    prompt: str | Many[TokenId]


class _TalkCall(TalkOptions, total=False):
    messages: Required[Many[Message]]


_check_text = Checker(_TextCall)
_check_talk = Checker(_TalkCall)


def text_request(prompt: str | Sequence[int], schema: Schema, options: TextOptions) -> pb.GenerateRequest:
    call = _check_text({**options, "prompt": prompt})
    request = _request(schema, call)
    if isinstance(call["prompt"], str):
        request.prompt = call["prompt"]
    else:
        request.prompt_tokens.CopyFrom(pb.TokenIds(ids=call["prompt"]))
    return request


def chat_request(messages: Messages, schema: Schema, options: ShowOptions) -> pb.GenerateRequest:
    if isinstance(messages, Mapping) or not isinstance(messages, Iterable):
        raise refusal("messages", f"give a string or a list of messages, not {type(messages).__name__}.")
    conversation = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    rest: dict[str, Any] = dict(options)
    shown: list[bytes | Video] = [picture_bytes(image, "images") for image in several(rest.pop("images", None))]
    shown += [video if isinstance(video, Video) else Video(video) for video in several(rest.pop("videos", None))]
    if shown:
        conversation = _with_files(conversation, shown)
    files: list[bytes] = []
    conversation = [_plain(message, files, options.get("detail")) for message in conversation]
    call = _check_talk({**rest, "messages": conversation})
    request = _request(schema, call)
    chat = ChatBuilder(request.chat, call)
    chat.add_messages(call["messages"])
    chat.add_tools(call)
    for image, data in zip(chat.images, files, strict=True):
        image.data = data
    return request


def _request(schema: Schema, options: TextOptions) -> pb.GenerateRequest:
    request = request_of(options)
    request.MergeFrom(pb.GenerateRequest(logprobs=options.get("logprobs"), request_id=options.get("request_id")))
    request.timings = options.get("timings", False)
    if "beams" in options:
        request.beams.CopyFrom(beams_of(options, options["beams"]))
    elif beam_only := options.keys() & {"length_penalty", "early_stopping"}:
        raise refusal(min(beam_only), "needs beams.")

    grammars = dict([asked]) if (asked := grammar_of(options)) else {}
    shorthands = {"json": _json_schema(schema), "regex": options.get("regex"), "choice": options.get("choices")}
    for name, (kind, value) in zip(("schema", "regex", "choices"), shorthands.items(), strict=True):
        if asked := grammar_of({"structured_outputs": {kind: value}}):
            grammars[name] = asked[1]
    if len(grammars) > 1:
        raise refusal(", ".join(grammars), "give one constraint.")
    for grammar in grammars.values():
        request.grammar.CopyFrom(grammar)
    return request


def snapshot(given: Any, name: str = "messages") -> Any:
    """An argument as it is now, for a request that is made later. Open files are read; paths and URLs can wait."""
    if isinstance(given, str | int | bytes):
        return given
    if isinstance(given, dict):
        return {key: snapshot(value, name) for key, value in given.items()}
    if isinstance(given, list | tuple | deque):
        return [snapshot(value, name) for value in given]
    if isinstance(given, Video):
        return Video(snapshot(given.source, name))
    is_open = hasattr(given, "read") and not is_type(given)
    return file_bytes(given, name) if is_open or isinstance(given, bytearray | memoryview) else given


def is_type(schema: object) -> bool:
    return isinstance(schema, type) or get_origin(schema) is not None


def _json_schema(schema: Any) -> Json | str | None:
    if isinstance(schema, Mapping | str | None):
        return dict(schema) if isinstance(schema, Mapping) else schema
    if not is_type(schema):
        raise refusal("schema", f"give a JSON schema or a type, not an instance of {type(schema).__name__}.")
    try:
        is_model = get_origin(schema) is None and issubclass(schema, BaseModel)
        return schema.model_json_schema() if is_model else TypeAdapter(schema).json_schema()
    except PydanticUserError as error:
        raise refusal("schema", f"pydantic has no JSON schema for {schema}. {error.message.splitlines()[0]}") from None


def _with_files(conversation: list[Any], files: list[bytes | Video]) -> list[Any]:
    """Puts them before the text of the last message."""
    if not conversation or not isinstance(conversation[-1], Mapping):
        raise refusal("messages", "images and videos need a message to go with.")
    *earlier, last = conversation
    content = last.get("content") or []
    return [*earlier, {**last, "content": [*files, *([content] if isinstance(content, str) else content)]}]


def _plain(message: Any, files: list[bytes], detail: Detail | None) -> Any:
    """The message in OpenAI's form, with its images and videos moved to `files`."""
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple):
        return message
    parts = []
    for part in message["content"]:
        match part:
            case str():
                part = {"type": "text", "text": part}
            case _ if isinstance(part, Image.Image) or is_file(part):
                files.append(picture_bytes(part, "messages"))
                part = {"type": "image_url", "image_url": "", "detail": detail}
            case Video(source):
                files.append(file_bytes(source, "videos"))
                part = {"type": "video_url", "video_url": "", "detail": detail}
            case {"type": "image_url" | "input_image"}:
                files.append(_inline(part, "image"))
            case {"type": "video_url" | "input_video"}:
                files.append(_inline(part, "video"))
        parts.append(part)
    return {**message, "content": parts}


def _inline(part: Mapping[str, Any], kind: str) -> bytes:
    """Such a part may come from a program's own users, who must not reach its files or its network."""
    match part.get(f"{kind}_url"):
        case {"url": str(url)} | str(url):
            if is_data_url(url):
                return file_bytes(url, f"{kind}_url")
            raise refusal(f"{kind}_url", f"over gRPC this must be a data URL; pass other {kind}s as `{kind}s`.")
    raise refusal(f"{kind}_url", "needs a url.")
