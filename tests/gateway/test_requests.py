"""What reaches the router, and what is refused before it."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tercet_gateway.chat import ChatBody
from tercet_gateway.completions import CompletionBody
from tercet_gateway.responses import ResponsesBody
from tercet_proto import inference_pb2 as api
from tests.gateway.mock import HELLO, Router, start_gateway

SCHEMA = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string"}}}
TEXT = json.dumps(SCHEMA, separators=(",", ":"))
TAG = {"structures": [{"begin": "<f>", "schema": SCHEMA, "end": "</f>"}], "triggers": ["<f"]}


def test_every_field_reaches_its_place(gateway, router):
    reply = gateway.complete(
        model="org/model", prompt=[3, 4], request_id="mine", max_tokens=9, n=2, temperature=0.5, top_p=0.9, top_k=40,
        min_p=0.1, seed=-7, repetition_penalty=1.2, presence_penalty=0.3, frequency_penalty=0.4, logit_bias={"5": -100},
        bad_words=["no"], bad_words_ids=[[1, 2]], no_repeat_ngram_size=3, suppress_tokens=[8], allowed_token_ids=[9],
        forced_bos_token_id=0, forced_eos_token_id=2, logits_processors=["mine"], stop="END", stop_token_ids=[7],
        ignore_eos=True, min_tokens=1, include_stop_str_in_output=True, logprobs=2, prompt_logprobs=1, echo=True,
        skip_special_tokens=False, add_special_tokens=False, truncate_prompt_tokens=50, cache_salt="tenant",
        priority=-3, truncation_side="right", stream_options={"include_usage": True, "continuous_usage_stats": True},
    )  # fmt: skip
    assert reply.status == 200
    assert router.request == api.GenerateRequest(
        model="org/model", prompt_tokens={"ids": [3, 4]}, request_id="mine", max_tokens=9, n=2,
        sampling={"temperature": 0.5, "top_p": 0.9, "top_k": 40, "min_p": 0.1, "seed": -7},
        penalties={
            "repetition": 1.2, "presence": 0.3, "frequency": 0.4, "logit_bias": {5: -100}, "bad_words": ["no"],
            "bad_sequences": [{"ids": [1, 2]}], "no_repeat_ngram_size": 3, "suppress_tokens": [8],
            "allowed_tokens": [9], "forced_first_token": 0, "forced_last_token": 2,
        },
        stops={"strings": ["END"], "tokens": [7], "ignore_eos": True, "min_tokens": 1, "include_string": True},
        logits_processors=["mine"], logprobs=2, prompt_logprobs=1, echo=True, skip_special_tokens=False,
        add_special_tokens=False, truncate_prompt_tokens=50, cache_salt="tenant", priority=-3,
        truncate_keeps_start=True, running_usage=True,
    )  # fmt: skip


def test_other_servers_fields_pass_at_the_values_that_change_nothing(gateway, router):
    neutral = {
        "top_p_min": 0.0, "return_context_logits": False, "detokenize": True, "watermarking": False, "session_id": "s",
        "thinking_token_budget": -1, "stream_interval": 4, "return_token_offsets": False, "length_penalty": 1.0,
        "guided_decoding_backend": "xgrammar", "structured_outputs": {"disable_any_whitespace": False},
    }  # fmt: skip
    assert gateway.chat(request_id="same", **neutral).status == gateway.chat(request_id="same").status == 200
    assert router.requests[0] == router.requests[1]


def test_documents_go_to_the_template_and_a_cut_of_minus_one_is_the_widest(gateway, router):
    gateway.chat(documents=[{"text": "a"}], truncate_prompt_tokens=-1, truncation_side="left")
    assert json.loads(router.request.chat.template_kwargs_json) == {"documents": [{"text": "a"}]}
    assert router.request.truncate_prompt_tokens == (1 << 32) - 1
    assert router.request.HasField("truncate_keeps_start") and not router.request.truncate_keeps_start


def test_a_hosted_tool_is_refused_for_its_type(gateway):
    assert gateway.respond(tools=[{"type": "web_search"}]).error["param"] == "tools[0].type"


def test_allowed_tools_narrow_the_tools(gateway, router):
    flat = [{"type": "function", "name": name} for name in "fgh"]
    nested = [{"type": "function", "function": {"name": name}} for name in "fgh"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": nested[1:]}}
    gateway.chat(tools=nested, tool_choice=choice)
    gateway.respond(tools=flat, tool_choice={"type": "allowed_tools", "mode": "required", "tools": flat[1:]})
    assert router.requests[0].chat == router.requests[1].chat
    assert [tool.name for tool in router.request.chat.tools] == ["g", "h"]
    assert router.request.chat.tool_choice == api.ToolChoice(mode="REQUIRED")
    assert "'h'" in gateway.chat(tools=nested[:2], tool_choice=choice).error["message"]


def test_defaults_are_openais(gateway, router):
    gateway.chat()
    assert router.request.sampling == api.Sampling(temperature=1) and not router.request.HasField("max_tokens")
    gateway.complete(top_k=-1)
    assert router.request.sampling == api.Sampling(temperature=1, top_k=0) and router.request.max_tokens == 16
    gateway.complete(max_tokens=0, temperature=0)
    assert router.request.sampling == api.Sampling(temperature=0)
    assert router.request.HasField("max_tokens") and router.request.max_tokens == 0


def test_a_models_own_defaults_are_left_to_the_router():
    with Router() as router, start_gateway(router) as gateway:
        router.model.default_sampling.temperature, router.model.encoder_decoder = 0.6, True
        gateway.complete()
    assert router.request.sampling == api.Sampling() and not router.request.HasField("max_tokens")


@pytest.mark.parametrize(
    ("method", "shape"), [("chat", ChatBody), ("complete", CompletionBody), ("respond", ResponsesBody)]
)
def test_null_means_omitted(gateway, router, method, shape):
    nulls = dict.fromkeys(shape.__annotations__.keys() - {"messages", "prompt", "input"})
    getattr(gateway, method)(**nulls | {"request_id": "same", "never_heard_of": None})
    getattr(gateway, method)(request_id="same")
    assert len(router.requests) == 2 and router.requests[0] == router.requests[1]


@pytest.mark.parametrize(
    ("fields", "beams"),
    [
        ({"n": 4}, {}),
        ({"n": 2, "best_of": 8, "length_penalty": 0}, {"width": 8, "length_penalty": 0}),
        ({"early_stopping": False}, {"early_stopping": "HEURISTIC"}),
        ({"early_stopping": True}, {"early_stopping": "WHEN_FULL"}),
        ({"early_stopping": "never"}, {"early_stopping": "NEVER"}),
    ],
)
def test_beams_get_no_default_temperature(gateway, router, fields, beams):
    gateway.chat(use_beam_search=True, **fields)
    assert router.request.HasField("beams") and router.request.beams == api.Beams(**beams)
    assert router.request.sampling == api.Sampling()


@pytest.mark.parametrize(
    ("fields", "grammar"),
    [
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
            {"json_schema": TEXT},
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}},
            {"json_schema": "{}"},
        ),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, {"json_schema": TEXT}),
        ({"response_format": {"type": "json", "schema": SCHEMA}}, {"json_schema": TEXT}),
        ({"response_format": {"type": "regex", "regex": "a+"}}, {"regex": "a+"}),
        ({"response_format": {"type": "ebnf", "ebnf": 'root ::= "a"'}}, {"ebnf": 'root ::= "a"'}),
        (
            {"response_format": {"type": "structural_tag", **TAG}},
            {"structural_tag": json.dumps(TAG, separators=(",", ":"))},
        ),
        ({"response_format": {"type": "structural_tag", "format": {}}}, {"structural_tag": '{"format":{}}'}),
        ({"structured_outputs": {"json": TEXT, "regex": None, "json_object": False}}, {"json_schema": TEXT}),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"choice": {"texts": ["a", "b"]}}),
        ({"structured_outputs": {"grammar": "g"}, "response_format": {"type": "text"}}, {"ebnf": "g"}),
        ({"structured_outputs": {"structural_tag": "{}"}}, {"structural_tag": "{}"}),
        ({"guided_json": SCHEMA}, {"json_schema": TEXT}),
        ({"guided_regex": ""}, {"regex": ""}),
    ],
)
def test_each_form_of_constraint_becomes_a_grammar(gateway, router, fields, grammar):
    assert gateway.chat(**fields).status == 200
    assert router.request.grammar == api.Grammar(**grammar)


def test_our_own_reply_can_be_sent_back_with_its_nulls(gateway, router):
    reply = gateway.openai.chat.completions.create(model="org/model", messages=HELLO).choices[0].message
    gateway.chat(messages=[{"role": "user", "content": [{"type": "text", "text": "Hello"}]}, reply.model_dump()])
    gateway.chat(messages=[*HELLO, {"role": "assistant", "content": "Hi there"}])
    assert router.requests[-2].chat == router.request.chat and len(router.request.chat.messages) == 2


def test_tools_and_their_history_reach_the_router(gateway, router):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"z": 1}'}}
    gateway.chat(
        messages=[
            {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "2"},
        ],
        tools=[
            {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}}
        ],
        tool_choice={"type": "function", "function": {"name": "f"}},
        parallel_tool_calls=False,
        reasoning_effort="none",
        chat_template_kwargs={"x": 1},
        mm_processor_kwargs={"size": 3},
    )
    assert router.request.chat == api.Chat(
        messages=[
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "tool_calls": [{"id": "c1", "name": "f", "arguments": '{"z": 1}'}],
            },
            {"role": "tool", "tool_call_id": "c1", "content": [{"text": "2"}]},
        ],
        tools=[{"name": "f", "description": "d", "parameters_json": TEXT}],
        tool_choice={"mode": "REQUIRED", "name": "f"},
        parallel_tool_calls=False,
        template_kwargs_json='{"reasoning_effort":"none","enable_thinking":false,"x":1}',
        image_options_json='{"size":3}',
    )


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"max_tokens": -1}, "max_tokens", "greater than or equal to 0"),
        ({"n": 1 << 32}, "n", "less than"),
        ({"seed": 1 << 63}, "seed", "less than"),
        ({"priority": 1 << 31}, "priority", "less than"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"logit_bias": {"cat": 1}}, "logit_bias.cat", "integer"),
        ({"stop": ["a", 1]}, "stop[1]", "string"),
        ({"allowed_token_ids": []}, "allowed_token_ids", "at least 1"),
        ({"temprature": 0}, "temprature", "Did you mean temperature?"),
        ({"audio": {"voice": "alloy"}}, "audio", "not supported"),
        ({"best_of": 3}, "best_of", "use_beam_search"),
        ({"length_penalty": 2}, "length_penalty", "use_beam_search"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
        ({"messages": None}, "messages", "required"),
        ({"messages": [{"content": "x"}]}, "messages[0].role", "required"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text", "required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages[0].content[0]",
            "input_audio",
        ),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type", "function"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "json_schema"),
        ({"response_format": {"type": "regex"}}, "response_format.regex", "required"),
        ({"response_format": {"type": "text", "regex": "a"}}, "response_format.regex", "does not go with"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern", "not supported"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format", "guided_regex"),
    ],
)
def test_a_bad_field_is_refused_by_name(gateway, router, fields, param, says):
    reply = gateway.chat(**fields)
    assert (reply.status, reply.error["param"], reply.error["type"]) == (400, param, "invalid_request_error")
    assert says in reply.error["message"] and not router.requests


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud83d"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"metadata":' * 129 + b"1" + b"}" * 129, "128 levels"),
        (
            b'{"seed":' + b"[" * 1000 + b"]" * 1000 + b',"seed":' + b"1" * 30 + b"}",
            "seed",
        ),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"prompt": [' + b"[]," * 300_000 + b"[]]}", "opening brackets"),
        (b'{"prompt": [' + b"0," * 2_200_000 + b"0]}", "commas"),
        (json.dumps({"prompt": ["a"] * 1025}), "1024 prompts"),
        (json.dumps({"prompt": ["a"] * 1000, "guided_regex": "a" * 100_000}), "--max-request-bytes"),
    ],
    ids=lambda value: value if len(value) < 20 else len(value),
)
def test_a_body_that_is_broken_or_past_a_limit_is_refused(gateway, router, body, says):
    reply = gateway.send("/v1/completions", body)
    assert reply.status == 400 and says in reply.error["message"] and not router.requests


def test_a_byte_order_mark_and_brackets_in_text_do_no_harm(gateway, router):
    assert gateway.send("/v1/completions", json.dumps({"prompt": "[{" * 500}).encode("utf-8-sig")).status == 200
    assert router.request.prompt == "[{" * 500


@pytest.mark.parametrize("number", [2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 123456789012345678901234, 10**300 + 1])
def test_an_integer_in_a_schema_stays_exact(gateway, router, number):
    schema = {"enum": [number, 1e30, 0.5, str(number)]}
    text = json.dumps({"prompt": "é", "guided_json": schema, "seed": 2**63 - 1}, ensure_ascii=False)
    assert gateway.send("/v1/completions", text.encode("utf-8-sig")).status == 200
    assert repr(json.loads(router.request.grammar.json_schema)) == repr(schema)
    assert (router.request.prompt, router.request.sampling.seed) == ("é", 2**63 - 1)
    tools = [{"type": "function", "name": "f", "parameters": schema}]
    assert gateway.respond(tools=tools).json["tools"] == tools
    assert gateway.respond(tools=tools, stream=True).events[-1]["response"]["tools"] == tools
    assert json.loads(router.request.chat.tools[0].parameters_json) == schema
    assert gateway.complete(max_tokens=number).error["param"] == "max_tokens"


def test_a_seed_past_64_bits_is_called_too_large(gateway):
    assert "too large" in gateway.complete(seed=10**30).error["message"]


_KEYS = "type role content text image_url url function name arguments schema json_schema json format output call_id"
_WORDS = "user assistant text image_url function json_schema json structural_tag function_call reasoning message data:,"
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "nan", *_WORDS.split()]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=4),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("method", "shape"), [("chat", ChatBody), ("complete", CompletionBody), ("respond", ResponsesBody)]
)
@settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_value_in_any_field_is_a_server_error(gateway, method, shape, data):
    names = st.sampled_from(sorted(shape.__annotations__.keys() - {"timeout"}))
    reply = getattr(gateway, method)(**data.draw(st.dictionaries(names, _VALUES, max_size=2)))
    assert reply.status in (200, 400), reply.data
