"""The form of a chat reply (reasoning, then text or tool calls), and the grammar that holds a model to it."""

import functools
import json
import re
from dataclasses import dataclass, field
from typing import Any

from tercet_common.errors import InvalidRequestError
from tercet_proto import inference_pb2 as api
from tercet_router.checks import parse_json, parse_object
from tercet_router.formats import QWEN, CallFormat, Thinking

Format = dict[str, Any]  # A node of an xgrammar structural tag.

_MOST_WHITESPACE = 16


@dataclass
class ReplyForm:
    thinking: Thinking | None = None
    thinking_open: bool = False  # The prompt has begun the reasoning; otherwise the model may.
    calls: CallFormat = QWEN
    schemas: dict[str, Any] = field(default_factory=dict)  # Of the tools that may be called.
    must_call: bool = False
    many_calls: bool = True
    answer: api.Grammar | None = None  # What the request holds the text to.

    @property
    def plain(self) -> bool:
        return not self.thinking and not self.schemas

    @functools.cached_property
    def header(self) -> re.Pattern[str]:
        """Up to a call's arguments."""
        names = "|".join(map(re.escape, self.schemas))
        return re.compile(f"(?:{self.calls.opening})?{self.calls.head}(?P<name>{names}){self.calls.neck}")

    @functools.cached_property
    def marks(self) -> set[bytes]:
        """What the parser must see, even where the tokenizer counts it as special."""
        marks = [self.thinking.begin, self.thinking.end] if self.thinking else []
        return {mark.encode() for mark in (*marks, *(self.calls.marks if self.schemas else ()))}

    def grammar(self) -> api.Grammar | None:
        if self.plain or not (self.schemas or self.answer):
            return self.answer
        if not self.schemas:
            body = _answer(self.answer)
        elif self.must_call:
            body = self._calls()
        elif self.answer:
            body = _either(self._calls(), _answer(self.answer))
        else:
            body = _sequence({"type": "any_text", "excludes": self.calls.triggers}, _optional(self._calls()))
        if self.thinking:
            # The parser drops two newlines at most, so before a text that may begin with one there must be two.
            exact = self.answer and self.answer.WhichOneof("kind") in ("regex", "ebnf", "choice")
            begin = "" if self.thinking_open else self.thinking.begin
            thought = {"type": "tag", "begin": begin, "content": {"type": "any_text"}, "end": self.thinking.end}
            thought = _sequence(thought, _regex(r"\n\n" if exact else r"\n{0,2}"))
            body = _sequence(thought if self.thinking_open else _optional(thought), body)
        return api.Grammar(structural_tag=json.dumps({"format": body}, ensure_ascii=False))

    def blame(self, error: InvalidRequestError) -> InvalidRequestError:
        """An error about this form's grammar, in the name of the fields that the grammar was made from."""
        fields = ["tools"] if self.schemas else []
        if self.answer and not self.must_call:
            fields.append(str(self.answer.WhichOneof("kind")))
        return InvalidRequestError(error.message.replace(error.field, " or ".join(fields), 1), fields[0])

    def _calls(self) -> Format:
        form = self.calls
        # Each schema is a document of its own, so the $defs of two tools cannot clash.
        style = {"style": "qwen_xml"} if form.tagged else {}
        named = (
            _sequence(_literal(name), _regex(form.neck), _schema(schema) | style)
            for name, schema in self.schemas.items()
        )
        call = _sequence(_regex(form.head), _either(*named), _regex(form.tail))
        calls = {"type": "plus", "content": call} if self.many_calls else call
        return _sequence(_regex(form.opening), calls, _regex(form.closing))


def _answer(grammar: Any) -> Format:
    match grammar.WhichOneof("kind"):
        case "json_object":
            return _schema({"type": "object", "additionalProperties": True})
        case "json_schema":
            return _schema(parse_json(grammar.json_schema, "json_schema"))
        case "regex":
            return _regex(grammar.regex) or _literal("")
        case "ebnf":
            return {"type": "grammar", "grammar": grammar.ebnf}
        case "choice":
            return _either(*map(_literal, grammar.choice.texts))
    match parse_object(grammar.structural_tag, "structural_tag"):
        case {"format": dict(given)}:
            return given
        case {"structures": list(items), "triggers": triggers} if all(isinstance(item, dict) for item in items):
            tags = [
                {"type": "tag", "begin": tag.get("begin"), "content": _schema(tag.get("schema")), "end": tag.get("end")}
                for tag in items
            ]
            return {"type": "triggered_tags", "triggers": triggers, "tags": tags}
    raise InvalidRequestError("structural_tag needs either format, or structures and triggers.", "structural_tag")


def _schema(schema: Any) -> Format:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": _MOST_WHITESPACE}


def _literal(text: str) -> Format:
    return {"type": "const_string", "value": text}


def _regex(pattern: str) -> Format | None:
    return {"type": "regex", "pattern": pattern} if pattern else None


def _sequence(*elements: Format | None) -> Format:
    return {"type": "sequence", "elements": [element for element in elements if element]}


def _either(*elements: Format) -> Format:
    return {"type": "or", "elements": list(elements)}


def _optional(content: Format) -> Format:
    return {"type": "optional", "content": content}
