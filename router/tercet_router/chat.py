"""Turns a chat into the text of a prompt. What the client wrote stays text; only the template writes control tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tercet_common.errors import InvalidRequestError
from tercet_proto import inference_pb2 as api
from tercet_router.checks import MAX_CALL_CHARACTERS, MAX_MESSAGES, MAX_PARTS, at_most, parse_object
from tercet_router.escaper import Escaper
from tercet_router.formats import QWEN, find_call_format, find_thinking
from tercet_router.reply import ReplyForm
from tercet_router.template import ChatTemplate, Message
from tercet_router.tokenizer import Tokenizer
from tercet_router.tools import fit_history, fit_to_tags, read_call, read_tools, spell_out

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# Arguments of the renderer, which a template variable must not replace.
_RESERVED = {
    *("messages", "conversations", "tools", "chat_template", "return_assistant_tokens_mask", "self"),
    *("add_generation_prompt", "continue_final_message"),
}


@dataclass(slots=True)
class RenderedChat:
    text: str
    images: list[api.Image]
    """Images and videos, in the order of the messages."""
    videos: list[int]
    """Which of them are videos."""
    reply: ReplyForm


class ChatRenderer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, markers: Mapping[str, int]) -> None:
        """`markers` has the token for each of "image" and "video" that the model takes."""
        self._template = template
        self._calls = find_call_format(template)
        self._thinking = find_thinking(template)
        self._markers = {kind: tokenizer.name(token) for kind, token in markers.items()}
        self._parts = {kind: template.part(kind, marker) for kind, marker in self._markers.items()}
        controls = tokenizer.vocabulary.special | set(markers.values())
        self._escape = Escaper(tokenizer, controls, template.replaced)
        # Tokens such as Qwen's <think> are not special, and the model's own turns and instructions may hold them.
        markup = {token for token, text in tokenizer.added.items() if len(text.strip()) > 2 and text in template.source}
        self._escape_outsider = Escaper(tokenizer, controls | markup, template.replaced)

    def render(self, chat: api.Chat) -> RenderedChat:
        _check_size(chat)
        tools, schemas = read_tools(chat)
        tools = self._escaped(tools)
        messages = [self._message(message) for message in chat.messages]
        if self._calls:
            messages = fit_history(messages, self._calls)
            tools = fit_to_tags(tools, messages, self._escape_outsider) if self._calls.tagged else tools
        else:
            messages, tools = spell_out(messages, tools, self._template.knows_system), []
        text = self._template.render(messages, tools or None, **self._options(chat))

        reply = ReplyForm(
            calls=self._calls or QWEN,
            schemas=schemas,
            must_call=chat.tool_choice.mode == api.ToolChoice.REQUIRED or bool(chat.tool_choice.name),
            many_calls=(chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"))
            and not chat.tool_choice.name,
        )
        if self._thinking:
            end = text.rstrip()
            reply.thinking_open = end.endswith(self._thinking.begin)
            if reply.thinking_open or not (end.endswith(self._thinking.end) or chat.continue_final_message):
                reply.thinking = self._thinking
        shown = [part for message in chat.messages for part in message.content if _kind(part) != "text"]
        videos = [index for index, part in enumerate(shown) if _kind(part) == "video"]
        return RenderedChat(text, [getattr(part, _kind(part)) for part in shown], videos, reply)

    def _options(self, chat: api.Chat) -> dict[str, Any]:
        options = parse_object(chat.template_kwargs_json, "chat_template_kwargs")
        if reserved := _RESERVED.intersection(options):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        continues = chat.continue_final_message
        if continues and chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt cannot both be true.", "continue_final_message"
            )
        answers = chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not continues
        return {**self._escaped(options), "add_generation_prompt": answers, "continue_final_message": continues}

    def _message(self, message: api.Message) -> Message:
        role = _ROLES.get(message.role)
        if role is None:
            raise InvalidRequestError(
                f"A message has the role {message.role[:50]!r}; the roles are {', '.join(_ROLES)}.", "messages"
            )
        shaped: Message = {"role": role, "content": self._content(message)}
        if message.name:
            shaped["name"] = self._escape_outsider(message.name)
        if message.reasoning:
            shaped["reasoning_content"] = shaped["thinking"] = self._escape(message.reasoning)
        if message.tool_calls:
            if role != "assistant":
                raise InvalidRequestError(f"A {role} message cannot have tool_calls.", "messages")
            shaped["tool_calls"] = self._escaped([read_call(call) for call in message.tool_calls])
        if role == "tool":
            shaped["tool_call_id"] = self._escape_outsider(message.tool_call_id)
        return shaped

    def _content(self, message: api.Message) -> str | list[Message]:
        escape = self._escape_outsider if message.role in ("user", "tool") else self._escape
        parts: list[Message] = []
        earlier: Message | None = None
        for kind, alike in groupby(message.content, _kind):
            if kind == "text":
                # Neighbouring texts are joined before they are escaped, so that no control token forms between them.
                if text := escape("".join(part.text for part in alike)):
                    if earlier:  # Some templates move the images from between the two.
                        earlier["text"] = escape.seal(earlier["text"])
                    parts.append(earlier := {"type": "text", "text": text})
            elif kind in self._markers:
                parts += [self._parts[kind] or {"type": "text", "text": self._markers[kind]} for _ in alike]
            else:
                raise InvalidRequestError(f"This model takes no {kind}s.", "messages")
        return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape_outsider(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return self._escape_outsider(value) if isinstance(value, str) else value


def _kind(part: api.Part) -> str:
    return part.WhichOneof("kind") or "text"


def _check_size(chat: api.Chat) -> None:
    if not chat.messages:
        raise InvalidRequestError("messages must hold at least one message.", "messages")
    at_most(len(chat.messages), MAX_MESSAGES, "messages", "entries")
    parts = sum(len(message.content) + len(message.tool_calls) for message in chat.messages)
    at_most(parts, MAX_PARTS, "messages", "parts and tool calls")
    arguments = sum(len(call.arguments) for message in chat.messages for call in message.tool_calls)
    at_most(arguments, MAX_CALL_CHARACTERS, "messages", "characters of tool-call arguments")
