"""What a JSON schema means, with its references and its allOf, anyOf and oneOf multiplied out into plain cases."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jsonschema  # type: ignore[import-untyped]
import referencing
import referencing.exceptions
import referencing.jsonschema

MAX_CASES = 10_000

Schema = dict[str, Any] | bool

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_KEYWORDS = {
    "object": {
        "properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties",
        "maxProperties",
    },
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "string": {"pattern", "minLength", "maxLength"},
    "integer": {*BOUNDS, "multipleOf"},
    "number": {*BOUNDS, "multipleOf"},
    "boolean": set(),
    "null": set(),
}  # fmt: skip
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "not")
_DRAFTS = (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator)


@dataclass(frozen=True)
class Case:
    """One way through every anyOf and oneOf: a value fits all of `schemas`, and none of `avoided`."""

    schemas: tuple[dict[str, Any], ...] = ()
    avoided: tuple[tuple[str, Sequence[Schema]], ...] = ()  # With the keyword that says so.

    def __add__(self, other: "Case") -> "Case":
        return Case(self.schemas + other.schemas, self.avoided + other.avoided)

    def all(self, keyword: str) -> list[Any]:
        return [schema[keyword] for schema in self.schemas if keyword in schema]

    def range(self, unit: str) -> tuple[int, int | None]:
        return int(max(self.all("min" + unit), default=0)), min(map(int, self.all("max" + unit)), default=None)

    def types(self, *, guess: bool) -> list[str]:
        """`number` stands for fractions. With `guess`, a schema that names no type has the one that it describes."""
        types = list(_KEYWORDS)
        for named in self.all("type"):
            names = [named] if isinstance(named, str) else named
            types = [name for name in types if name in names or (name == "integer" and "number" in names)]
        if guess and not self.all("type"):
            return [name for name in types if any(_KEYWORDS[name] & schema.keys() for schema in self.schemas)] or types
        return types

    def required(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.all("required"))))

    def declared(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.all("properties"), self.required())))

    def has_other_keys(self) -> bool:
        """An object with declared properties gets others only if the schema speaks of them."""
        return (
            not self.all("properties")
            or any(self.all("patternProperties"))
            or any(value is not False for value in self.all("additionalProperties"))
        )

    def under(self, key: str) -> list[Schema]:
        found: list[Schema] = []
        for schema in self.schemas:
            own = [value for pattern, value in schema.get("patternProperties", {}).items() if re.search(pattern, key)]
            own += [schema["properties"][key]] if key in schema.get("properties", {}) else []
            found += own or [schema.get("additionalProperties", True)]
        return found


class Document:
    def __init__(self, root: Schema) -> None:
        self._root = root
        draft = _choose_draft(root)
        # An empty registry fetches nothing.
        self._validator = draft(root, registry=referencing.Registry())
        dialect = referencing.jsonschema.specification_with(draft.META_SCHEMA["$schema"])
        self._resolver = referencing.Registry().resolver_with_root(dialect.create_resource(root))
        self._expanded: dict[int, list[Case] | None] = {}

    def cases(self, schemas: Iterable[Schema]) -> list[Case]:
        return _combine(map(self._expand, schemas))

    def _expand(self, schema: Schema) -> list[Case]:
        if isinstance(schema, bool):
            return [Case()] if schema else []
        if id(schema) in self._expanded:
            if (cases := self._expanded[id(schema)]) is None:
                raise ValueError("a $ref leads back to itself without describing a value")
            return cases
        self._expanded[id(schema)] = None
        for keyword in ("$dynamicRef", "$recursiveRef", "if"):
            if keyword in schema:
                raise refusal(keyword)
        if "$id" in schema and schema is not self._root and '"$ref": "#' in json.dumps(schema):
            raise refusal("$id", "on a part of the schema that has references of its own")
        factors = [self._expand(self._lookup(schema["$ref"]))] if "$ref" in schema else []
        factors += map(self._expand, schema.get("allOf", []))
        factors.append([Case((schema,), (("not", [schema["not"]]),) if "not" in schema else ())])
        if "anyOf" in schema:
            factors.append([case for branch in schema["anyOf"] for case in self._expand(branch)])
        if branches := schema.get("oneOf"):
            factors.append([
                case + Case((), (("oneOf", branches[:place] + branches[place + 1 :]),))
                for place, branch in enumerate(branches)
                for case in self._expand(branch)
            ])  # fmt: skip
        cases = self._expanded[id(schema)] = _combine(factors)
        if schema.get("nullable") is True:  # OpenAPI's way to allow null.
            cases.append(Case(({"type": "null"},)))
        return cases

    def _lookup(self, reference: str) -> Schema:
        try:
            target = self._resolver.lookup(reference).contents
        except (referencing.exceptions.Unresolvable, TypeError, ValueError):
            raise ValueError(f"$ref {reference!r} points to nothing in the schema") from None
        if not isinstance(target, dict | bool):
            raise ValueError(f"$ref {reference!r} does not point to a schema")
        return target

    def fits(self, value: Any, schemas: Iterable[Schema]) -> bool:
        return all(self._validator.evolve(schema=schema).is_valid(value) for schema in schemas)

    def listed(self, case: Case) -> list[Any] | None:
        """The valid values, if an enum or a const lists them."""
        lists = [[value] for value in case.all("const")] + case.all("enum")
        if not lists:
            return None
        values = min(lists, key=len)
        # Checking a list against itself would take quadratic time.
        checks = [{k: v for k, v in schema.items() if v is not values} for schema in case.schemas]
        return [value for value in values if self.fits(value, checks)]

    def excludes(self, case: Case, other: Schema, depth: int = 4) -> bool:
        """Whether it is plain that nothing written for the case fits the other schema."""
        if (values := self.listed(case)) is not None:
            return not any(self.fits(value, [other]) for value in values)
        return all(self._apart(case, rival, depth) for rival in self._expand(other))

    def _apart(self, case: Case, rival: Case, depth: int) -> bool:
        ours = set(case.types(guess=True))
        if (values := self.listed(rival)) is not None:
            # Without the keywords that are being proved, since the rules do not enforce them.
            plain = [{k: v for k, v in schema.items() if k not in _COMBINING} for schema in case.schemas]
            return not any(self.fits(value, plain) for value in values)
        shared = ours.intersection(rival.types(guess=False))
        if shared != {"object"} or not depth:
            return not shared
        if not case.has_other_keys() and set(rival.required()) - set(case.declared()):
            return True
        return any(
            all(
                any(self.excludes(own, other, depth - 1) for other in rival.under(key))
                for own in self.cases(case.under(key))
            )
            for key in case.declared()
            if key in case.required() or key in rival.required()
        )


def _combine(factors: Iterable[list[Case]]) -> list[Case]:
    cases = [Case()]
    for factor in factors:
        if len(cases) * len(factor) > MAX_CASES:
            raise ValueError(f"its anyOf and oneOf make more than {MAX_CASES:,} cases")
        cases = [case + other for case in cases for other in factor]
    return cases


def _choose_draft(schema: Schema) -> Any:
    """The draft that the schema names, or the newest under which it is well formed."""
    named = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    draft = jsonschema.validators.validator_for(schema, default=None) if named else None
    errors = []
    for candidate in (draft, *_DRAFTS) if draft in _DRAFTS else _DRAFTS:
        error = jsonschema.exceptions.best_match(candidate(candidate.META_SCHEMA).iter_errors(schema))
        if error is None:
            return candidate
        errors.append(error)
    raise ValueError(f"it is not a valid schema: at {errors[0].json_path}, {errors[0].message[:200]}")


def refusal(keyword: str, where: str = "") -> ValueError:
    return ValueError(f"the keyword {keyword} cannot be enforced {where}".rstrip())
