"""The parts that chat and completion replies share. This code runs for every streamed token."""

import time
from collections.abc import Iterable

import orjson

from tercet_gateway.exchange import Body, Exchange
from tercet_gateway.parsing import Json
from tercet_gateway.rpc import FINISH_REASONS
from tercet_proto import inference_pb2 as pb


def envelope(kind: str, reply_id: str, exchange: Exchange) -> Json:
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": exchange.model}


class Chunks:
    """Writes the events of one stream. What they all repeat is serialised once."""

    def __init__(self, head: Json, body: Body) -> None:
        self._with_usage = body.get("stream_options", {}).get("include_usage")
        self._head = b"data: " + orjson.dumps(head)[:-1]
        self._start = self._head + (b',"usage":null,"choices":[' if self._with_usage else b',"choices":[')

    def choice(self, choice: Json) -> bytes:
        return b"%b%b]}\n\n" % (self._start, orjson.dumps(choice))

    def end(self, usages: Iterable[pb.Usage]) -> bytes:
        if not self._with_usage:
            return b"data: [DONE]\n\n"
        return b'%b,"choices":[],"usage":%b}\n\ndata: [DONE]\n\n' % (self._head, orjson.dumps(usage_of(usages)))


def finish(choice: Json, piece: pb.Choice, with_tokens: bool) -> Json:
    """Adds the fields that every kind of choice has."""
    reason = choice["finish_reason"] = FINISH_REASONS[piece.finish_reason]
    if reason and piece.HasField("score"):
        choice["score"] = piece.score
    if with_tokens:
        choice["token_ids"] = piece.tokens[:]
    return choice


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


def token_logprobs(entries: Iterable[pb.Logprob]) -> list[Json]:
    """In the form of chat and Responses."""

    def describe(entry: pb.Logprob) -> Json:
        return {"token": entry.piece.decode(errors="replace"), "logprob": logprob_of(entry), "bytes": list(entry.piece)}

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
