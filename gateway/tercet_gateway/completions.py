"""POST /v1/completions. Each prompt of a batch is a request of its own to a router."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal, Required

from tercet_common.settings import Settings
from tercet_gateway import replies
from tercet_gateway.exchange import Body, Events, Exchange
from tercet_gateway.parsing import Checker, Count, Json, Many, TokenId, refusal
from tercet_gateway.routers import Stream
from tercet_gateway.tasks import gather
from tercet_proto import inference_pb2 as pb

MAX_PROMPTS = 1024
DEFAULT_MAX_TOKENS = 16

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionBody(Body, total=False):
    prompt: Required[str | Many[TokenId] | Many[str] | Many[Many[TokenId]]]
    echo: bool
    logprobs: Count
    return_timings: bool
    suffix: Literal[""]


_check = Checker(CompletionBody)


async def completion(fields: Json, exchange: Exchange) -> Json | Events:
    body = _check(fields)
    shared = await exchange.request(body)
    if "max_tokens" not in body and not (await exchange.routers.model()).encoder_decoder:
        shared.max_tokens = max(DEFAULT_MAX_TOKENS, body.get("min_tokens", 0))
    shared.echo = body.get("echo", False) or replies.Extras(body).with_tokens
    if "logprobs" in body:
        shared.logprobs = body["logprobs"]
        if body.get("echo") and "prompt_logprobs" not in body:
            shared.prompt_logprobs = body["logprobs"]
            exchange.field_names["prompt_logprobs"] = "logprobs"
    shared.timings = body.get("return_timings", False)
    requests = _requests(shared, body["prompt"], exchange.settings)
    if shared.timings and len(requests) > 1:
        raise refusal("return_timings", "needs a single prompt.")
    writers = [_Writer(body, number * body.get("n", 1)) for number in range(len(requests))]
    head = replies.envelope("text_completion", f"cmpl-{shared.request_id}", exchange)

    if body.get("stream"):
        streams = await gather(exchange.stream(request) for request in requests)
        chunks = replies.Chunks(head, body)
        ended: list[pb.Usage] = []
        events = [w.events(stream, chunks, ended, len(writers)) for w, stream in zip(writers, streams, strict=True)]
        return events[0] if len(events) == 1 else _merge(events, exchange)

    responses = await gather(exchange.generate(request) for request in requests)
    head["choices"] = [choice for writer, whole in zip(writers, responses, strict=True) for choice in writer.add(whole)]
    return (
        head | {"usage": replies.usage_of(response.usage for response in responses)} | replies.timings_of(responses[0])
    )


def _requests(shared: pb.GenerateRequest, given: Any, settings: Settings) -> list[pb.GenerateRequest]:
    prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    if len(prompts) > (limit := min(MAX_PROMPTS, settings.max_requests)):
        raise refusal("prompt", f"a request may have at most {limit} prompts.")
    if len(prompts) * shared.ByteSize() > settings.max_request_bytes:
        raise refusal("prompt", "with a copy of the other fields each, these prompts are past --max-request-bytes.")
    requests = []
    for prompt in prompts:
        if isinstance(prompt, str):
            requests.append(pb.GenerateRequest(prompt=prompt))
        else:
            requests.append(pb.GenerateRequest(prompt_tokens=pb.TokenIds(ids=prompt)))
        requests[-1].MergeFrom(shared)
    return requests


class _Writer:
    """Turns the responses to one prompt, whole or in pieces, into choices."""

    def __init__(self, body: CompletionBody, first_index: int) -> None:
        self._body = body
        self._first_index = first_index
        self._extras = replies.Extras(body)
        self._spelling = replies.id_label if self._extras.as_ids else _spelling
        self._with_logprobs = "logprobs" in body
        self._with_prompt = body.get("echo") or self._extras.with_tokens or "prompt_logprobs" in body
        self._prompt = pb.GenerateResponse()
        self._begun: set[int] = set()
        self._offsets: Counter[int] = Counter()

    async def events(self, stream: Stream, chunks: replies.Chunks, ended: list[pb.Usage], prompts: int) -> Events:
        """The last of the prompts to end closes the reply."""
        async for response in stream:
            if choices := self.add(response):
                yield b"".join([chunks.choice(choice, response) for choice in choices])
        ended.append(response.usage)
        if len(ended) == prompts:
            yield chunks.end(ended, replies.timings_of(response))

    def add(self, response: pb.GenerateResponse) -> list[Json]:
        if self._with_prompt and not self._begun:
            self._prompt.MergeFrom(response)
        choices = []
        for piece in response.choices:
            index = self._first_index + piece.index
            choice: Json = {"index": index, "text": piece.text, "logprobs": None}
            echoed = self._begin(choice) if self._with_prompt and index not in self._begun else ()
            if self._with_logprobs:
                choice["logprobs"] = self._logprobs(index, echoed, piece.logprobs)
            self._extras.finish(choice, piece)
            if choice["text"] or choice["finish_reason"] or self._with_logprobs or self._with_prompt:
                choices.append(choice)
        return choices

    def _begin(self, choice: Json) -> Sequence[pb.Logprob]:
        """Adds what was asked about the prompt to a choice's first piece. Returns the tokens that it echoes."""
        self._begun.add(choice["index"])
        if self._extras.with_tokens:
            choice["prompt_token_ids"] = self._prompt.prompt_tokens[:]
        if "prompt_logprobs" in self._body:
            choice["prompt_logprobs"] = replies.prompt_logprobs(self._prompt.prompt_logprobs)
        if not self._body.get("echo"):
            return ()
        choice["text"] = self._prompt.prompt_text + choice["text"]
        return self._prompt.prompt_logprobs

    def _logprobs(self, index: int, echoed: Sequence[pb.Logprob], chosen: Sequence[pb.Logprob]) -> Json:
        entries, offsets = [*echoed, *chosen], _prompt_offsets(self._prompt.prompt_text, echoed) if echoed else []
        if echoed:
            self._offsets[index] = len(self._prompt.prompt_text)
        for entry in chosen:
            offsets.append(self._offsets[index])
            self._offsets[index] += _characters(entry.piece)
        return {
            "tokens": [self._spelling(entry) for entry in entries],
            "token_logprobs": [replies.logprob_of(entry) if entry.HasField("logprob") else None for entry in entries],
            "top_logprobs": [self._alternatives(entry) if entry.HasField("logprob") else None for entry in entries],
            "text_offset": offsets,
        }

    def _alternatives(self, entry: pb.Logprob) -> dict[str, float]:
        """As at OpenAI, the token itself is always listed. Of two tokens with one spelling, the likelier is."""
        alternatives: dict[str, float] = {}
        for each in *entry.top, entry:
            alternatives.setdefault(self._spelling(each), replies.logprob_of(each))
        return alternatives


def _prompt_offsets(text: str, entries: Sequence[pb.Logprob]) -> list[int]:
    """A start token, or a space that the tokenizer added, is not in the text and takes no room."""
    data, place, offsets = text.encode(), 0, [0]
    for entry in entries:
        found = next(
            each for each in (entry.piece, entry.piece.removeprefix(b" "), b"") if data.startswith(each, place)
        )
        place += len(found)
        offsets.append(offsets[-1] + _characters(found))
    return offsets[:-1]


def _characters(piece: bytes) -> int:
    return len(piece.translate(None, _CONTINUATION_BYTES))


def _spelling(entry: pb.Logprob) -> str:
    try:
        return entry.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.piece)


async def _merge(sources: list[Events], exchange: Exchange) -> Events:
    queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(len(sources))

    async def forward(source: AsyncIterator[bytes]) -> None:
        try:
            async for event in source:
                await queue.put(event)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    for source in sources:
        exchange.cleanup.callback(asyncio.create_task(forward(source)).cancel)
    for _ in sources:
        while (item := await queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
