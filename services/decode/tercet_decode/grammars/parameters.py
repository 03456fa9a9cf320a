"""A schema's rules for an object that is written as tags, as `tercet_common.parameters` describes."""

import functools
import json
import re
from collections.abc import Iterator, Sequence

from tercet_common.parameters import (
    CLOSING_TAG,
    KEY_END,
    KEY_START,
    VALUE_END,
    VALUE_ENDS,
    WORDS,
    Parameters,
    json_look,
)
from tercet_decode.grammars.cases import Schema, refusal
from tercet_decode.grammars.layout import Layout
from tercet_decode.grammars.rules import Part, Rule, literal
from tercet_decode.grammars.scalars import End, is_writable
from tercet_decode.grammars.schemas import Converter, Key, other_than, string_rule

_ANY_ORDER = 8  # Up to so many parameters, each subset of them has a rule.
_KEY = End(KEY_END, (KEY_END,))
_VALUE = End(CLOSING_TAG, VALUE_ENDS, newline="optional")


class _Tags(Layout):
    def __init__(self) -> None:
        self.comma = []

    def enclose(self, brackets: str, *content: Part) -> list[Part]:
        return list(content)

    def choose(
        self, members: Sequence[tuple[Sequence[Part], bool]], least: int, most: int | None, other: Rule | None = None
    ) -> Rule:
        """In any order, or a model that begins with a later parameter would lose the optional ones before it."""
        if len(members) > _ANY_ORDER or (other and (least or most is not None)):
            return super().choose(members, least, most, other)
        rules = [Rule([parts]) for parts, _ in members]
        needed = {rule for rule, (_, required) in zip(rules, members, strict=True) if required}

        @functools.cache
        def after(written: frozenset[Rule]) -> Rule:
            rest = Rule([[]] if needed <= written and len(written) >= least else [])
            if most is None or len(written) < most:
                rest.options += [[rule, after(written | {rule})] for rule in rules if rule not in written]
            if other:
                rest.options.append([other, rest])
            return rest

        return after(frozenset())


class TagConverter(Converter):
    def whole(self, root: Schema) -> Rule:
        self._parameters = Parameters(root)
        rule = Rule([])
        for case in self._document.cases([root]):
            if self._document.listed(case) is not None:
                raise refusal("const" if case.all("const") else "enum", "on all of the parameters at once")
            if "object" in self._types(case):
                rule.options += self._object(case, _Tags(), self._parameter)
        return rule

    def _parameter(self, key: Key, schemas: Sequence[Schema]) -> list[Part]:
        name: Part
        if isinstance(key, str):
            if "\n" in key or not is_writable(key):
                raise ValueError(f"the parameter name {key[:80]!r} has a line break or a control character")
            name = literal(key + KEY_END)
        else:  # A key that only another branch declares would be read as that branch has it.
            name = string_rule(key[0], [*key[1], *other_than(list(self._parameters.declared)), r"[^\n>]*\Z"], _KEY)
        types = self._parameters.types(key if isinstance(key, str) else None)
        return [literal(KEY_START), name, Rule(list(self._values(schemas, types))), literal("\n")]

    def _values(self, schemas: Sequence[Schema], types: frozenset[str]) -> Iterator[Sequence[Part]]:
        look = re.compile(json_look(types))
        options: list[Sequence[Part]] = []
        strings = []
        for case in self._document.cases(schemas):
            if (values := self._document.listed(case)) is None:
                names = self._types(case)
                options += self._typed(case, [name for name in names if name in types])
                strings += [case] * ("string" in names)
            for value in values or ():
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                fits = is_writable(text) and not any(mark in text for mark in _VALUE.marks)
                if fits and bool(look.match(text)) != isinstance(value, str):
                    options.append([literal(text)])
        words = {python for python, word in WORDS.items() if look.match(word) and [literal(word)] in options}
        yield [Rule([*options, *([literal(word)] for word in sorted(words))]), literal(VALUE_END)]
        # A string that would be read as a valid word needs no ban, which spares `string | null` an automaton.
        banned = types - {name for name, all_ in (("null", {"None"}), ("boolean", {"True", "False"})) if all_ <= words}
        ban = json_look(banned).replace(r"\Z", r"\n?\Z")  # The reader may drop that newline.
        for case in strings:
            yield [string_rule(case, [f"(?!{ban})"] if banned else [], _VALUE)]
