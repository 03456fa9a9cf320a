"""POST /v1/responses: the reply side. A whole response is built as a streamed one is, without sending the events."""

import os
import time
from dataclasses import dataclass, field

import orjson

from tercet_common.errors import TercetError
from tercet_gateway.exchange import Events
from tercet_gateway.failures import ToldError
from tercet_gateway.parsing import Json
from tercet_gateway.replies import token_logprobs
from tercet_gateway.routers import Stream
from tercet_proto import inference_pb2 as pb

# What a response repeats of its request, with the defaults.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": False,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}
# For each type of item: how its id starts, and the name of its events.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


@dataclass
class _OpenItem:
    type: str
    fields: Json
    place: Json
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        part: Json = {"type": _KINDS[self.type][1], "text": "".join(self.texts)}
        return part | {"annotations": [], "logprobs": self.logprobs} if self.type == "message" else part


class ResponseWriter:
    def __init__(self, request_id: str, model: str, fields: Json, with_reasoning: bool) -> None:
        self._with_reasoning = with_reasoning
        self._response: Json = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        } | {name: default if fields.get(name) is None else fields[name] for name, default in _REPEATED.items()}
        self._item: _OpenItem | None = None
        self._unplaced_logprobs: list[Json] = []
        self._cut_off = False
        self._streaming = False
        self._pending: list[bytes] = []
        self._sequence = 0

    def whole(self, response: pb.GenerateResponse) -> Json:
        for choice in response.choices:
            self._add(choice)
        self._end(response.usage)
        return self._response

    async def events(self, stream: Stream) -> Events:
        self._streaming = True
        self._emit("created", {"response": self._response})
        self._emit("in_progress", {"response": self._response})
        try:
            async for response in stream:
                for piece in response.choices:
                    self._add(piece)
                if self._pending:
                    yield self._take()
            self._end(response.usage)
        except TercetError as error:
            self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
            self._emit("failed", {"response": self._response})
            yield self._take()
            raise ToldError(error) from None
        yield self._take()

    def _add(self, piece: pb.Choice) -> None:
        if piece.reasoning and self._with_reasoning:
            self._write(self._ensure("reasoning"), piece.reasoning)
        if piece.logprobs:
            self._unplaced_logprobs += token_logprobs(piece.logprobs)
        if piece.text:
            self._write(self._ensure("message"), piece.text)
        for call in piece.tool_calls:
            if call.id or self._item is None:
                self._open("function_call", {"call_id": call.id, "name": call.name, "arguments": ""})
            if call.arguments:
                self._write(self._ensure("function_call"), call.arguments)
        if piece.finish_reason:
            self._cut_off = piece.finish_reason == pb.LENGTH
            if piece.HasField("score"):
                self._response["score"] = piece.score

    def _ensure(self, kind: str) -> _OpenItem:
        if self._item and self._item.type == kind:
            return self._item
        return self._open(
            kind, {"role": "assistant", "content": []} if kind == "message" else {"summary": [], "content": []}
        )

    def _open(self, kind: str, fields: Json) -> _OpenItem:
        self._close("completed")
        index, item_id = len(self._response["output"]), f"{_KINDS[kind][0]}_{os.urandom(12).hex()}"
        fields = {"id": item_id, "type": kind, "status": "in_progress"} | fields
        item = self._item = _OpenItem(kind, fields, {"item_id": item_id, "output_index": index})
        self._emit("output_item.added", {"output_index": index, "item": fields})
        if kind != "function_call":
            item.place["content_index"] = 0
            self._emit("content_part.added", item.place | {"part": item.part()})
        return item

    def _write(self, item: _OpenItem, text: str) -> None:
        item.texts.append(text)
        event: Json = item.place | {"delta": text}
        if item.type == "message":
            event["logprobs"], self._unplaced_logprobs = self._unplaced_logprobs, []
            item.logprobs += event["logprobs"]
        self._emit(f"{_KINDS[item.type][1]}.delta", event)

    def _close(self, status: str) -> None:
        item, self._item = self._item, None
        if item is None:
            return
        text, done = "".join(item.texts), f"{_KINDS[item.type][1]}.done"
        if item.type == "function_call":
            item.fields["arguments"] = text
            self._emit(done, item.place | {"name": item.fields["name"], "arguments": text})
        else:
            if item.type == "message":
                item.logprobs += self._unplaced_logprobs
                self._unplaced_logprobs = []
            item.fields["content"] = [item.part()]
            self._emit(
                done, item.place | {"text": text} | ({"logprobs": item.logprobs} if item.type == "message" else {})
            )
            self._emit("content_part.done", item.place | {"part": item.part()})
        item.fields["status"] = status
        self._emit("output_item.done", {"output_index": item.place["output_index"], "item": item.fields})
        self._response["output"].append(item.fields)

    def _end(self, usage: pb.Usage) -> None:
        status = "incomplete" if self._cut_off else "completed"
        if self._item is None:
            self._ensure("message")
        self._close(status)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut_off else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        self._emit(status, {"response": self._response})

    def _emit(self, name: str, fields: Json) -> None:
        if self._streaming:
            event = {"type": f"response.{name}", "sequence_number": self._sequence} | fields
            self._pending.append(b"event: response.%b\ndata: %b\n\n" % (name.encode(), orjson.dumps(event)))
            self._sequence += 1

    def _take(self) -> bytes:
        events, self._pending = self._pending, []
        return b"".join(events)
