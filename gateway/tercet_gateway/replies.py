"""The parts that chat and completion replies share. This code runs for every streamed token."""

import time
from collections.abc import Iterable

import orjson
from google.protobuf.message import Message

from tercet_gateway.exchange import Body, Exchange, wants_running_usage
from tercet_gateway.parsing import Json
from tercet_gateway.rpc import FINISH_REASONS
from tercet_proto import inference_pb2 as pb


def envelope(kind: str, reply_id: str, exchange: Exchange) -> Json:
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": exchange.model}


class Chunks:
    """Writes the events of one stream. What they all repeat is serialised once."""

    def __init__(self, head: Json, body: Body) -> None:
        self._with_usage = body.get("stream_options", {}).get("include_usage")
        self._running = wants_running_usage(body)
        self._head = b"data: " + orjson.dumps(head)[:-1]
        self._start = self._head + (b',"usage":null,"choices":[' if self._with_usage else b',"choices":[')

    def choice(self, choice: Json, source: pb.GenerateResponse, more: Json | None = None) -> bytes:
        """`more` holds fields of the chunk itself."""
        if self._running:
            prompt, completion = source.usage.prompt_tokens, source.usage.completion_tokens
            usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
            more = {"usage": usage, **(more or {})}
        if more:
            fields = ({"usage": None} if self._with_usage else {}) | more | {"choices": [choice]}
            return b"%b,%b\n\n" % (self._head, orjson.dumps(fields)[1:])
        return b"%b%b]}\n\n" % (self._start, orjson.dumps(choice))

    def end(self, usages: Iterable[pb.Usage], more: Json) -> bytes:
        fields = ({"usage": usage_of(usages)} if self._with_usage else {}) | more
        last = b'%b,"choices":[],%b\n\n' % (self._head, orjson.dumps(fields)[1:]) if fields else b""
        return last + b"data: [DONE]\n\n"


class Extras:
    """What a request wants to be told about its tokens."""

    def __init__(self, body: Body) -> None:
        self.with_tokens = body.get("return_token_ids", False) or not body.get("detokenize", True)
        self.as_ids = body.get("return_tokens_as_token_ids", False)
        self._stop_tokens = body.get("stop_token_ids", ())

    def finish(self, choice: Json, piece: pb.Choice) -> Json:
        """Adds the fields that every kind of choice has."""
        reason = choice["finish_reason"] = FINISH_REASONS[piece.finish_reason]
        if reason:
            stop_token = next((token for token in piece.tokens[-1:] if token in self._stop_tokens), None)
            choice["stop_reason"] = None if reason == "length" else piece.stop_string or stop_token
            if piece.HasField("score"):
                choice["score"] = piece.score
        if self.with_tokens:
            choice["token_ids"] = piece.tokens[:]
        return choice


def fields_of(message: Message) -> Json:
    """Of a message of scalars, the unset ones included."""
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}


def timings_of(response: pb.GenerateResponse) -> Json:
    return {"timings": [fields_of(timing) for timing in response.timings]} if response.timings else {}


def usage_of(usages: Iterable[pb.Usage]) -> Json:
    counts = [(u.prompt_tokens, u.completion_tokens, u.cached_tokens, u.reasoning_tokens) for u in usages]
    prompt, completion, cached, reasoning = map(sum, zip(*counts, strict=True))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def logprob_of(entry: pb.Logprob) -> float:
    """JSON has no infinity; this floor is OpenAI's."""
    return max(entry.logprob, -9999.0)


def id_label(entry: pb.Logprob) -> str:
    return f"token_id:{entry.token}"


def token_logprobs(entries: Iterable[pb.Logprob], as_ids: bool = False) -> list[Json]:
    """In the form of chat and Responses."""

    def describe(entry: pb.Logprob) -> Json:
        token = id_label(entry) if as_ids else entry.piece.decode(errors="replace")
        return {"token": token, "logprob": logprob_of(entry), "bytes": list(entry.piece)}

    return [describe(entry) | {"top_logprobs": [describe(other) for other in entry.top]} for entry in entries]


def prompt_logprobs(entries: Iterable[pb.Logprob]) -> list[Json | None]:
    """In vLLM's form. A token outside the alternatives has no rank."""

    def describe(entry: pb.Logprob, rank: int | None) -> Json:
        return {"logprob": logprob_of(entry), "rank": rank, "decoded_token": entry.piece.decode(errors="replace")}

    return [
        {str(entry.token): describe(entry, None)}
        | {str(other.token): describe(other, rank) for rank, other in enumerate(entry.top, 1)}
        if entry.HasField("logprob")
        else None
        for entry in entries
    ]
