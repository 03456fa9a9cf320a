"""Arguments as tags: what the grammar allows, the router reads as valid JSON, and what a template writes is allowed."""

import itertools
import json
import random

import jsonschema
import numpy as np
import pytest

from tercet_common.errors import InvalidRequestError
from tercet_decode.grammars import Matchers
from tercet_proto import inference_pb2 as api
from tercet_router.formats import QWEN_TAGS
from tercet_router.reply import ReplyForm
from tests.support.chats import parse, written_calls
from tests.support.grammars import accepts, after, allowed, build, pieces, random_schema, tokenizer

END = "\n</parameter>"
SCRAPS = [
    END,
    END,
    END + "\n</function>",
    END[:-1],
    END[1:],
    END[1:] + "\n</function>",
    END[1:] + "\n<parameter=x>\n",
    "\n",
    ">\n",
    "a>\n",
    *'"]}[{07\\',
    "null",
    "None",
    "True",
    "-1.5e3",
]
STRING = {"type": "string"}


def compiled_for(schema):
    form = ReplyForm(calls=QWEN_TAGS, schemas={"f": schema}, must_call=True, many_calls=False)
    return form, build(structural_tag=form.grammar().structural_tag)


def of_one(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def walk(compiled, rng):
    """Random tokens and, as far as the masks allow them, scraps of the form. None if it reaches no end."""
    start, end = "<tool_call>\n<function=f>\n", tokenizer().eos_token_id
    matchers, text, wanted = Matchers(compiled, 1, [end]), start.encode(), []
    assert matchers.rows[0].accept_string(start)
    for _ in range(160):
        (mask,) = allowed(matchers)
        if mask[end]:
            return text.decode(errors="replace")
        assert mask.any(), f"A dead end after {text}"
        if not wanted and rng.random() < 0.7:
            wanted = tokenizer().encode(rng.choice(SCRAPS) + rng.choice(["", END]))
        if not wanted or not mask[wanted[0]]:
            wanted = [int(rng.choice(np.flatnonzero(mask)))]
        text += pieces()[wanted[0]]
        matchers.advance([0], [wanted.pop(0)])
    return None


def count_valid_walks(schema, rng, count):
    form, compiled = compiled_for(schema)
    texts = list(filter(None, (walk(compiled, rng) for _ in range(count))))
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for text in texts:
        _, _, [(_, arguments)] = whole = parse(form, text)
        assert validator.is_valid(json.loads(arguments)), f"{text!r} does not fit {json.dumps(schema)}"
        assert parse(form, text, rng) == whole
        start = text[: rng.randrange(len(text))]
        assert parse(form, start, rng) == parse(form, start)
        assert all(arguments.startswith(cut_off) for _, cut_off in parse(form, start)[2])
    return len(texts)


@pytest.mark.parametrize("seed", range(2))
def test_random_schemas_give_only_valid_arguments_or_are_refused(seed):
    rng, checked = random.Random(seed), 0
    for _ in range(30):
        branches = [of_one(random_schema(rng, 1)), of_one(random_schema(rng, 0)), random_schema(rng, 1)]
        schema = rng.choice([*branches, {"anyOf": branches}])
        try:
            checked += count_valid_walks(
                schema | {"type": "object", "$defs": {"shared": random_schema(rng, 0)}}, rng, 4
            )
        except InvalidRequestError as error:
            assert any(cause in error.message for cause in ("cannot be enforced", "no output", "$ref leads back"))
    assert checked >= 40


@pytest.mark.parametrize(
    "schema",
    [
        of_one(STRING | {"minLength": 1}),
        of_one(STRING | {"minLength": 3, "maxLength": 300}),
        of_one({"anyOf": [STRING, {"type": "integer", "minimum": 100}, {"const": False}, {"type": "array"}]}),
        of_one({"enum": ["7", 8, "None", None, "a" + END, END[1:] + "\n</function>", "\x1a", "[", [1]]}),
        {"anyOf": [of_one(STRING), of_one({"type": "integer", "maximum": -5})]},
        {"anyOf": [of_one(STRING), {"type": "object", "additionalProperties": {"type": "integer"}}]},
    ],
)
def test_no_value_can_pass_for_another_or_end_early(schema):
    assert count_valid_walks(schema, random.Random(0), 12) >= 6


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (STRING, ["", "7", "null", "True", '"a"', "[1]", " a\n\n", "\\n é🙂", "<b>\n</function>", END[:-1]]),
        (STRING, ["<parameter>a</parameter>", "<parameter>\n </parameter>\n<parameter>b</parameter>\n</c>"]),
        (STRING | {"minLength": 1}, ["a", "a\nb", "\nimport os\n", "</p>", "<"]),
        (STRING | {"maxLength": 12}, ['a < "b" \\']),
        (STRING | {"maxLength": 256}, ["a\n<b>", "a" * 256]),
        (STRING | {"pattern": r"^\d{5}$"}, ["12345"]),
        ({"type": ["string", "null"]}, [None, "7", "nullable", "True", "{"]),
        ({"anyOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}]}, [None, "7"]),
        (STRING | {"nullable": True}, [None, "7"]),
        ({"type": ["string", "integer"]}, [7, "007", "1.5", "7 days"]),
        ({"enum": ["1", "true", None]}, ["1", "true", None]),
        ({"type": "number"}, [7, -1.5, 1e-07]),
        ({"type": "boolean"}, [True, False]),
        ({"type": "array", "items": {"anyOf": [STRING, {"$ref": "#"}]}}, [[END, {"x": []}]]),
        ({}, [None, True, 7, "a", "2024-01-01", [None], {"a": "7"}]),
    ],
)
def test_what_a_template_writes_is_allowed_and_read_as_it_was_meant(schema, values):
    form, compiled = compiled_for(of_one(schema) | {"$defs": {"a/b": STRING}})
    for value in values:
        spellings = [value] if isinstance(value, str) else [value, json.dumps(value)]
        for text in {written_calls("qwen_tags", [("f", {"x": spelling})]) for spelling in spellings}:
            assert accepts(compiled, text), text
            assert parse(form, text, random.Random(0))[2] == [("f", json.dumps({"x": value}, ensure_ascii=False))]


def test_keys_that_are_not_declared_have_the_type_that_the_schema_gives_them():
    form, compiled = compiled_for(of_one({"type": "integer"}) | {"additionalProperties": STRING})
    text = written_calls("qwen_tags", [("f", {"x": 7, 'a "b"': "7"})])
    assert accepts(compiled, text) and parse(form, text)[2] == [("f", r'{"x": 7, "a \"b\"": "7"}')]


@pytest.mark.parametrize("limits", [{}, {"minLength": 1}, {"maxLength": 99}, {"maxLength": 999}, {"pattern": "a"}])
def test_a_string_holds_neither_its_end_nor_a_special_token(limits):
    _, compiled = compiled_for(of_one(STRING | limits))
    start = "<tool_call>\n<function=f>\n<parameter=x>\na"
    assert not allowed(after(compiled, start))[0, tokenizer().all_special_ids].any()
    assert after(compiled, start + END + "\n") and not after(compiled, start + END + "\na")


def test_a_structural_tag_may_ask_for_the_same_form():
    compiled = build(structural_tag={"format": {"type": "qwen_xml_parameter", "json_schema": of_one(STRING)}})
    assert accepts(compiled, f"<parameter=x>\na{END}\n") and not accepts(compiled, '{"x": "a"}')


@pytest.mark.parametrize(("schema", "cause"), [({"required": ["a\nb"]}, "line break"), ({"const": {}}, "const")])
def test_what_tags_cannot_express_is_refused_by_name(schema, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        compiled_for(schema)


def call(*parameters):
    return f"<tool_call>\n<function=f>\n{''.join(parameters)}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (STRING, ["", "a", "a\nb"]),
        (STRING | {"minLength": 1}, ["a", "<b>", "\na"]),
        (STRING | {"maxLength": 99}, ["", "a"]),
        (STRING | {"minLength": 1, "maxLength": 999}, ["a\nb"]),
        (STRING | {"pattern": "a"}, ["a\nb"]),
        ({}, ["", "a"]),
    ],
)
def test_a_closing_tag_without_a_line_of_its_own_ends_the_value(schema, values):
    form, compiled = compiled_for({"type": "object", "properties": {"x": schema, "y": schema}})
    for value in values:
        text = call(*(f"<parameter={key}>\n{value}</parameter>\n" for key in "xy"))
        assert parse(form, text, random.Random(0))[2] == [("f", json.dumps({"x": value, "y": value}))]
        assert accepts(compiled, text), text
        assert not after(compiled, text[: text.index("y>")] + "z")


@pytest.mark.parametrize(
    ("schema", "too_little"),
    [
        (STRING | {"minLength": 1}, ""),
        (STRING | {"minLength": 2, "maxLength": 999}, "a"),
        (STRING | {"pattern": "^a\n"}, "a"),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 100}]}, "7"),
    ],
)
def test_the_newline_before_a_closing_tag_does_not_count_for_the_value(schema, too_little):
    form, compiled = compiled_for(of_one(schema))
    short, enough = (written_calls("qwen_tags", [("f", {"x": too_little + more})]) for more in ("", "\n"))
    assert not accepts(compiled, short) and accepts(compiled, enough)
    assert parse(form, enough)[2] == [("f", json.dumps({"x": too_little + "\n"}))]


@pytest.mark.parametrize(
    "limits", [{}, {"minProperties": 2, "maxProperties": 2}, {"additionalProperties": STRING}, {"required": []}]
)
def test_parameters_come_in_any_order_and_each_once(limits):
    schema = {"type": "object", "properties": dict.fromkeys("abc", STRING), "required": ["b"]}
    schema |= {"additionalProperties": False} | limits
    _, compiled = compiled_for(schema)
    for keys in (keys for count in range(4) for keys in itertools.product("abcz", repeat=count)):
        once = all(keys.count(key) <= 1 for key in "abc")
        valid = once and jsonschema.Draft202012Validator(schema).is_valid(dict.fromkeys(keys, "v"))
        assert accepts(compiled, call(*(f"<parameter={key}>\nv{END}\n" for key in keys))) == valid, keys


@pytest.mark.parametrize(("count", "any_order"), [(8, True), (9, False)])
def test_more_than_eight_parameters_keep_their_declared_order(count, any_order):
    keys = "abcdefghi"[:count]
    _, compiled = compiled_for({"type": "object", "properties": dict.fromkeys(keys, STRING)})
    texts = (written_calls("qwen_tags", [("f", dict.fromkeys(order, "v"))]) for order in (keys, keys[::-1]))
    assert [accepts(compiled, text) for text in texts] == [True, any_order]


@pytest.mark.parametrize(("text", "answer"), [("", None), ("Let me.\n\n", None), ("", api.Grammar(json_object=True))])
def test_a_call_without_its_outer_opening_tag_is_a_call_and_held_to_its_schema(text, answer):
    form = ReplyForm(calls=QWEN_TAGS, schemas={"f": of_one(STRING)}, answer=answer)
    compiled = build(structural_tag=form.grammar().structural_tag)
    reply = text + written_calls("qwen_tags", [("f", {"x": "a"})] * 2).removeprefix("<tool_call>\n")
    assert parse(form, reply) == parse(form, reply, random.Random(0)) == ("", text.strip(), [("f", '{"x": "a"}')] * 2)
    assert accepts(compiled, reply) and not after(compiled, text + "<function=g")
