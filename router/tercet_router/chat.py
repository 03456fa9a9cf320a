"""Turns a chat into the text of a prompt. What the client wrote stays text; only the template writes control tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tercet_common.errors import InvalidRequestError
from tercet_proto import inference_pb2 as api
from tercet_router.checks import MAX_MESSAGES, at_most, parse_object
from tercet_router.template import ChatTemplate, Message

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


class ChatRenderer:
    def __init__(self, template: ChatTemplate, escape: Callable[[str], str], image_marker: str) -> None:
        self._template = template
        self._escape = escape
        self._image_marker = image_marker

    def render(self, chat: api.Chat) -> RenderedChat:
        if not chat.messages:
            raise InvalidRequestError("messages must hold at least one message.", "messages")
        at_most(len(chat.messages), MAX_MESSAGES, "messages", "entries")
        images: list[api.Image] = []
        messages = [self._message(message, images) for message in chat.messages]
        text = self._template.render(messages, **self._options(chat))
        return RenderedChat(text, images)

    def _options(self, chat: api.Chat) -> dict[str, Any]:
        options = parse_object(chat.template_kwargs_json, "chat_template_kwargs")
        if reserved := _RESERVED.intersection(options):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt cannot both be true.", "continue_final_message"
            )
        answer = (
            chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not chat.continue_final_message
        )
        return {
            **self._escaped(options),
            "add_generation_prompt": answer,
            "continue_final_message": chat.continue_final_message,
        }

    def _message(self, message: api.Message, images: list[api.Image]) -> Message:
        if message.role not in _ROLES:
            raise InvalidRequestError(
                f"A message has the role {message.role[:50]!r}; the roles are {', '.join(_ROLES)}.", "messages"
            )
        shaped: Message = {"role": _ROLES[message.role], "content": self._content(message, images)}
        if message.name:
            shaped["name"] = self._escape(message.name)
        return shaped

    def _content(self, message: api.Message, images: list[api.Image]) -> str | list[Message]:
        # Neighbouring texts are joined before they are escaped, so that no control token forms between them.
        runs: list[list[str]] = [[]]
        for part in message.content:
            if part.HasField("image"):
                images.append(part.image)
                runs.append([])
            else:
                runs[-1].append(part.text)
        texts = [self._escape("".join(run)) for run in runs]
        if len(texts) > 1 and not self._image_marker:
            raise InvalidRequestError("This model takes no images.", "messages")
        if len(texts) == 1 or not self._template.knows_images:
            return self._image_marker.join(texts)
        parts: list[Message] = []
        for text in texts:
            parts += [{"type": "text", "text": text}, {"type": "image"}] if text else [{"type": "image"}]
        return parts[:-1]

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return self._escape(value) if isinstance(value, str) else value
