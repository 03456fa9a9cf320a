import json
import random

import pytest

from tercet_proto import inference_pb2 as api
from tercet_router import formats
from tercet_router.reply import ReplyForm
from tests.support.chats import parse, written_calls

FORMATS = {
    "qwen": formats.QWEN,
    "llama": formats.LLAMA,
    "mistral_list": formats.MISTRAL_LIST,
    "mistral_args": formats.MISTRAL_ARGS,
    "nemotron": formats.NEMOTRON,
    "qwen_tags": formats.QWEN_TAGS,
}
NAMES = ["get", "get_all", "a.b"]
SCRAPS = ["a", " ", "\n", "{", "}", '"', "\\", "<", "<tool", "</think", "[", "[TOOL", '{"name', "é🙂", "]"]
MARKS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", '{"name": "get", "parameters": ', "<think>", "<function=get>\n"]


def scribble(rng, scraps):
    return "".join(rng.choices(scraps, k=rng.randrange(8)))


@pytest.mark.parametrize("family", FORMATS)
def test_a_reply_gives_back_what_it_was_written_from_however_it_is_cut(family):
    rng = random.Random(family)
    keys = [scrap for scrap in SCRAPS if scrap != "\n" or not FORMATS[family].tagged]
    for _ in range(500):
        thought = scribble(rng, SCRAPS + MARKS).strip()
        text = scribble(rng, SCRAPS).strip()
        arguments = [{scribble(rng, keys): [{"x": scribble(rng, [*SCRAPS, *MARKS, "</think>"])}]}, {}]
        calls = [(rng.choice(NAMES), rng.choice(arguments)) for _ in range(rng.randrange(4))]
        opened = rng.random() < 0.3
        form = ReplyForm(formats.THINKING[0], opened, FORMATS[family], dict.fromkeys(NAMES, True))
        reply = f"{'' if opened else '<think>'}\n{thought}\n</think>\n\n" if thought or opened else ""
        reply += text + (rng.choice(["", "\n", " "]) + written_calls(family, calls) if calls else "")
        expected = thought, text, [(name, json.dumps(given, ensure_ascii=False)) for name, given in calls]
        assert parse(form, reply) == parse(form, reply, rng) == expected


@pytest.mark.parametrize("family", FORMATS)
def test_even_a_broken_reply_reads_the_same_streamed_and_whole(family):
    rng = random.Random(family)
    call = written_calls(family, [("get", {"a": "\\"})])
    for _ in range(1000):
        form = ReplyForm(formats.THINKING[0], rng.random() < 0.2, FORMATS[family], dict.fromkeys(NAMES, True))
        form.answer = rng.choice([None, api.Grammar(json_object=True)])
        reply = scribble(rng, [*SCRAPS, *MARKS, "</think>", call, call[: rng.randrange(len(call))], "x" * 150])
        assert parse(form, reply, rng) == parse(form, reply)


def test_text_without_reasoning_or_calls_comes_through_unchanged():
    form = ReplyForm(formats.THINKING[0], schemas={"get": True})
    for text in ("\n <think>", "  a \n", "<thin", "a <tool_call", "<tool_call>\n{"):
        assert parse(form, text, random.Random(0)) == ("", text, [])


def test_the_ids_that_mistral_writes_are_no_part_of_the_arguments():
    listed = '[TOOL_CALLS][{"name": "get", "arguments": {}, "id": "abcDEF123"}, {"name": "get", "arguments": {"a": 1}}]'
    named = '[TOOL_CALLS]get[CALL_ID]abcDEF123[ARGS]{}[TOOL_CALLS]get[ARGS]{"a": 1}'
    for calls, text in ((formats.MISTRAL_LIST, listed), (formats.MISTRAL_ARGS, named)):
        assert parse(ReplyForm(calls=calls, schemas={"get": True}), text) == (
            "",
            "",
            [("get", "{}"), ("get", '{"a": 1}')],
        )
