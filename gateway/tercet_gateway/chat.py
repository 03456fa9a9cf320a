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
    echo: bool
    include_reasoning: bool
    return_prompt_text: bool
    return_timings: bool

    # These have no bearing on the answer, or none at this value.
    store: bool
    prediction: Json
    modalities: Many[Literal["text"]]
    verbosity: Literal["medium"]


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

    reply_id, writer = f"chatcmpl-{request.request_id}", _Writer(body, request.chat)
    request.echo, request.timings = writer.with_prompt, body.get("return_timings", False)
    if body.get("stream"):
        chunks = replies.Chunks(replies.envelope("chat.completion.chunk", reply_id, exchange), body)
        return writer.events(await exchange.stream(request), chunks)
    return replies.envelope("chat.completion", reply_id, exchange) | writer.whole(await exchange.generate(request))


class _Writer:
    def __init__(self, body: ChatBody, chat: pb.Chat) -> None:
        self._body = body
        self._extras = replies.Extras(body)
        self._with_reasoning = body.get("include_reasoning", True)
        self.with_prompt = self._extras.with_tokens or body.get("return_prompt_text", False)
        echoed = (message for message in chat.messages[-1:] if body.get("echo") and message.role == "assistant")
        self._echo = "".join(part.text for message in echoed for part in message.content)

    def whole(self, response: pb.GenerateResponse) -> Json:
        choices = [self._choice(choice) for choice in response.choices]
        return (
            {"choices": choices, "usage": replies.usage_of([response.usage])}
            | self._prompt(response)
            | replies.timings_of(response)
        )

    def _choice(self, choice: pb.Choice) -> Json:
        message: Json = {"role": "assistant", "content": self._echo + choice.text, "refusal": None}
        if choice.reasoning and self._with_reasoning:
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_call(call) for call in choice.tool_calls]
        logprobs = self._logprobs(choice) if self._body.get("logprobs") else None
        return self._extras.finish({"index": choice.index, "message": message, "logprobs": logprobs}, choice)

    async def events(self, stream: Stream, chunks: replies.Chunks) -> Events:
        begun: set[int] = set()
        extras, prompt = self._extras, {}
        async for response in stream:
            if self.with_prompt and response.prompt_tokens:
                prompt = self._prompt(response)
            events = b""
            for piece in response.choices:
                index = piece.index
                delta: Json = {"content": text} if (text := piece.text) else {}
                if (reasoning := piece.reasoning) and self._with_reasoning:
                    delta["reasoning"] = delta["reasoning_content"] = reasoning
                if piece.tool_calls:
                    delta["tool_calls"] = [{"index": call.index} | _call(call) for call in piece.tool_calls]
                logprobs = self._logprobs(piece) if piece.logprobs else None
                if not (delta or logprobs or extras.with_tokens or piece.finish_reason):
                    continue
                if index not in begun:
                    role = {"role": "assistant", "content": self._echo or (None if piece.tool_calls else "")}
                    first = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
                    events += chunks.choice(first, response, None if begun else prompt)
                    begun.add(index)
                choice = {"index": index, "delta": delta, "logprobs": logprobs}
                events += chunks.choice(extras.finish(choice, piece), response)
            if events:
                yield events
        yield chunks.end([response.usage], replies.timings_of(response))

    def _prompt(self, response: pb.GenerateResponse) -> Json:
        """What was asked about the prompt."""
        fields: Json = {}
        if self._extras.with_tokens:
            fields["prompt_token_ids"] = response.prompt_tokens[:]
        if self._body.get("return_prompt_text"):
            fields["prompt_text"] = response.prompt_text
        if "prompt_logprobs" in self._body:
            fields["prompt_logprobs"] = replies.prompt_logprobs(response.prompt_logprobs)
        return fields

    def _logprobs(self, choice: pb.Choice) -> Json:
        return {"content": replies.token_logprobs(choice.logprobs, self._extras.as_ids), "refusal": None}


def _call(call: pb.ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
