"""POST /v1/responses, without stored state: the request side."""

from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict, cast

from pydantic import Discriminator, Tag

from tercet_gateway.exchange import Body, Events, Exchange
from tercet_gateway.formats import format_grammar
from tercet_gateway.messages import (
    AllowedTools,
    ChatBuilder,
    ChatOptions,
    Content,
    Function,
    Named,
    ToolOptions,
    add_call,
)
from tercet_gateway.parsing import Checker, Count, Json, Many, refusal
from tercet_gateway.response_output import ResponseWriter
from tercet_proto import inference_pb2 as pb

_STORED_STATE = ("store", "previous_response_id", "conversation", "background", "prompt", "context_management")
_NO_PLACE = {
    "n": 1,
    "prompt_logprobs": None,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "detokenize": True,
}
_CHAT_ONLY = {"response_format": "text.format", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning"}


class _Message(TypedDict):
    type: NotRequired[Literal["message"]]
    role: str
    content: Content


class _Call(TypedDict):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutput(TypedDict):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class _Text(TypedDict):
    text: str


class _Reasoning(TypedDict):
    type: Literal["reasoning"]
    content: NotRequired[Many[_Text] | None]


def _item_type(item: Any) -> str:
    return str(item.get("type", "message")) if isinstance(item, dict) else "message"


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CallOutput, Tag("function_call_output")]
    | Annotated[_Reasoning, Tag("reasoning")],
    Discriminator(_item_type),
]


class _FunctionType(TypedDict):
    type: Literal["function"]


class _Tool(_FunctionType, Function):
    """The type comes first, so that a hosted tool is refused for that, and not for lacking a name."""


class _NamedChoice(_FunctionType, Named):
    pass


class _AllowedChoice(TypedDict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[_NamedChoice]


class _TextOptions(TypedDict, total=False):
    format: Json | None
    verbosity: Literal["medium"] | None


class _ReasoningOptions(TypedDict, total=False):
    effort: str | None


class ResponsesBody(Body, ChatOptions, total=False):
    input: Required[str | Many[_Item]]
    instructions: str
    max_output_tokens: Count
    text: _TextOptions
    reasoning: _ReasoningOptions
    tools: Many[_Tool]
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice | _AllowedChoice
    include: Many[str]
    include_reasoning: bool
    top_logprobs: Count
    truncation: Literal["disabled"]
    max_tool_calls: Count  # It counts only the tools that a server runs itself, and there are none.


_check = Checker(ResponsesBody)


async def create_response(fields: Json, exchange: Exchange) -> Json | Events:
    for name in _STORED_STATE:
        if fields.pop(name, None):
            raise refusal(name, "this server stores nothing. Leave it out, and send the whole conversation as input.")
    body = _check(fields)
    for name, instead in _CHAT_ONLY.items():
        if name in body:
            raise refusal(name, f"the Responses API has {instead} for this.")
    for name, neutral in _NO_PLACE.items():
        if body.get(name, neutral) != neutral:
            raise refusal(name, "a response has no place for this; use /v1/chat/completions.")

    request = await exchange.request(body)
    exchange.field_names |= {"messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
    if "max_output_tokens" in body:
        request.max_tokens = body["max_output_tokens"]
    if body.get("top_logprobs") or "message.output_text.logprobs" in body.get("include", ()):
        request.logprobs = body.get("top_logprobs", 0)
    if (text_format := body.get("text", {}).get("format")) and (grammar := _grammar(text_format)):
        exchange.constrain(request, "text.format", grammar)
    if effort := body.get("reasoning", {}).get("effort"):
        body["reasoning_effort"] = effort

    chat = ChatBuilder(request.chat, body)
    _add_input(chat, body)
    chat.add_tools(_tool_options(body))
    await exchange.load_images(chat)

    writer = ResponseWriter(request.request_id, exchange.model, fields, body.get("include_reasoning", True))
    if body.get("stream"):
        return writer.events(await exchange.stream(request))
    return writer.whole(await exchange.generate(request))


def _tool_options(body: ResponsesBody) -> ToolOptions:
    """In the form that a chat has."""
    options: ToolOptions = {"tools": [{"function": tool} for tool in body.get("tools", ())]}
    choice = body.get("tool_choice", "auto")
    if isinstance(choice, str):
        options["tool_choice"] = choice
    elif choice["type"] == "function":
        options["tool_choice"] = {"function": choice}
    else:
        allowed: AllowedTools = {"mode": choice["mode"], "tools": [{"function": tool} for tool in choice["tools"]]}
        options["tool_choice"] = {"allowed_tools": allowed}
    return options


def _grammar(text_format: Json) -> pb.Grammar | None:
    """Here a schema's name and description lie beside it."""
    labels = ("name", "description", "strict")
    return format_grammar({key: value for key, value in text_format.items() if key not in labels}, "text.format")


def _add_input(chat: ChatBuilder, body: ResponsesBody) -> None:
    messages = chat.chat.messages
    if instructions := body.get("instructions"):
        messages.add(role="system").content.add(text=instructions)
    if isinstance(body["input"], str):
        messages.add(role="user").content.add(text=body["input"])
        return

    for index, item in enumerate(body["input"]):
        if "role" in item:
            _add_message(chat, cast(_Message, item), index)
        elif item["type"] == "function_call":
            add_call(_turn(chat.chat), item["call_id"], item["name"], item["arguments"])
        elif item["type"] == "function_call_output":
            message = messages.add(role="tool", tool_call_id=item["call_id"])
            chat.add_content(message, item["output"], f"input[{index}].output")
        elif item["type"] == "reasoning" and (parts := item.get("content")):
            messages.add(role="assistant", reasoning="".join(part["text"] for part in parts))


def _add_message(chat: ChatBuilder, item: _Message, index: int) -> None:
    messages = chat.chat.messages
    joins = item["role"] == "assistant" and messages and not messages[-1].content
    message = _turn(chat.chat) if joins else messages.add(role=item["role"])
    chat.add_content(message, item["content"], f"input[{index}].content")


def _turn(chat: pb.Chat) -> pb.Message:
    """The assistant's latest turn. Its reasoning, text and calls are separate items, but one message."""
    if not chat.messages or chat.messages[-1].role != "assistant":
        chat.messages.add(role="assistant")
    return chat.messages[-1]
