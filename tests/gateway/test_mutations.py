"""Good requests with a few values changed, at any depth, through the real gateway, checks and chat templates."""

import copy
import functools
import json
import operator
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.gateway.mock import start_gateway
from tests.support.chats import WEATHER, dressed
from tests.support.front import Recorder, listening

FUNCTION = {"name": "weather", "description": "Today's.", "parameters": WEATHER}
TAG = {"structures": [{"begin": "<f>", "schema": {"type": "object"}, "end": "</f>"}], "triggers": ["<f"]}
COMMON = {
    "model": "test", "request_id": "r", "seed": 1, "top_k": 0, "stop": ["x"], "stop_token_ids": [3], "min_tokens": 1,
    "logit_bias": {"5": 1}, "bad_words": ["no"], "bad_words_ids": [[7, 8]], "truncate_prompt_tokens": -1,
    "cache_salt": "s", "priority": 0, "stream": False, "stream_options": {"include_usage": True},
    "metadata": {"a": "b"},
}  # fmt: skip
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "name": "me", "content": [{"type": "text", "text": "Hi"}]},
    {
        "role": "assistant",
        "content": None,
        "reasoning": "Hm.",
        "tool_calls": [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "Rain"},
]
CHAT = {
    "messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}], "continue_final_message": False,
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": FUNCTION}]}},
    "chat_template_kwargs": {"enable_thinking": True}, "documents": [{"text": "a"}], "mm_processor_kwargs": {"fps": 1},
}  # fmt: skip
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "content": [{"text": "Hm."}]},
    {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "Rain"},
]
GOOD = [
    ("/v1/chat/completions", COMMON | CHAT | {"response_format": {"type": "structural_tag", **TAG}, "echo": True}),
    ("/v1/chat/completions", CHAT | {"structured_outputs": {"json": WEATHER}, "stream": True, "logprobs": True}),
    ("/v1/completions", COMMON | {"prompt": ["a", "b"], "echo": True, "use_beam_search": True, "best_of": 2, "n": 1}),
    ("/v1/completions", {"prompt": [[5, 6]], "max_tokens": 3, "logprobs": 1, "guided_choice": ["a"], "stream": True}),
    (
        "/v1/responses",
        COMMON
        | {"input": ITEMS, "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}
        | {"text": {"format": {"type": "json_schema", "name": "n", "schema": WEATHER}}, "reasoning": {"effort": "low"}},
    ),
    ("/tokenize", CHAT),
    ("/detokenize", {"tokens": [5, 6]}),
]
ODD = [
    *(
        None,
        True,
        False,
        0,
        -1,
        1,
        2,
        0.5,
        2**31,
        2**32,
        2**63,
        2**64,
        -(2**63),
        1e308,
        1e-320,
        [],
        {},
        [[]],
        [None],
        [""],
    ),
    *("", " ", "nan", "inf", "1", "é🙂", "\0", "a\r\nb: c", "\ufdd0", "\ufffe", "%s{0}{{", "é" * 20_000, "<|im_end|>"),
    *("{", "[]", '"\\ud800"', '{"\\ud800": 1}', "1e999", "9" * 5000, "[" * 2000, '{"format": 1}', '{"type": []}'),
    *("user", "assistant", "tool", "system", "required", "none", "text", "reasoning", "message", "json", "regex"),
    json.loads("[" * 100 + "]" * 100),
    [{"type": "video_url", "video_url": "data:;base64,AA"}],
    [{"type": "image_url", "image_url": {"url": "data:;base64,"}}],
]
KEYS = "type role content tool_calls name bos_token tools documents messages chat_template strict schema é \0"


def paths(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from paths(value[key], (*path, key))


@st.composite
def mutated(draw):
    path, body = draw(st.sampled_from(GOOD))
    body = json.loads(json.dumps(body))
    for _ in range(draw(st.integers(1, 3))):
        if not (places := [place for place in paths(body) if len(place) < 7]):
            break
        *above, key = draw(st.sampled_from(places))
        parent = functools.reduce(operator.getitem, above, body)
        elsewhere = functools.reduce(operator.getitem, draw(st.sampled_from(places)), body)
        value = copy.deepcopy(draw(st.sampled_from([elsewhere] * 10 + ODD)))
        match draw(st.sampled_from(["set", "set", "drop", "add"])):
            case "set":
                parent[key] = value
            case "drop":
                del parent[key]
            case _ if isinstance(parent, list):
                parent.insert(key, value)
            case _:
                parent[draw(st.sampled_from(KEYS.split(" ")))] = value
    return path, body


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tokenizer = dressed("qwen", folder := tmp_path_factory.mktemp("model"))
    recorder = Recorder(vocabulary=len(tokenizer), max_model_len=100_000)
    with listening(folder, recorder) as (address, _), start_gateway(SimpleNamespace(address=address)) as gateway:
        yield gateway


@pytest.mark.parametrize(("path", "body"), GOOD)
def test_the_unchanged_requests_are_answered(served, path, body):
    assert (reply := served.send(path, body)).status == 200, reply.data


@settings(max_examples=500, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(mutated())
def test_a_changed_request_is_answered_or_refused_with_a_short_reason(served, asked):
    reply = served.send(*asked)
    assert reply.status in (200, 400, 404), reply.data[:500]
    if reply.status != 200:
        assert 0 < len(reply.error["message"]) < 5000
    elif reply.data.startswith((b"data:", b"event:")):
        assert not any(event.get("error") or event.get("type") == "response.failed" for event in reply.events)
    else:
        assert reply.json
