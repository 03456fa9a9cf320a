"""The reply parser and the stop strings, against readers that see the whole text at once."""

import json
import re
import sys

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tercet_common.text import TextRules, TextStream, overhang
from tercet_proto import inference_pb2 as api
from tercet_router import formats
from tercet_router.parser import ReplyParser
from tercet_router.reply import ReplyForm
from tests.support.chats import joined, summary, written_calls

seeded = settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
FORMATS = dict(zip(["qwen", "mistral_list", "mistral_args", "llama", "nemotron"], formats.CALL_FORMATS, strict=False))
NAMES = ["f", "f_g", "a.b/c:d-e", "n" * 128]
MARKS = [mark for each in formats.THINKING for mark in (each.begin, each.end)]
MARKS += [trigger for each in FORMATS.values() for trigger in each.triggers]
SCRAPS = [*' \n\t\u2003\x1c{}[]"\\<é🙂', *MARKS, *(mark[:-1] for mark in MARKS), "x" * 190]
TEXTS = st.lists(st.sampled_from(SCRAPS) | st.text(max_size=2), max_size=6).map("".join)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS, lambda v: st.lists(v) | st.dictionaries(TEXTS, v), max_leaves=4
)
CALLS = st.lists(st.tuples(st.sampled_from(NAMES), st.dictionaries(TEXTS, VALUES, max_size=2)), max_size=3)
STEPS = st.lists(st.integers(1, 9), min_size=1, max_size=5)


def parse(form, text, steps):
    parser, responses, done = ReplyParser(form), [], 0
    while not responses or done < len(text):
        end = done + steps[len(responses) % len(steps)]
        parser.feed(text[done:end], final=end >= len(text))
        responses.append(api.GenerateResponse())
        parser.move_to(responses[-1].choices.add())
        done = end
    return summary(*joined(responses))


def read_whole(form, reply):
    """For a reply that the grammar allows."""
    begin, end = map(re.escape, (form.thinking.begin, form.thinking.end))
    thought = re.match(("" if form.thinking_open else rf"\n*{begin}") + rf"(?s:(.*?)){end}\n{{0,2}}", reply)
    text, trigger, rest = reply[thought.end() if thought else 0 :].partition(*form.calls.triggers)
    calls, rest = [], trigger + rest
    while header := form.header.search(rest):
        _, stop = json.JSONDecoder().raw_decode(rest, header.end())
        calls.append((header["name"], rest[header.end() : stop]))
        rest = rest[stop:]
    return thought[1].strip() if thought else "", text.rstrip() if calls else text, calls


@seeded
@given(st.sampled_from(list(FORMATS)), st.sampled_from(formats.THINKING), TEXTS, TEXTS, CALLS, STEPS, st.data())
def test_any_cut_of_a_reply_reads_as_the_whole_and_any_start_of_it_too(
    family, marks, thought, text, calls, steps, data
):
    form = ReplyForm(marks, data.draw(st.booleans()), FORMATS[family], dict.fromkeys(NAMES, True))
    text = text.replace(*form.calls.triggers, "?").replace(marks.begin, "?")
    reply = text + (written_calls(family, calls) if calls else "")
    if form.thinking_open or data.draw(st.booleans()):
        reply = ("" if form.thinking_open else marks.begin) + thought.replace(marks.end, "?") + marks.end + reply
    assert parse(form, reply, steps) == parse(form, reply, [10**6]) == read_whole(form, reply)
    start = reply[: data.draw(st.integers(0, len(reply)))]
    form.answer = data.draw(st.sampled_from([None, api.Grammar(json_object=True)]))
    assert parse(form, start, steps) == parse(form, start, [10**6])


def test_no_long_run_is_kept_to_be_read_again():
    call, value = written_calls("qwen", [("f", {})]), "<tool_call>\n<function=f>\n<parameter=x>\n"
    for start in ("", "<think>", "<think>a", "a", "<tool_call>", call[:-15], call, value):
        form = ReplyForm(formats.THINKING[0], False, formats.QWEN_TAGS if start == value else formats.QWEN, {"f": True})
        for run in ("\n", " ", "<", "\\", "{"):
            parser = ReplyParser(form)
            parser.feed(start)
            for _ in range(500):
                parser.feed(run)
            assert all(len(held) < 250 for held in vars(parser).values() if isinstance(held, str)), (start, run)


@seeded
@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=4))
def test_the_overhang_is_the_longest_end_that_begins_a_mark(text, marks):
    starts = {mark[:length] for mark in marks for length in range(len(mark))}
    assert overhang(text, sorted(marks)) == max(len(start) for start in starts if text.endswith(start))


def test_long_near_misses_cost_a_token_no_more_calls_than_short_ones():
    def calls(length):
        stops = [b"ab" + bytes([number]) * length for number in range(63)] + [b"a" * length + b"b"]
        stream, events = TextStream(TextRules([b"a"], stops)), []
        stream.push([0] * length)
        sys.setprofile(lambda *event: events.append(event))
        stream.push([0])
        sys.setprofile(None)
        return len(events)

    assert calls(1000) <= calls(10)
