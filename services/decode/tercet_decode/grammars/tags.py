"""Structural tags: both request forms become xgrammar's, with our own rules for each schema and regex inside.

A tag may name special tokens, which elsewhere match nothing. So under a tag such a token is spelled as MARK and its
name. Free text takes that as it takes anything, JSON strings and character classes never take MARK, and wherever the
tag spells out a name, MARK is put before it.
"""

import re
from collections.abc import Collection
from typing import Any

from tercet_common.vocabulary import Vocabulary
from tercet_decode.grammars.automata import TEXT, Automaton, among, determinize, whole, without
from tercet_decode.grammars.ebnf import checked, respell
from tercet_decode.grammars.parameters import TagConverter
from tercet_decode.grammars.rules import MARK, Rule, literal, states_of, to_ebnf
from tercet_decode.grammars.schemas import MAX_WHITESPACE, schema_rule


def spell_for_tags(vocabulary: Vocabulary) -> list[bytes]:
    mark = MARK.encode()
    return [
        mark + piece if token in vocabulary.special else b"" if mark in piece else piece
        for token, piece in enumerate(vocabulary.pieces)
    ]


class TagRewriter:
    def __init__(self, special_names: Collection[str]) -> None:
        self._names = sorted(filter(None, special_names), key=len, reverse=True)
        self._name = re.compile("|".join(map(re.escape, self._names)) or "(?!)")

    def rewrite(self, request: Any) -> dict[str, Any]:
        """Raises ValueError. Faults that do not matter here are left for xgrammar to report."""
        match request:
            case {"format": given}:
                pass
            case {"structures": list(items), "triggers": triggers} if all(isinstance(item, dict) for item in items):
                tags = [
                    {**item, "content": {"type": "json_schema", "json_schema": item.get("schema")}} for item in items
                ]
                given = {"type": "triggered_tags", "triggers": triggers, "tags": tags}
            case _:
                raise ValueError('it needs either "format", or "structures" and "triggers"')
        return {"type": "structural_tag", "format": self._format(given)}

    def _format(self, node: Any) -> Any:
        match node:
            case {"type": "json_schema" | "qwen_xml_parameter"}:
                return _grammar(_schema(node))
            case {"type": "regex", "pattern": str(pattern)}:
                return _grammar(self._regex(determinize([whole(pattern)], without(TEXT, among(MARK)))))
            case {"type": "grammar", "grammar": str(text)}:
                if node.get("syntax", "ebnf") != "ebnf":
                    raise ValueError("a grammar's syntax must be ebnf")
                return {**node, "grammar": respell(checked(text), self._marked, MARK)}
            case {"type": str()} | {"begin": _, "content": _, "end": _}:
                return self._composite(node)
        raise ValueError('each format must be an object with a "type"')

    def _composite(self, given: dict[str, Any]) -> dict[str, Any]:
        node = {key: value for key, value in given.items() if key != "schema"}
        for key, value in node.items():
            match key, value:
                case ("content", _) | ("begin" | "end", dict()):
                    node[key] = self._format(value)
                case "elements" | "tags", list():
                    node[key] = [self._format(element) for element in value]
                case "rules", list() if all(isinstance(rule, list) and len(rule) == 2 for rule in value):
                    spell = self._in_free_text if node.get("type") == "dispatch" else self._marked
                    node[key] = [[spell(pattern), self._format(content)] for pattern, content in value]
                case "value" | "begin" | "separator" | "token", _:
                    node[key] = self._marked(value)
                case "exclude_tokens" | "trigger_tokens", list():
                    node[key] = list(map(self._marked, value))
                case "triggers", list():
                    node[key] = list(map(self._in_free_text, value))
                case "end" | "excludes", str() | list():
                    # These hold for a name that is spelled with ordinary tokens too.
                    texts = [value] if isinstance(value, str) else value
                    node[key] = texts + [self._marked(text) for text in texts if self._marked(text) != text]
        if node.get("type") == "triggered_tags" and isinstance(node.get("tags"), list):
            marked = [tag for tag in node["tags"] if str(tag.get("begin")).startswith(MARK)]
            for tag in marked:
                tag["begin"] = tag["begin"].removeprefix(MARK)
            if marked and node.get("at_least_one"):  # No free text comes first to take the MARK.
                first = {"type": "optional", "content": {"type": "const_string", "value": MARK}}
                return {"type": "sequence", "elements": [first, node]}
        return node

    def _marked(self, text: Any) -> Any:
        return self._name.sub(MARK + r"\g<0>", text) if isinstance(text, str) else text

    def _in_free_text(self, text: Any) -> Any:
        """Free text takes a leading MARK, so that the name counts however it is spelled."""
        return self._marked(text).removeprefix(MARK) if isinstance(text, str) else text

    def _regex(self, automaton: Automaton) -> Rule:
        """Lets a special token go wherever the expression spells out its name."""
        states = states_of(automaton)
        letters = [{chr(spans[0][0]): to for to, spans in edges.items() if _is_one(spans)} for edges in automaton.edges]
        for start, first in enumerate(letters):
            for name in (name for name in self._names if name[0] in first):
                state: int | None = start
                for letter in name:
                    state = None if state is None else letters[state].get(letter)
                if state is not None:
                    states[start].options.append([literal(MARK + name), states[state]])
        return states[0]


def _is_one(characters: tuple[tuple[int, int], ...]) -> bool:
    return len(characters) == 1 and characters[0][1] - characters[0][0] == 1


def _schema(node: dict[str, Any]) -> Rule:
    style = node.get("style", "json") if node["type"] == "json_schema" else "qwen_xml"
    if style not in ("json", "qwen_xml"):
        raise ValueError(f"the style {style!r} cannot be enforced: use json or qwen_xml")
    for option in ("any_order", "excludes"):
        if node.get(option):
            raise ValueError(f"{option} cannot be enforced on a schema")
    whitespace = node.get("max_whitespace_cnt")
    if whitespace is not None and (not isinstance(whitespace, int) or whitespace < 1):
        raise ValueError("max_whitespace_cnt must be a positive integer")
    converter = TagConverter if style == "qwen_xml" else None
    return schema_rule(node.get("json_schema"), min(whitespace or MAX_WHITESPACE, MAX_WHITESPACE), converter)


def _grammar(rule: Rule) -> dict[str, str]:
    return {"type": "grammar", "grammar": to_ebnf(rule)}
