"""OpenAI's messages and tools as a Chat."""

from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict, cast

from pydantic import Field

from tercet_gateway.parsing import Json, Many, json_text, refusal
from tercet_proto import inference_pb2 as pb

Detail = Literal["auto", "low", "high", "original"]
_MODES = {"auto": pb.ToolChoice.AUTO, "none": pb.ToolChoice.NONE, "required": pb.ToolChoice.REQUIRED}


class _TextPart(TypedDict):
    type: Literal["text", "input_text", "output_text"]
    text: str


class _RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: str


class _ImageUrl(TypedDict):
    url: str
    detail: NotRequired[Detail | None]


class _ImagePart(TypedDict):
    type: Literal["image_url", "input_image"]
    image_url: str | _ImageUrl
    detail: NotRequired[Detail | None]


class _VideoPart(TypedDict):
    type: Literal["video_url", "input_video"]
    video_url: str | _ImageUrl
    detail: NotRequired[Detail | None]


Content = str | Many[Annotated[_TextPart | _ImagePart | _VideoPart | _RefusalPart, Field(discriminator="type")]]


class _Call(TypedDict):
    name: str
    arguments: NotRequired[str | Json | None]


class _ToolCall(TypedDict):
    id: NotRequired[str | None]
    function: _Call


class Message(TypedDict, total=False):
    """Other keys are dropped: clients send our own replies back, with whatever their libraries have added."""

    role: Required[str]
    content: Content | None
    name: str | None
    refusal: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: Many[_ToolCall] | None
    tool_call_id: str | None
    function_call: None
    audio: None


class Named(TypedDict):
    name: Annotated[str, Field(min_length=1)]


class Function(Named, total=False):
    description: str | None
    parameters: Json | None


class Tool(TypedDict):
    type: NotRequired[Literal["function"]]
    function: Function


class _NamedChoice(TypedDict):
    type: NotRequired[Literal["function"]]
    function: Named


class AllowedTools(TypedDict):
    mode: Literal["auto", "required"]
    tools: Many[_NamedChoice]


class _AllowedChoice(TypedDict):
    type: NotRequired[Literal["allowed_tools"]]
    allowed_tools: AllowedTools


class ChatOptions(TypedDict, total=False):
    parallel_tool_calls: bool
    reasoning_effort: str
    chat_template_kwargs: Json
    documents: Many[Json]
    mm_processor_kwargs: Json
    add_generation_prompt: bool
    continue_final_message: bool


class ToolOptions(TypedDict, total=False):
    tools: Many[Tool]
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice | _AllowedChoice


class ChatBuilder:
    """Builds a Chat whose images and videos are still empty, and notes the URL that each is to be filled from."""

    def __init__(self, chat: pb.Chat, options: ChatOptions) -> None:
        self.chat = chat
        self.urls: dict[str, str] = {}
        self.images: list[pb.Image] = []
        variables: dict[str, Any] = options.get("chat_template_kwargs", {})
        if effort := options.get("reasoning_effort"):
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        if "documents" in options:
            variables = {"documents": options["documents"]} | variables
        image_options = options.get("mm_processor_kwargs")
        chat.MergeFrom(
            pb.Chat(
                parallel_tool_calls=options.get("parallel_tool_calls"),
                template_kwargs_json=json_text(variables) if variables else None,
                image_options_json=json_text(image_options) if image_options else None,
                add_generation_prompt=options.get("add_generation_prompt"),
                continue_final_message=options.get("continue_final_message"),
            )
        )

    def add_messages(self, messages: list[Message]) -> None:
        for index, given in enumerate(messages):
            message = self.chat.messages.add(
                role=given["role"],
                name=given.get("name"),
                reasoning=given.get("reasoning") or given.get("reasoning_content"),
                tool_call_id=given.get("tool_call_id"),
            )
            content = given.get("content")
            self.add_content(
                message, given.get("refusal") if content is None else content, f"messages[{index}].content"
            )
            for call in given.get("tool_calls") or ():
                add_call(message, call.get("id"), call["function"]["name"], call["function"].get("arguments"))

    def add_content(self, message: pb.Message, content: Content | None, field: str) -> None:
        if isinstance(content, str):
            message.content.add(text=content)
            return
        for index, part in enumerate(content or ()):
            if part["type"] == "image_url" or part["type"] == "input_image":
                self._add_file(message.content.add().image, part["image_url"], part, f"{field}[{index}].image_url")
            elif part["type"] == "video_url" or part["type"] == "input_video":
                self._add_file(message.content.add().video, part["video_url"], part, f"{field}[{index}].video_url")
            else:
                message.content.add(text=part["refusal"] if part["type"] == "refusal" else part["text"])

    def _add_file(self, file: pb.Image, given: str | _ImageUrl, part: _ImagePart | _VideoPart, field: str) -> None:
        url = _ImageUrl(url=given) if isinstance(given, str) else given
        file.SetInParent()
        file.low_detail = (url.get("detail") or part.get("detail")) == "low"
        self.urls[field] = url["url"]
        self.images.append(file)

    def add_tools(self, options: ToolOptions) -> None:
        tools, choice = options.get("tools", []), options.get("tool_choice", "auto")
        if isinstance(choice, str):
            self.chat.tool_choice.mode = _MODES[choice]
        elif "function" in choice:
            name = cast(_NamedChoice, choice)["function"]["name"]
            self.chat.tool_choice.mode, self.chat.tool_choice.name = pb.ToolChoice.REQUIRED, name
        else:
            allowed = choice["allowed_tools"]
            self.chat.tool_choice.mode, tools = _MODES[allowed["mode"]], _only(tools, allowed)
        for tool in tools:
            function, schema = tool["function"], tool["function"].get("parameters")
            self.chat.tools.add(
                name=function["name"],
                description=function.get("description"),
                parameters_json=json_text(schema) if schema else None,
            )


def _only(tools: list[Tool], allowed: AllowedTools) -> list[Tool]:
    names = {tool["function"]["name"] for tool in allowed["tools"]}
    if unknown := names - {tool["function"]["name"] for tool in tools}:
        raise refusal("tool_choice", f"it allows {min(unknown)[:200]!r}, which is not in tools.")
    return [tool for tool in tools if tool["function"]["name"] in names]


def add_call(message: pb.Message, call_id: str | None, name: str, arguments: str | Json | None) -> None:
    message.tool_calls.add(index=len(message.tool_calls), id=call_id, name=name, arguments=json_text(arguments or {}))
