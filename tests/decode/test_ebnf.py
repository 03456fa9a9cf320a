"""What xgrammar's EBNF can say is enforced, or refused by name."""

import json

import pytest

from tercet_common.errors import InvalidRequestError
from tercet_decode.drafts import Drafter
from tercet_decode.grammars import Matchers
from tercet_decode.sampling import Sampling
from tercet_proto import workers_pb2 as pb
from tests.support.grammars import accepts, after, allowed, build, pieces, tokenizer, vocabulary

BUDGET = 'root ::= letters "," "!"\nletters[max_tokens=3] ::= [ab,]*'


def tagged(grammar, **fields):
    return {"structural_tag": {"format": {"type": "grammar", "grammar": grammar, **fields}}}


def search(prompt, resumed=0, **grammar):
    tokens = [tokenizer().encode(letter)[0] for letter in prompt]
    job = pb.Job(prompt={"tokens": tokens}, n=1, max_tokens=20, resumed=resumed, grammar=grammar)
    job.stops.tokens.append(tokenizer().eos_token_id)
    return Sampling(1, job, pieces(), build(**grammar))


def letters_allowed(matchers):
    return [pieces()[token] for token in allowed(matchers)[0].nonzero()[0]]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ({"ebnf": 'root ::= "a"\0 "b"'}, "NUL"),
        (tagged('root ::= "a"\0 "b"'), "NUL"),
        ({"ebnf": "root ::= é"}, "not ASCII"),
        ({"ebnf": 'root ::= "a" word\nword[temperature=0.5] ::= [a-z]+'}, "temperature"),
        (tagged("start: /[a-z]+/", syntax="lark"), "syntax must be ebnf"),
        (tagged('root ::= "a" Regex("[^b]*")'), "cannot use Regex"),
    ],
)
def test_what_xgrammar_would_drop_is_refused(grammar, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        build(**grammar)


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        ('"éa" "größe"', "éagröße", "\u0e9agröße"),
        ("[^a-z]", "A", "b"),
        ("[^-a]", "A", "-"),
        (r"[\^a]", "^", "b"),
        (r'"a\u0000b"', "a\0b", "a"),
        (r'"\u0022\u005c\\u003c"', '"\\\\u003c', '"\\<'),
        ('"x[temperature=1] Regex(#" # a comment\'s " and Regex(', "x[temperature=1] Regex(#", "x"),
    ],
)
def test_a_rule_means_the_same_alone_and_in_a_tag(rule, good, bad):
    for grammar in (build(ebnf=f"root ::= {rule}"), build(**tagged(f"root ::= {rule}"))):
        assert accepts(grammar, good) and not accepts(grammar, bad)


def test_in_a_tag_only_its_name_matches_a_special_token():
    grammar = build(**tagged(r'root ::= [^b]* "b" "\u003c|im_start|\u003e"'))
    assert not allowed(after(grammar, "a"))[0, sorted(vocabulary().special)].any()
    assert accepts(grammar, "ab<|im_start|>")


def test_a_token_budget_holds_for_resumed_output():
    assert letters_allowed(search("xaaa,", resumed=4, ebnf=BUDGET).matchers) == [b"!"]


def test_a_token_budget_holds_in_a_draft():
    drafting = search("aaa,baaa", resumed=3, ebnf=BUDGET.replace('"," "!"', '[,b] "!"'))
    tokens, matchers = Drafter(drafting).propose(1)
    after_it = Matchers(build(ebnf=BUDGET), 1, [])
    after_it.rows = matchers
    assert [pieces()[token] for token in tokens] == [b","]
    assert letters_allowed(after_it) == [b"!"]


def test_rules_of_ones_own_are_timed_however_their_tag_is_spelled():
    tag = json.dumps(tagged('root ::= "a"')["structural_tag"]).replace("grammar", r"gr\u0061mmar")
    assert search("x", structural_tag=tag).has_own_rules


def test_a_tag_that_compiles_is_followed_however_deep_it_is():
    tag = json.dumps(tagged('root ::= "a"')["structural_tag"])[:-1] + f', "note": {"[" * 300}{"]" * 300}}}'
    assert letters_allowed(search("x", structural_tag=tag).matchers) == [b"a"]
