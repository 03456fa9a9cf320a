"""From a JSON schema to rules that allow only valid values. What they cannot enforce is refused by name.

xgrammar's own converter is not used because it lets invalid output through: it skips keywords such as allOf and
not, lookaheads, and lengths beside a pattern, and allows raw control characters in a string of limited length.

The rules allow less than the schema does: keys come in the order declared, and whitespace is limited.
"""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import referencing.exceptions

from tercet_decode.grammars import scalars
from tercet_decode.grammars.automata import whole
from tercet_decode.grammars.cases import BOUNDS, Case, Document, Schema, refusal
from tercet_decode.grammars.layout import COLON, Layout, some
from tercet_decode.grammars.rules import Part, Rule, literal

MAX_WHITESPACE = 21

Key = str | tuple[Case, list[str]]  # A declared key, or any that fits this case and these expressions.
Member = Callable[[Key, Sequence[Schema]], list[Part]]

_UNENFORCEABLE = {
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    "array": ("contains", "unevaluatedItems"),
}


def schema_rule(schema: Any, whitespace: int = MAX_WHITESPACE, converter: type["Converter"] | None = None) -> Rule:
    """Raises ValueError, with the cause."""
    if not isinstance(schema, dict | bool):
        raise ValueError("a schema must be a JSON object")
    try:
        return (converter or Converter)(schema, whitespace).whole(schema)
    except referencing.exceptions.Unresolvable as error:
        raise ValueError(f"$ref {error.ref!r} points to nothing in the schema") from None
    except re.error as error:
        raise ValueError(f"pattern {error.pattern!r} is not valid: {error}") from None


class Converter:
    def __init__(self, root: Schema, whitespace: int) -> None:
        self._document = Document(root)
        self._layout = Layout(whitespace)
        self._rules: dict[frozenset[int], Rule] = {}

    def whole(self, root: Schema) -> Rule:
        return self.value([root])

    def value(self, schemas: Sequence[Schema]) -> Rule:
        """The values that fit all of the schemas."""
        schemas = list({id(schema): schema for schema in schemas if schema is not True and schema != {}}.values())
        key = frozenset(map(id, schemas))
        if key not in self._rules:
            rule = self._rules[key] = Rule([])  # Known before it is filled, for schemas that contain themselves.
            for case in self._document.cases(schemas):
                rule.options += self._options(case)
        return self._rules[key]

    def _options(self, case: Case) -> Iterator[Sequence[Part]]:
        if (values := self._document.listed(case)) is not None:
            yield from ([literal(text)] for text in dict.fromkeys(map(_dump, values)))
        else:
            yield from self._typed(case, self._types(case))

    def _types(self, case: Case) -> list[str]:
        types = case.types(guess=True)
        for keyword, others in case.avoided:
            for other in others:
                if other is True or other == {}:
                    return []
                if not self._document.excludes(case, other):
                    raise refusal(
                        keyword, "here" if keyword == "not" else "where a value may fit two branches: use anyOf"
                    )
        for name in types:
            for keyword in _UNENFORCEABLE.get(name, ()):
                if any(value is not True or keyword == "contains" for value in case.all(keyword)):
                    raise refusal(keyword)
        return types

    def _typed(self, case: Case, types: list[str]) -> Iterator[Sequence[Part]]:
        for name in types:
            match name:
                case "object":
                    yield from self._object(case, self._layout, self._member)
                case "array":
                    yield from self._array(case)
                case "string":
                    yield [string_rule(case)]
                case "number" | "integer" if name == "number" or "number" not in types:
                    yield [_number(case, integer=name == "integer")]
                case "boolean":
                    yield from (['"true"'], ['"false"'])
                case "null":
                    yield ['"null"']

    def _array(self, case: Case) -> Iterator[Sequence[Part]]:
        shapes = [
            (schema["items"], schema.get("additionalItems", True))
            if isinstance(schema.get("items"), list)
            else (schema.get("prefixItems", []), schema.get("items", True))
            for schema in case.schemas
        ]
        least, most = case.range("Items")
        if most is not None and most < least:
            return
        if not least:
            yield self._layout.enclose("[]")
        if most == 0:
            return
        fixed = max((len(prefix) for prefix, _ in shapes), default=0)
        places = range(max(fixed, 1) + 1)
        items = [[prefix[place] if place < len(prefix) else rest for prefix, rest in shapes] for place in places]
        if any(case.all("uniqueItems")) and most != 1:
            if fixed:
                raise refusal("uniqueItems", "beside prefixItems")
            yield self._layout.enclose("[]", self._distinct(items[0], least, most))
            return
        # `rest` is what may follow the first `count` items.
        count = min(len(items) - 1, most or len(items))
        more = Rule([[*self._layout.comma, self.value(items[-1])]])
        rest = some(more, max(least - count, 0), None if most is None else most - count)
        for place in reversed(range(1, count)):
            rest = Rule([[*self._layout.comma, self.value(items[place]), rest], *([[]] if place >= least else [])])
        yield self._layout.enclose("[]", self.value(items[0]), rest)

    def _distinct(self, schemas: list[Schema], least: int, most: int | None) -> Rule:
        lists = [self._document.listed(case) for case in self._document.cases(schemas)]
        if None in lists:
            raise refusal("uniqueItems", "unless the items are an enum")
        values: list[Any] = []
        for value in itertools.chain.from_iterable(filter(None, lists)):
            if value not in values:
                values.append(value)
        return self._layout.choose([([literal(_dump(value))], False) for value in values], least, most)

    def _member(self, key: Key, schemas: Sequence[Schema]) -> list[Part]:
        return [literal(_dump(key)) if isinstance(key, str) else string_rule(*key), *COLON, self.value(schemas)]

    def _object(self, case: Case, layout: Layout, member: Member) -> Iterator[Sequence[Part]]:
        required, names = case.required(), case.all("propertyNames")
        listed = [self._document.listed(named) for named in self._document.cases(names)]
        keys = case.declared()
        if case.has_other_keys() and None not in listed:
            keys += [key for key in itertools.chain(*filter(None, listed)) if isinstance(key, str)]
        members: list[tuple[Sequence[Part], bool]] = []
        for key in dict.fromkeys(keys):
            schemas = case.under(key) if self._document.fits(key, names) else [False]
            members.append((member(key, schemas), key in required))
        least, most = case.range("Properties")
        if most is not None and most < least:
            return
        other = None
        if case.has_other_keys() and None in listed:
            other = Rule(list(self._other_members(case, keys, member)))
            # Nothing stops a model from writing a key twice, so such members count for one.
            if least > len(members) + 1:
                raise refusal("minProperties", "above 1 on keys that are not declared")
        if not least and not required:
            yield layout.enclose("{}")
        yield layout.enclose("{}", layout.choose(members, least, most, other))

    def _other_members(self, case: Case, keys: list[str], member: Member) -> Iterator[Sequence[Part]]:
        """Members with undeclared keys. Such a key matches one of the patternProperties, or none."""
        patterns = list(dict.fromkeys(itertools.chain(*case.all("patternProperties"))))
        # Users who give patterns and say nothing of other keys mean the patterns.
        for chosen in patterns + [None] * (not patterns or bool(case.all("additionalProperties"))):
            matches = [
                ("(?=%s)" if pattern == chosen else "(?!%s)") % scalars.anywhere(pattern) for pattern in patterns
            ]
            schemas = [
                schema.get("patternProperties", {}).get(chosen, schema.get("additionalProperties", True))
                for schema in case.schemas
            ]
            if any(schema is False for schema in schemas):
                continue
            for named in self._document.cases(case.all("propertyNames")):
                if named.avoided:
                    raise refusal(named.avoided[0][0], "in propertyNames")
                if self._document.listed(named) is None and "string" in named.types(guess=False):
                    yield member((named, [*other_than(keys), *matches]), schemas)


def other_than(keys: list[str]) -> list[str]:
    return [f"(?!{whole('|'.join(map(re.escape, keys)))})"] if keys else []


def string_rule(case: Case, expressions: Sequence[str] = (), end: scalars.End | None = None) -> Rule:
    formats = case.all("format")
    if refused := set(formats).intersection(scalars.UNENFORCEABLE_FORMATS):
        raise refusal("format", f"as {refused.pop()!r}")
    least, most = case.range("Length")
    patterns = case.all("pattern")
    try:
        formed = scalars.formats(formats, most)
        matched = list(map(scalars.anywhere, patterns))
        if end and end.newline and any(map(scalars.needs_last_newline, matched)):
            end = dataclasses.replace(end, newline="required")
        return scalars.string((*expressions, *matched, *formed), least, most, end)
    except ValueError as error:
        keywords = [k for k in ("pattern", "format", "minLength", "maxLength") if case.all(k)] or ["patternProperties"]
        shown = f" {patterns[0][:80]!r}" if patterns else ""
        raise ValueError(f"{' with '.join(keywords)}{shown} cannot be enforced: {error}") from None


def _number(case: Case, *, integer: bool) -> Rule:
    bounds = []
    for schema, keyword in itertools.product(case.schemas, BOUNDS):
        if schema.get(keyword) is True:  # Draft 4's form.
            bounds.append((keyword, schema[keyword.removeprefix("exclusive").lower()]))
        elif schema.get(keyword, False) is not False:
            bounds.append((keyword, schema[keyword]))
    divisors = case.all("multipleOf")
    if any(divisor % 1 for divisor in divisors):
        raise refusal("multipleOf", "unless it is a whole number")
    try:
        return scalars.number(integer or bool(divisors), tuple(bounds), math.lcm(*map(int, divisors)))
    except ValueError as error:
        raise refusal("multipleOf" if divisors else bounds[0][0], f"here: {error}") from None


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
