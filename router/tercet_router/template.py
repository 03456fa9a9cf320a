"""A model's chat template, and what it can render, which is found by trying it."""

import json
import re
from pathlib import Path
from typing import Any

from tercet_common.errors import InvalidRequestError, StartError
from tercet_common.settings import Settings

Message = dict[str, Any]

# For an encoder-decoder without a template: the messages' texts, one after the other.
TEXTS_ONLY = "{{ messages | map(attribute='content') | join('\\n') }}"
_ROLES = ("system", "user", "assistant")
_REPLACEMENT = re.compile(r"""replace\(\s*['"]([^\s'"\\]{2,})['"]\s*,\s*['"]([^'"]*)['"]""")


def find_template(settings: Settings, folder: Path, pretrained: Any) -> str | dict[str, str] | None:
    """The operator's template, else the processor's, else the tokenizer's, which may be several by name."""
    try:
        if settings.chat_template:
            source = Path(settings.chat_template).read_text("utf-8-sig")
        elif (folder / "chat_template.json").exists() and not (folder / "chat_template.jinja").exists():
            source = json.loads((folder / "chat_template.json").read_bytes())["chat_template"]
        else:
            source = pretrained.chat_template
    except (OSError, ValueError, KeyError) as error:
        raise StartError(f"The chat template cannot be read: {error}") from error
    return source


class ChatTemplate:
    def __init__(self, source: str | dict[str, str], variables: dict[str, Any]) -> None:
        """`variables` are the tokenizer's named tokens, such as bos_token."""
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        named = source if isinstance(source, dict) else {"default": source}
        self.source = named.get("default") or next(iter(named.values()))
        self._tool_source = named.get("tool_use", self.source)
        self.replaced: set[tuple[str, str]] = set(_REPLACEMENT.findall(self.source + self._tool_source))
        """Words in messages and what it puts in their place, which for Nemotron's /no_think is nothing."""
        self._variables = variables
        self._render = render_jinja_template
        try:
            self._render([], chat_template=self.source)
        except TemplateSyntaxError as error:
            raise StartError(f"The chat template has an error in line {error.lineno}: {error.message}") from error

        # Some templates read a role's content only as a string, some only as parts, and some know no system role.
        self.knows_system = False
        self._wants_parts: set[str] = set()
        for role in ("user", "system", "assistant"):
            as_string, as_parts = self._shows(role, parts=False), self._shows(role, parts=True)
            if as_parts and not as_string:
                self._wants_parts.add(role)
            if role == "system":
                self.knows_system = as_string or as_parts

    def part(self, kind: str, marker: str) -> Message | None:
        """The part for which the template writes the marker of an "image" or "video". None if that must be text."""
        parts: list[Message] = [{"type": kind}, {"type": f"{kind}_url", f"{kind}_url": {"url": ""}}]
        for part in parts:
            if marker in self.attempt([{"role": "user", "content": [part, {"type": "text", "text": "x"}]}]):
                return part
        return None

    def _shows(self, role: str, parts: bool) -> bool:
        messages: list[Message] = [
            {"role": other, "content": "x"} for other in dict.fromkeys(sorted({role, "user"}, key=_ROLES.index))
        ]
        (probe,) = (message for message in messages if message["role"] == role)
        probe["content"] = [{"type": "text", "text": "zqprobe"}] if parts else "zqprobe"
        text = self.attempt(messages, add_generation_prompt=False)
        return "zqprobe" in text and "'zqprobe'" not in text

    def attempt(self, messages: list[Message], **options: Any) -> str:
        """Like `render`, but empty if the template refuses."""
        try:
            return self.render(messages, **options)
        except InvalidRequestError:
            return ""

    def render(self, messages: list[Message], tools: list[Message] | None = None, **options: Any) -> str:
        """A text content may be given as a string, whichever form the template wants."""
        shaped = [
            {**message, "content": [{"type": "text", "text": message["content"]}]}
            if message["role"] in self._wants_parts and isinstance(message["content"], str)
            else message
            for message in messages
        ]
        source = self._tool_source if tools else self.source
        try:
            (text,), _ = self._render([shaped], tools=tools, chat_template=source, **{**self._variables, **options})
        except Exception as error:  # A template is a program, and the messages are its only input.
            raise InvalidRequestError(f"The chat template refused these messages: {error}", "messages") from None
        return text
