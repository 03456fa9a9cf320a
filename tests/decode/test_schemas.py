"""What a schema's grammar allows is valid, by jsonschema and pydantic, and what people would write is allowed."""

import datetime
import decimal
import enum
import ipaddress
import json
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from tercet_common.errors import InvalidRequestError
from tests.support.grammars import accepts, after, allowed, build, pieces, random_schema, tokenizer, walks


def assert_only_valid(schema, count=24, **options):
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    validator = kind(schema, format_checker=kind.FORMAT_CHECKER)
    texts = walks(build(json_schema=schema), count, **options)
    for text in texts:
        assert validator.is_valid(json.loads(text)), f"{text!r} does not fit {json.dumps(schema)}"
    return texts


@pytest.mark.parametrize("seed", range(4))
def test_random_schemas_give_only_valid_output_or_are_refused(seed):
    draw, checked = random.Random(seed), 0
    for _ in range(60):
        schema = random_schema(draw, 2) | {"$defs": {"shared": random_schema(draw, 0)}}
        try:
            checked += bool(assert_only_valid(schema, 12, steps=60))
        except InvalidRequestError as error:
            assert any(cause in error.message for cause in ("cannot be enforced", "no output", "$ref leads back"))
    assert checked >= 20


class Colour(enum.Enum):
    RED = "red"
    BLUE = "蓝"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=99.5)


class Tree(BaseModel):
    name: str | None = Field(None, max_length=3)
    children: list["Tree"] = Field([], max_length=2)


@pytest.mark.parametrize(
    ("annotation", "example"),
    [
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "weight": 12.25}),
        (Tree, {"name": None, "children": [{"name": "é中😀"}, {"children": []}]}),
        (tuple[int, Colour, bool], [-4, "蓝", True]),
        (set[Colour], ["red", "蓝"]),
        (dict[str, int], {"a b": 1, "": 2}),
        (dict[Colour, Any], {"red": [{"deep": None}]}),
        (Annotated[dict[Annotated[str, Field(pattern="^x")], bool], Field(min_length=1)], {"xy": True}),
        (Annotated[int, Field(multiple_of=5, gt=-20, le=1000)], -15),
        (Annotated[str, Field(min_length=1)], 'He said "hi"\n\tand left 😀'),
        (Annotated[str, Field(pattern="^[A-Z]{2}-[0-9]+$", max_length=6)], "AB-123"),
        (Annotated[str, Field(min_length=2, max_length=300)], 'a "quote"\nand a \\'),
        (decimal.Decimal, "-12.50"),
        (datetime.date, "2024-02-29"),
        (datetime.datetime, "2024-12-31T23:59:59.5+01:00"),
        (datetime.time, "07:30:00Z"),
        (datetime.timedelta, "P1DT2H"),
        (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
        (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
        (ipaddress.IPv4Address, "192.0.2.255"),
        (ipaddress.IPv6Address, "2001:db8::1"),
        (pydantic.HttpUrl, "https://www.example.com/a/b?c=d%20e#f"),
        (pydantic.SecretStr, "anything"),
    ],
    ids=lambda value: "" if not isinstance(value, str) else ascii(value),
)
def test_what_pydantic_writes_works(annotation, example):
    adapter = pydantic.TypeAdapter(annotation)
    schema = adapter.json_schema()
    texts = assert_only_valid(schema, steps=300)
    assert texts
    if annotation is not decimal.Decimal:  # its own pattern takes more than it does
        for text in texts:
            adapter.validate_json(text)
    for layout in ({}, {"indent": 4}, {"separators": (",", ":")}):
        assert accepts(build(json_schema=schema), json.dumps(example, ensure_ascii=False, **layout))


_DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
_DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)[\w.'+-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"


@pytest.mark.parametrize(
    ("schema", "example"),
    [
        ({"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}, 9007199254740991),
        ({"type": "string", "format": "email", "pattern": _NO_STRAY_DOTS}, "a.b+c@mail.example.org"),
        ({"type": "string", "format": "email", "maxLength": 254}, "a.b@example.org"),
        ({"type": "string", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*0$"}]}, "abc0"),
        ({"type": ["string", "null"], "enum": ["a", None]}, None),
        ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, True),
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}, {"k": None}),
        ({"properties": {"id": {"type": "null"}}, "additionalProperties": {}}, {"id": None, "idea": 1}),
        ({"allOf": [{"properties": {"a": {}}, "required": ["a"]}, {"properties": {"b": {}}}]}, {"a": 1, "b": 2}),
        ({**_DRAFT_7, "type": "array", "items": [{"type": "null"}], "additionalItems": {"const": 2}}, [None, 2, 2]),
        ({**_DRAFT_7, "$ref": "#/definitions/a~1b", "definitions": {"a/b": {"type": "null"}}}, None),
        ({**_DRAFT_4, "type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 1}, 0.001),
        ({"oneOf": [{"type": "string"}, {"type": "array", "items": {"$ref": "#"}}]}, ["a", ["b"]]),
        ({"type": "object", "properties": {}}, {}),
    ],
)  # fmt: skip
def test_what_zod_and_older_drafts_write_works(schema, example):
    assert assert_only_valid(schema, steps=400)
    assert accepts(build(json_schema=schema), json.dumps(example))


def test_nullable_allows_null_as_in_openapi():
    grammar = build(json_schema={"type": "integer", "nullable": True})
    assert [accepts(grammar, text) for text in ("null", "3", '"a"')] == [True, True, False]


@pytest.mark.parametrize("keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
def test_a_bound_allows_exactly_the_numbers_within_it(keyword):
    numbers = [0, 1, -1, 9, 10, -10, 11, 99, 100, 0.5, -0.5, 0.05, 0.51, 1.0, 9.99, -9.99, 10.01, 0.001, 1234.5]
    for bound in numbers:
        schema = {"type": "number", keyword: bound}
        grammar, validator = build(json_schema=schema), jsonschema.Draft202012Validator(schema)
        assert [n for n in numbers if accepts(grammar, str(n))] == [n for n in numbers if validator.is_valid(n)]


@pytest.mark.parametrize(("least", "most"), [(0, 2), (3, 3), (64, None), (150, 300)])
def test_an_array_has_as_many_items_as_its_bounds_say(least, most):
    grammar = build(json_schema={"items": {"const": 0}, "minItems": least} | ({"maxItems": most} if most else {}))
    counts = [0, 1, 2, 3, 4, 63, 64, 149, 150, 300, 301]
    assert [n for n in counts if accepts(grammar, str([0] * n))] == [n for n in counts if least <= n <= (most or n)]


@pytest.mark.parametrize("most", [1, 40, 256])
@pytest.mark.parametrize("more", [{}, {"minLength": 1}, {"format": "json-pointer"}])
def test_a_string_that_runs_on_stops_at_its_max_length(most, more):
    schema = {"type": "array", "items": {"type": "string", "maxLength": most, **more}, "minItems": 2, "maxItems": 2}
    texts = assert_only_valid(schema, 8, steps=1200, closing=0.3)
    assert max(len(string) for text in texts for string in json.loads(text)) >= most * 0.7


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"type": "object", "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"properties": {"a": {"if": {"const": 1}, "then": False}}}, "keyword if"),
        ({"type": "string", "not": {"const": "a"}}, "keyword not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"type": "string"}, {"const": "a"}]}, "oneOf"),
        ({"type": "number", "multipleOf": 0.01}, "multipleOf"),
        ({"type": "string", "format": "regex"}, "format"),
        ({"type": "string", "pattern": "(a"}, "pattern"),
        ({"type": "string", "pattern": "a)(b"}, "pattern"),
        ({"type": "string", "pattern": r"(a)\1"}, "back-reference"),
        ({"type": "string", "pattern": "a.{30}$"}, "states"),
        ({"$ref": "#"}, r"\$ref leads back"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        ({"$ref": "other.json"}, "points to nothing"),
        ({"properties": {"next": {"$ref": "#"}}, "required": ["next"]}, "no output"),
        ({"enum": []}, "no output"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no output"),
        ({"type": "text"}, r"not a valid schema: at \$.type"),
        ("[]", "must be a JSON object"),
        ('{"minimum": NaN}', "not JSON"),
        ('{"items":' * 900 + "{}" + "}" * 900, "deeply nested"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refused:
        build(json_schema=schema)
    assert refused.value.field == "json_schema"


def test_json_object_means_an_object():
    texts = walks(build(json_object=True), 40)
    assert len(texts) > 20
    assert all(isinstance(json.loads(text), dict) for text in texts)
    assert accepts(build(json_object=True), json.dumps({"a": [1.5e-7, {"é😀": "/"}]}, indent=2))


def test_whitespace_is_capped():
    grammar = build(json_object=True)
    assert accepts(grammar, "{\n" + " " * 20 + "}")
    assert not any(after(grammar, text) for text in ("{\n" + " " * 21, "{\n\n", " ", "{} "))


@pytest.mark.parametrize("string", [{}, {"maxLength": 50}, {"maxLength": 500}, {"pattern": "^[^a]*b"}])
def test_a_string_takes_no_special_token_padding_control_character_or_surrogate(string):
    grammar = build(json_schema={"type": "string", **string})
    tokens = allowed(after(grammar, '"'))[0].nonzero()[0]
    assert tokens.max() < len(tokenizer())
    assert not set(tokens) & {*tokenizer().added_tokens_decoder, pieces().index(b"\t")}
    assert not after(grammar, [pieces().index(byte) for byte in (b'"', b"\xed", b"\xa0")])
    assert not after(grammar, r'"\ud800"')
