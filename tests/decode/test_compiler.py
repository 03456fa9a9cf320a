"""Compiling in helper processes: the cache, and the limits on time and size."""

import contextlib
import json

import pytest

from tercet_common.errors import InvalidRequestError
from tercet_decode.grammars import GrammarCompiler, builder
from tercet_decode.grammars import compiler as module
from tercet_proto.inference_pb2 import Grammar
from tests.support.grammars import accepts, build, vocabulary
from tests.support.models import LOGITS_WIDTH


@pytest.fixture(scope="module")
def compiler():
    with contextlib.closing(GrammarCompiler(vocabulary(), LOGITS_WIDTH, 2)) as compiler:
        compiler.wait_ready()
        yield compiler


def test_a_grammar_is_built_once_and_then_is_ready_at_once(compiler):
    first, second = (compiler.compile(Grammar(regex="(ab)+")) for _ in range(2))
    assert first.result() is second.result()
    assert accepts(first.result(), "abab")
    assert compiler.compile(Grammar(regex="(ab)+")).done()


def test_a_tag_keeps_its_special_tokens_on_the_way_back(compiler):
    tag = json.dumps({"format": {"type": "const_string", "value": "<|im_start|>"}})
    assert accepts(compiler.compile(Grammar(structural_tag=tag)).result(), "<|im_start|>")


def test_the_cache_drops_what_was_used_longest_ago(compiler, monkeypatch):
    a, b, c = (Grammar(regex=letter) for letter in "xyz")
    first = compiler.compile(a).result()
    monkeypatch.setattr(module, "CACHE_BYTES", 2.5 * first.memory_size_bytes)
    second = compiler.compile(b).result()
    compiler.compile(a)
    compiler.compile(c).result()
    assert compiler.compile(a).result() is first
    assert compiler.compile(b).result() is not second


def test_a_slow_build_is_stopped_and_holds_up_no_quick_one(compiler):
    branches = [{"properties": {"kind": {"const": n}}, "required": ["kind"], "type": "object"} for n in range(5000)]
    slow = compiler.compile(Grammar(json_schema=json.dumps({"oneOf": branches})))
    assert accepts(compiler.compile(Grammar(regex="quick")).result(), "quick")
    assert not slow.done()
    with pytest.raises(InvalidRequestError, match="json_schema took more than 2 s"):
        slow.result()


def test_a_grammar_past_the_size_limit_is_refused_at_once(compiler):
    refused = compiler.compile(Grammar(ebnf="#" * (1 << 20))).exception(timeout=0)
    assert (refused.field, "limit is 1,048,576" in refused.message) == ("ebnf", True)


def test_a_grammar_whose_masks_are_too_slow_is_refused(monkeypatch):
    monkeypatch.setattr(builder, "MAX_MASK_SECONDS", -1)
    with pytest.raises(InvalidRequestError, match="a token"):
        build(regex="a+")
