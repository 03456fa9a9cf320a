"""Regexes, choices, EBNF, structural tags and the matchers that follow them."""

import itertools
import json
import random
import re

import pytest

from tercet_common.errors import InvalidRequestError
from tercet_decode.grammars import Matchers
from tests.support.grammars import accepts, after, allowed, build, pieces, tokenizer, walks

SPECIAL = "<|im_start|>"
CITY = {"properties": {"city": {"type": "string"}}, "required": ["city"]}


def random_regex(draw, depth):
    if not depth:
        return draw.choice(["a", "b", "c", ".", "[ab]", "[^a]", "", "$", "^"])
    form = draw.choice(["%s%s", "%s%s", "(%s|%s)", "(%s)*%s", "%s(%s)+?", "(%s){1,2}%s", "(?=%s)%s", "(?!%s)%s"])
    return form % (random_regex(draw, depth - 1), random_regex(draw, draw.randrange(depth)))


def test_random_regexes_allow_exactly_what_python_matches():
    draw, compared = random.Random(0), 0
    texts = ["".join(letters) for length in range(4) for letters in itertools.product("abc", repeat=length)]
    for _ in range(150):
        regex = random_regex(draw, 3)
        expected = [text for text in texts if re.fullmatch(regex, text)]
        try:
            grammar = build(regex=regex)
        except InvalidRequestError as error:
            assert not expected, f"{regex}: {error}"
            continue
        assert [text for text in texts if accepts(grammar, text)] == expected, regex
        compared += 1
    assert compared > 60


@pytest.mark.parametrize(
    "regex", [r"\d{3}-\W\S\D", "(?i)yes|no", '[é-ü中]{2}😀"\n', r"[^\w\s]+", "(?s).{2,200}", "[ab]{0,130}", r"[\^\]-]"]
)
def test_a_regex_allows_only_what_matches_it(regex):
    texts = walks(build(regex=regex), 16, steps=900, closing=0.2)
    assert texts
    assert all(re.fullmatch(regex, text) for text in texts)


def test_a_choice_is_one_of_its_texts_whatever_they_hold():
    texts = ["", 'a "b" \\n', "x|y*\n", "中😀", "\x01\x7f\u2028", SPECIAL]
    assert set(walks(build(choice={"texts": texts}), 400, closing=1)) == set(texts)


def test_ebnf_can_recurse():
    grammar = build(ebnf='root ::= "(" root ")" | "x"')
    assert [accepts(grammar, text) for text in ("((x))", "((x)")] == [True, False]


@pytest.mark.parametrize("kind", [{"regex": "(?s).*"}, {"ebnf": "root ::= [^a]*"}])
def test_special_tokens_are_not_text(kind):
    assert not after(build(**kind), SPECIAL)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ({"regex": "[a"}, "unterminated character set"),
        ({"regex": r"\bword"}, "word boundary"),
        ({"regex": "(?<=a)b"}, "lookbehind"),
        ({"regex": "a{999999}"}, "states"),
        ({"ebnf": "root ::= missing"}, "missing"),
        ({"ebnf": "root ::= root"}, "no token can begin"),
        ({"choice": {"texts": []}}, "no output"),
        ({"structural_tag": {}}, "structures"),
        ({"structural_tag": {"format": {"type": "unheard_of"}}}, "unheard_of"),
        ({"structural_tag": {"format": {"type": "json_schema", "json_schema": {}, "any_order": True}}}, "any_order"),
        (
            {"structural_tag": {"structures": [{"begin": "a", "schema": {"if": {}}, "end": "b"}], "triggers": ["a"]}},
            "keyword if",
        ),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(kind, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refused:
        build(**kind)
    assert [refused.value.field] == list(kind)
    assert ".cc:" not in refused.value.message


def tag(begin, end, schema=CITY):
    return {"type": "tag", "begin": begin, "content": {"type": "json_schema", "json_schema": schema}, "end": end}


def triggered(trigger, *tags, **options):
    return {"format": {"type": "triggered_tags", "triggers": [trigger], "tags": tags, **options}}


def sequence(*elements):
    return {"format": {"type": "sequence", "elements": elements}}


@pytest.mark.parametrize(
    "form",
    [
        {"structures": [{"begin": "<function=f>", "schema": CITY, "end": "</function>"}], "triggers": ["<function="]},
        {"type": "structural_tag", **triggered("<function=", tag("<function=f>", "</function>"))},
    ],
)
def test_both_forms_of_structural_tag_hold_a_call_to_its_schema(form):
    grammar = build(structural_tag=form)
    assert accepts(grammar, 'Well. <function=f>{"city": "Oslo"}</function> Done <function=f>{"city":""}</function>')
    assert not any(after(grammar, text) for text in ("<function=g", "<function=f>{}", "<function=f>{\n\n"))


def test_a_long_max_length_holds_inside_a_tag():
    grammar = build(structural_tag=sequence(tag("<", ">", {"type": "string", "maxLength": 300})))
    assert [accepts(grammar, f'<"{"a" * length}">') for length in (300, 301)] == [True, False]


@pytest.mark.parametrize(
    "form",
    [
        triggered(SPECIAL, tag(SPECIAL + "f", "<|endoftext|>")),
        triggered("<|im", tag(SPECIAL + "f", "<|endoftext|>"), at_least_one=True),
        sequence(tag(SPECIAL + "f", ["<|endoftext|>"])),
        sequence({"type": "token", "token": SPECIAL}, tag("f", {"type": "token", "token": "<|endoftext|>"})),
        sequence({"type": "const_string", "value": SPECIAL}, tag("f", "<|endoftext|>")),
        sequence({"type": "grammar", "grammar": f'root ::= "{SPECIAL}"'}, tag("f", "<|endoftext|>")),
        sequence({"type": "regex", "pattern": " ?" + re.escape(SPECIAL)}, tag("f", "<|endoftext|>")),
        sequence(
            {"type": "any_text", "excludes": [SPECIAL]},
            {"type": "regex", "pattern": re.escape(SPECIAL)},
            tag("f", "<|endoftext|>"),
        ),
    ],
)
def test_a_tag_can_name_special_tokens_which_still_stay_out_of_its_strings(form):
    grammar = build(structural_tag=form)
    assert accepts(grammar, SPECIAL + 'f{"city": "Oslo"}<|endoftext|>')
    assert not after(grammar, SPECIAL + "g")
    assert not after(grammar, SPECIAL + 'f{"city": "' + SPECIAL)


@pytest.mark.parametrize("split", [False, True])
def test_a_special_name_ends_free_text_however_it_is_spelled(split):
    thought = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": SPECIAL}
    for form in (sequence(thought, tag("f", "")), triggered(SPECIAL, tag(SPECIAL + "f", ""))):
        grammar = build(structural_tag=form)
        assert accepts(grammar, tokenizer().encode(f'hm{SPECIAL}f{{"city": ""}}', split_special_tokens=split))
        assert not after(grammar, tokenizer().encode(f"hm{SPECIAL}g", split_special_tokens=split))


@pytest.mark.parametrize("node", [{"type": "regex", "pattern": ".*"}, {"type": "grammar", "grammar": 'root ::= [^"]*'}])
def test_a_class_inside_a_tag_takes_no_special_token(node):
    grammar = build(structural_tag={"format": node})
    assert accepts(grammar, "some text")
    assert not after(grammar, SPECIAL)


def test_a_requests_stop_tokens_are_allowed_only_where_the_grammar_is_complete():
    grammar, stop = build(json_schema=CITY), pieces().index(b"!")
    assert not allowed(after(grammar, '{"city": "', [stop]))[0, stop]
    assert allowed(after(grammar, json.dumps({"city": "a"}), [stop]))[0].nonzero()[0].tolist() == [stop]


def test_forked_rows_have_the_masks_of_their_own_histories():
    draw, grammar, end = random.Random(0), build(json_object=True), tokenizer().eos_token_id
    matchers, histories = Matchers(grammar, 3, [end]), [[], [], []]
    for _ in range(25):
        masks = allowed(matchers)
        assert [mask.tolist() for mask in masks] == [allowed(after(grammar, one))[0].tolist() for one in histories]
        parents = draw.choices([row for row, mask in enumerate(masks) if not mask[end]], k=draw.randint(12, 40))
        tokens = [int(draw.choice(masks[parent].nonzero()[0])) for parent in parents]
        matchers.advance(parents, tokens)
        histories = [[*histories[parent], token] for parent, token in zip(parents, tokens, strict=True)]
