"""POST /v1/chat/completions"""

from typing import Literal, Required

from tercet_gateway import replies
from tercet_gateway.exchange import Body, Events, Exchange
from tercet_gateway.messages import ChatBuilder, ChatOptions, Message, ToolOptions
from tercet_gateway.parsing import Checker, Count, Json, Many, refusal
from tercet_gateway.routers import Stream
from tercet_proto import inference_pb2 as pb


class ChatBody(Body, ChatOptions, ToolOptions, total=False):
    messages: Required[Many[Message]]
    max_completion_tokens: Count
    logprobs: bool
    top_logprobs: Count

    # These have no bearing on the answer, or none at this value.
    store: bool
    prediction: Json
    modalities: Many[Literal["text"]]
    verbosity: Literal["medium"]
    echo: Literal[False]


_check = Checker(ChatBody)


async def chat_completion(fields: Json, exchange: Exchange) -> Json | Events:
    body = _check(fields)
    request = await exchange.request(body)
    if "max_completion_tokens" in body:
        request.max_tokens = body["max_completion_tokens"]
        exchange.field_names["max_tokens"] = "max_completion_tokens"
    if body.get("logprobs"):
        request.logprobs = body.get("top_logprobs", 0)
        exchange.field_names["logprobs"] = "top_logprobs"
    elif body.get("top_logprobs"):
        raise refusal("top_logprobs", "needs logprobs: true.")
    if body.get("stream") and "prompt_logprobs" in body:
        raise refusal("prompt_logprobs", "cannot be streamed.")
    chat = ChatBuilder(request.chat, body)
    chat.add_messages(body["messages"])
    chat.add_tools(body)
    await exchange.load_images(chat)

    reply_id = f"chatcmpl-{request.request_id}"
    with_tokens = body.get("return_token_ids", False)
    if body.get("stream"):
        chunks = replies.Chunks(replies.envelope("chat.completion.chunk", reply_id, exchange), body)
        return _events(await exchange.stream(request), chunks, with_tokens)

    request.echo = with_tokens
    response = await exchange.generate(request)
    reply = replies.envelope("chat.completion", reply_id, exchange)
    reply["choices"] = [_whole(choice, request.HasField("logprobs"), with_tokens) for choice in response.choices]
    reply["usage"] = replies.usage_of([response.usage])
    if with_tokens:
        reply["prompt_token_ids"] = response.prompt_tokens[:]
    if "prompt_logprobs" in body:
        reply["prompt_logprobs"] = replies.prompt_logprobs(response.prompt_logprobs)
    return reply


def _whole(choice: pb.Choice, with_logprobs: bool, with_tokens: bool) -> Json:
    message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.reasoning:
        message["reasoning"] = message["reasoning_content"] = choice.reasoning
    if choice.tool_calls:
        message["content"] = choice.text or None
        message["tool_calls"] = [_call(call) for call in choice.tool_calls]
    logprobs = _logprobs(choice) if with_logprobs else None
    return replies.finish({"index": choice.index, "message": message, "logprobs": logprobs}, choice, with_tokens)


async def _events(stream: Stream, chunks: replies.Chunks, with_tokens: bool) -> Events:
    begun: set[int] = set()
    async for response in stream:
        events = b""
        for piece in response.choices:
            index = piece.index
            delta: Json = {"content": text} if (text := piece.text) else {}
            if reasoning := piece.reasoning:
                delta["reasoning"] = delta["reasoning_content"] = reasoning
            if piece.tool_calls:
                delta["tool_calls"] = [{"index": call.index} | _call(call) for call in piece.tool_calls]
            logprobs = _logprobs(piece) if piece.logprobs else None
            if not (delta or logprobs or with_tokens or piece.finish_reason):
                continue
            if index not in begun:
                begun.add(index)
                role = {"role": "assistant", "content": None if piece.tool_calls else ""}
                events += chunks.choice({"index": index, "delta": role, "logprobs": None, "finish_reason": None})
            choice = {"index": index, "delta": delta, "logprobs": logprobs}
            events += chunks.choice(replies.finish(choice, piece, with_tokens))
        if events:
            yield events
    yield chunks.end([response.usage])


def _call(call: pb.ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(choice: pb.Choice) -> Json:
    return {"content": replies.token_logprobs(choice.logprobs), "refusal": None}
