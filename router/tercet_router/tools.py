"""A request's tools: checking them, and fitting them and earlier calls to what the chat template takes."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any

from tercet_common.errors import InvalidRequestError
from tercet_proto import inference_pb2 as api
from tercet_router.checks import MAX_JSON_CHARACTERS, MAX_TOOLS, at_most, parse_object
from tercet_router.formats import CallFormat
from tercet_router.template import Message

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write the following, once for each call. Its result comes back inside <tool_response>.
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def read_tools(chat: api.Chat) -> tuple[list[Message], dict[str, Any]]:
    """The tools to show to the model, in OpenAI's form, and the argument schemas of those that it may call."""
    at_most(len(chat.tools), MAX_TOOLS, "tools", "entries")
    at_most(sum(len(tool.parameters_json) for tool in chat.tools), MAX_JSON_CHARACTERS, "tools", "characters of schema")
    shown, schemas = [], {}
    for tool in chat.tools:
        if not _NAME.fullmatch(tool.name):
            raise InvalidRequestError(
                f"The tool name {tool.name[:200]!r} must be 1 to 128 letters, digits and any of _ - . : /", "tools"
            )
        if tool.name in schemas:
            raise InvalidRequestError(f"Two tools are named {tool.name!r}.", "tools")
        try:
            parameters = parse_object(tool.parameters_json, f"The schema of the tool {tool.name!r}")
        except InvalidRequestError as error:
            raise InvalidRequestError(error.message, "tools") from None
        kind = parameters.get("type", "object")
        if "object" not in (kind if isinstance(kind, list) else [kind]):
            raise InvalidRequestError(f'The schema of the tool {tool.name!r} must have the type "object".', "tools")
        schemas[tool.name] = {**parameters, "type": "object", "nullable": False} if parameters else _NO_ARGUMENTS
        function: Message = {"name": tool.name}
        if tool.description:
            function["description"] = tool.description
        if tool.parameters_json:
            function["parameters"] = parameters
        shown.append({"type": "function", "function": function})

    choice = chat.tool_choice
    if choice.mode not in api.ToolChoice.Mode.values() or (choice.name and choice.mode == api.ToolChoice.NONE):
        raise InvalidRequestError("tool_choice must be auto, none, required or a tool's name.", "tool_choice")
    if choice.name and choice.name not in schemas:
        raise InvalidRequestError(f"tool_choice names {choice.name[:200]!r}, which is not in tools.", "tool_choice")
    if choice.mode == api.ToolChoice.REQUIRED and not schemas:
        raise InvalidRequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
    if choice.mode == api.ToolChoice.NONE:
        return [], {}
    return shown, {choice.name: schemas[choice.name]} if choice.name else schemas


def read_call(call: api.ToolCall) -> Message:
    arguments: Any
    try:
        arguments = parse_object(call.arguments, "arguments")
    except InvalidRequestError:
        arguments = call.arguments  # A reply that was cut off is still a history.
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def fit_history(messages: list[Message], form: CallFormat) -> list[Message]:
    """For a template that knows tools."""
    fitted: list[Message] = []
    names: dict[str, str] = {}
    unasked: list[Message] = []  # With one call a turn, each further call waits for the result of the one before.
    for message in messages:
        calls = message.get("tool_calls", [])
        for call in calls:
            names[call["id"]] = call["function"]["name"]
            call["id"] = _fitted_id(call["id"], form)
        if message["role"] == "tool":
            if message["tool_call_id"] in names:
                message.setdefault("name", names[message["tool_call_id"]])
            message["tool_call_id"] = _fitted_id(message["tool_call_id"], form)
            fitted += [message, unasked.pop()] if unasked else [message]
            continue
        fitted += [*reversed(unasked), message]
        unasked = []
        if form.one_a_turn and len(calls) > 1:
            message["tool_calls"] = calls[:1]
            unasked = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(calls[1:])]
    return [*fitted, *reversed(unasked)]


def fit_to_tags(tools: list[Message], messages: list[Message], escape: Callable[[str], str]) -> list[Message]:
    """Templates of this form put keys and names in angle brackets, where `|im_end|` would become a control token."""

    def inside(name: str) -> str:
        return escape(f"<{name}>")[1:-1]

    def keys(value: Any) -> Any:
        return {inside(key): keys(item) for key, item in value.items()} if isinstance(value, dict) else value

    for call in (call["function"] for message in messages for call in message.get("tool_calls", [])):
        given = call["arguments"]  # Text if it was cut off, which has no tags to go in.
        call.update(
            name=inside(call["name"]), arguments=keys(given) if isinstance(given, dict) else {"arguments": given}
        )
    for tool in tools:
        tool["function"].setdefault("parameters", {"type": "object", "properties": {}})  # Some insist on them.
    return [keys(tool) for tool in tools]


def _fitted_id(given: str, form: CallFormat) -> str:
    return (
        hashlib.sha256(given.encode()).hexdigest()[:9] if form.short_ids and not _SHORT_ID.fullmatch(given) else given
    )


def spell_out(messages: list[Message], tools: list[Message], knows_system: bool) -> list[Message]:
    """For a template that knows no tools: tools, calls and results become plain messages, in Qwen's call format."""
    plain: list[Message] = []
    results: list[Message] | None = None
    for message in messages:
        if message["role"] == "tool":
            if results is None:
                results = []
                plain.append({"role": "user", "content": results})
            opening = "\n<tool_response>\n" if results else "<tool_response>\n"
            results += _parts(opening, message["content"], "\n</tool_response>")
            continue
        results = None
        if calls := message.pop("tool_calls", None):
            written = "\n".join(f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls)
            message["content"] = _parts(message["content"], "\n" if message["content"] else "", written)
        plain.append(message)
    if tools:
        instructions = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        if plain[0]["role"] == "system":
            plain[0]["content"] = _parts(plain[0]["content"], "\n\n", instructions)
        elif knows_system:
            plain.insert(0, {"role": "system", "content": instructions})
        else:
            plain[0]["content"] = _parts(instructions, "\n\n", plain[0]["content"])
    for message in plain:
        if isinstance(message["content"], list) and all("text" in part for part in message["content"]):
            message["content"] = "".join(part["text"] for part in message["content"])
    return plain


def _parts(*contents: str | list[Message]) -> list[Message]:
    lists = ([{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents)
    return [part for parts in lists for part in parts]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
