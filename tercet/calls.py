"""From the Python client's arguments to a GenerateRequest."""

import io
import os
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Required

from PIL import Image, ImageOps
from pydantic import BaseModel

from tercet_gateway.formats import Formats, grammar_of
from tercet_gateway.messages import ChatBuilder, ChatOptions, Detail, Message, ToolOptions
from tercet_gateway.options import Options, beams_of, request_of
from tercet_gateway.parsing import Checker, Count, Json, Many, TokenId, refusal
from tercet_proto import inference_pb2 as pb

Picture = Image.Image | str | os.PathLike[str] | bytes
"""A PIL image, a path, a URL or the bytes of an image file."""

Pictures = Picture | Sequence[Picture]
File = str | os.PathLike[str] | bytes
Files = File | Sequence[File]

Messages = str | Sequence[Mapping[str, Any]]
"""A user's message, or a conversation in OpenAI's form."""

Schema = type[BaseModel] | Json | None

FETCH_SECONDS = 30
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


@dataclass(frozen=True)
class Video:
    """A video in a message's content: a path, a URL or the bytes of a file."""

    source: File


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
    videos: Files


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
    conversation = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    rest: dict[str, Any] = dict(options)
    images, videos = _several(rest.pop("images", None)), _several(rest.pop("videos", None))
    if images or videos:
        conversation = _with_files(conversation, [*map(picture_file, images), *map(Video, videos)])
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
    json_schema = schema.model_json_schema() if isinstance(schema, type) else schema
    shorthands = {"json": json_schema, "regex": options.get("regex"), "choice": options.get("choices")}
    for name, (kind, value) in zip(("schema", "regex", "choices"), shorthands.items(), strict=True):
        if asked := grammar_of({"structured_outputs": {kind: value}}):
            grammars[name] = asked[1]
    if len(grammars) > 1:
        raise refusal(", ".join(grammars), "give one constraint.")
    for grammar in grammars.values():
        request.grammar.CopyFrom(grammar)
    return request


def _several(given: Pictures | None) -> list[Any]:
    return [given] if isinstance(given, Image.Image | str | os.PathLike | bytes) else list(given or ())


def _with_files(conversation: list[Any], files: list[bytes | Video]) -> list[Any]:
    """Puts them before the text of the last message."""
    if not conversation:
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
            case Image.Image() | os.PathLike() | bytes():
                files.append(picture_file(part))
                part = {"type": "image_url", "image_url": "", "detail": detail}
            case Video(source):
                files.append(picture_file(source))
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
            if url.startswith("data:"):
                return picture_file(url)
            raise refusal(f"{kind}_url", f"over gRPC this must be a data URL; pass other {kind}s as `{kind}s`.")
    raise refusal(f"{kind}_url", "needs a url.")


def picture_file(picture: Picture) -> bytes:
    if isinstance(picture, bytes):
        return picture
    if isinstance(picture, Image.Image):
        upright, file = ImageOps.exif_transpose(picture), io.BytesIO()
        if upright.mode in _PNG_MODES:
            upright.save(file, "PNG", compress_level=1)
        else:
            upright.save(file, "TIFF", compression="tiff_adobe_deflate")
        return file.getvalue()
    if isinstance(picture, str) and picture.startswith(("data:", "http://", "https://")):
        with urllib.request.urlopen(picture, timeout=FETCH_SECONDS) as reply:
            return reply.read()
    return Path(picture).expanduser().read_bytes()
