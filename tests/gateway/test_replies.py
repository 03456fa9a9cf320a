"""Replies are checked against the official client's own types, and its way of joining streams."""

import math

import grpc
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tercet_proto import inference_pb2 as api
from tests.gateway.mock import HELLO, Abort, piece

CALLS = [
    piece(reasoning="Let me "),
    piece("On it.", reasoning="see."),
    piece(tool_calls=[{"index": 0, "id": "c0", "name": "add"}]),
    piece(tool_calls=[{"index": 0, "arguments": '{"a":'}]),
    piece(tool_calls=[{"index": 0, "arguments": "1}"}, {"index": 1, "id": "c1", "name": "now", "arguments": "{}"}]),
    piece(finish_reason=api.TOOL_CALLS),
]


def entry(spelling, logprob=None, *top):
    return api.Logprob(token=len(spelling), piece=spelling, logprob=logprob, top=top)


def test_a_chat_reply_has_openais_form(gateway):
    reply = gateway.chat(return_token_ids=True)
    completion = ChatCompletion.model_validate(reply.json, strict=True)
    (choice,) = completion.choices
    assert (choice.message.content, choice.finish_reason, choice.token_ids) == ("Hi there", "stop", [5, 6, 2])
    assert (completion.id, completion.model) == (f"chatcmpl-{reply.headers['x-request-id']}", "org/model")
    assert completion.usage.total_tokens == 10 and completion.usage.prompt_tokens_details.cached_tokens == 4
    assert completion.usage.completion_tokens_details.reasoning_tokens == 1


@pytest.mark.parametrize("method", ["chat", "complete"])
@pytest.mark.parametrize("options", [None, {}, {"include_usage": False}, {"include_usage": True}])
def test_a_usage_chunk_comes_only_when_asked_for(gateway, method, options):
    reply = getattr(gateway, method)(stream=True, stream_options=options)
    assert reply.headers["content-type"] == "text/event-stream" and reply.data.endswith(b"\n\ndata: [DONE]\n\n")
    events = reply.events
    if options == {"include_usage": True}:
        last = events.pop()
        assert last["choices"] == [] and last["usage"]["total_tokens"] == 10
        assert all(event["usage"] is None for event in events)
    else:
        assert all("usage" not in event for event in events)
    assert [event["choices"][0]["finish_reason"] for event in events][-2:] == [None, "stop"]


def test_streamed_tool_calls_join_to_the_unstreamed_ones(gateway, router):
    router.script = CALLS
    whole = ChatCompletion.model_validate(gateway.chat().json, strict=True).choices[0]
    with gateway.openai.chat.completions.stream(model="m", messages=HELLO) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in whole, streamed:
        message = choice.message
        calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
        assert calls == [("c0", "add", '{"a":1}'), ("c1", "now", "{}")]
        assert (message.content, message.reasoning, choice.finish_reason) == ("On it.", "Let me see.", "tool_calls")
    chunks = [ChatCompletionChunk.model_validate(event, strict=True) for event in gateway.chat(stream=True).events]
    first = next(call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ())
    assert (first.index, first.id, first.type, first.function.name) == (0, "c0", "function", "add")


def test_each_streamed_choice_starts_with_its_role_and_ends_with_its_score(gateway, router):
    router.script = [
        piece("a"),
        piece("b", finish_reason=api.STOP, score=-1),
        piece("c", index=1, finish_reason=api.LENGTH, score=0),
    ]
    choices = [event["choices"][0] for event in gateway.chat(stream=True).events]
    seen = [(each["index"], each["delta"].get("role"), each["finish_reason"], each.get("score")) for each in choices]
    assert seen == [
        (0, "assistant", None, None), (0, None, None, None), (0, None, "stop", -1),
        (1, "assistant", None, None), (1, None, "length", 0),
    ]  # fmt: skip


def test_chat_logprobs_keep_the_bytes_of_part_of_a_character(gateway, router):
    logprobs = [entry(b"\xc3", -0.5, entry(b"x", -math.inf)), entry(b"\xa9", -0.25)]
    router.script = [piece("", logprobs=logprobs[:1]), piece("é", logprobs=logprobs[1:], finish_reason=api.LENGTH)]
    whole = ChatCompletion.model_validate(gateway.chat(logprobs=True, top_logprobs=1).json).choices[0].logprobs.content
    assert [(each.bytes, each.logprob) for each in whole] == [([0xC3], -0.5), ([0xA9], -0.25)]
    assert whole[0].top_logprobs[0].logprob == -9999 and router.request.logprobs == 1
    chunks = gateway.openai.chat.completions.create(model="m", messages=HELLO, logprobs=True, stream=True)
    assert [each for chunk in chunks if (some := chunk.choices[0].logprobs) for each in some.content] == whole


def test_tokens_can_be_named_by_id(gateway, router):
    router.script = [piece("ab", tokens=[2], logprobs=[entry(b"ab", -2, entry(b"x", -1))], finish_reason=api.LENGTH)]
    (chosen,) = gateway.chat(logprobs=True, return_tokens_as_token_ids=True).json["choices"][0]["logprobs"]["content"]
    assert (chosen["token"], chosen["top_logprobs"][0]["token"]) == ("token_id:2", "token_id:1")
    (choice,) = gateway.complete(logprobs=1, return_tokens_as_token_ids=True, detokenize=False).json["choices"]
    assert choice["logprobs"]["tokens"] == ["token_id:2"] and choice["token_ids"] == [2]
    assert choice["logprobs"]["top_logprobs"] == [{"token_id:1": -1, "token_id:2": -2}]


def test_a_chat_can_echo_an_assistants_last_message_and_hide_its_reasoning(gateway, router):
    router.script = [piece(" end", reasoning="Secret", finish_reason=api.STOP)]
    fields = {"messages": [*HELLO, {"role": "assistant", "content": "The"}], "echo": True, "include_reasoning": False}
    whole, streamed = gateway.chat(**fields), gateway.chat(**fields, stream=True)
    assert whole.json["choices"][0]["message"]["content"] == "The end"
    assert [event["choices"][0]["delta"]["content"] for event in streamed.events] == ["The", " end"]
    assert b"Secret" not in whole.data + streamed.data + gateway.respond(include_reasoning=False).data
    assert gateway.chat(echo=True).json["choices"][0]["message"]["content"] == " end"


def test_echo_puts_the_prompt_and_its_logprobs_first(gateway, router):
    prompt = [entry(b"On"), entry(b"\xc3", -1, entry(b"ce", -0.5)), entry(b"\xa9", -2)]
    router.script = [
        api.GenerateResponse(prompt_text="Oné", prompt_logprobs=prompt),
        piece("!", logprobs=[entry(b"!", -3)]),
        piece(finish_reason=api.LENGTH),
    ]
    (choice,) = gateway.complete(echo=True, logprobs=1).json["choices"]
    assert choice["text"] == "Oné!" and router.request.prompt_logprobs == 1
    assert choice["logprobs"] == {
        "tokens": ["On", "bytes:\\xc3", "bytes:\\xa9", "!"],
        "token_logprobs": [None, -1, -2, -3],
        "top_logprobs": [None, {"ce": -0.5, "bytes:\\xc3": -1}, {"bytes:\\xa9": -2}, {"!": -3}],
        "text_offset": [0, 2, 3, 3],
    }
    pieces = [event["choices"][0] for event in gateway.complete(echo=True, logprobs=1, stream=True).events]
    assert [each["text"] for each in pieces] == ["Oné!", ""] and pieces[0]["logprobs"] == choice["logprobs"]


def test_offsets_point_into_the_text_though_the_tokenizer_adds_a_start_token_and_a_space(gateway, router):
    prompt = api.GenerateResponse(
        prompt_text="A b", prompt_logprobs=[entry(b"<s>"), entry(b" A", -1), entry(b" b", -1)]
    )
    router.script = [prompt, piece("!", logprobs=[entry(b"!", -3)], finish_reason=api.LENGTH)]
    assert gateway.complete(echo=True, logprobs=0).json["choices"][0]["logprobs"]["text_offset"] == [0, 0, 1, 3]


@pytest.mark.parametrize("prompts", [["a", "b", "c"], [[97], [98], [99]]])
def test_a_batch_of_prompts_numbers_its_choices_prompt_by_prompt(gateway, router, prompts):
    def script(request):
        text = request.prompt or chr(request.prompt_tokens.ids[0])
        return [piece(f"{text}{index}", index=index, finish_reason=api.STOP) for index in range(request.n)]

    router.script, expected = script, list(enumerate(["a0", "a1", "b0", "b1", "c0", "c1"]))
    whole = Completion.model_validate(gateway.complete(prompt=prompts, n=2).json, strict=True)
    assert [(choice.index, choice.text) for choice in whole.choices] == expected and whole.usage.prompt_tokens == 21
    *events, last = gateway.complete(prompt=prompts, n=2, stream=True, stream_options={"include_usage": True}).events
    assert sorted((choice["index"], choice["text"]) for event in events for choice in event["choices"]) == expected
    assert last["usage"]["prompt_tokens"] == 21


def test_a_response_has_an_item_for_reasoning_text_and_each_call(gateway, router):
    router.script = CALLS
    whole = Response.model_validate(gateway.respond().json)
    events = [TypeAdapter(ResponseStreamEvent).validate_python(event) for event in gateway.respond(stream=True).events]
    with gateway.openai.responses.stream(model="m", input="Hello") as stream:
        streamed = stream.get_final_response()
    for response in whole, streamed:
        reasoning, _, *calls = response.output
        assert (response.status, reasoning.content[0].text, response.output_text) == (
            "completed",
            "Let me see.",
            "On it.",
        )
        assert [(call.call_id, call.name, call.arguments) for call in calls] == [
            ("c0", "add", '{"a":1}'),
            ("c1", "now", "{}"),
        ]
        assert response.usage.input_tokens_details.cached_tokens == 4
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type.removeprefix("response.") for event in events if getattr(event, "output_index", None) == 1] == [
        "output_item.added", "content_part.added", "output_text.delta", "output_text.done", "content_part.done",
        "output_item.done",
    ]  # fmt: skip


def test_a_responses_output_sent_back_is_the_same_chat_as_messages(gateway, router):
    router.script = CALLS
    output, message = gateway.respond().json["output"], gateway.chat().json["choices"][0]["message"]
    function, schema = {"name": "add", "parameters": {"type": "object"}}, {"name": "n", "schema": {"type": "integer"}}
    shared = {"request_id": "same", "tool_choice": "required"}
    gateway.respond(
        instructions="Be brief.",
        input=[
            {"role": "user", "content": [{"type": "input_image", "image_url": "data:;base64,QQ==", "detail": "low"}]},
            *output,
            {"type": "function_call_output", "call_id": "c0", "output": "2"},
        ],
        tools=[{"type": "function", **function}],
        text={"format": {"type": "json_schema", "strict": True, **schema}},
        max_output_tokens=5,
        store=False,
        **shared,
    )
    gateway.chat(
        messages=[
            {"role": "system", "content": "Be brief."},
            {
                "role": "user",
                "content": [{"type": "image_url", "image_url": {"url": "data:;base64,QQ==", "detail": "low"}}],
            },
            message,
            {"role": "tool", "tool_call_id": "c0", "content": "2"},
        ],
        tools=[{"type": "function", "function": function}],
        response_format={"type": "json_schema", "json_schema": schema},
        max_completion_tokens=5,
        **shared,
    )
    assert len(router.requests) == 4 and router.requests[2] == router.requests[3]


def test_a_response_that_is_cut_off_is_incomplete(gateway, router):
    router.script = [piece("So", finish_reason=api.LENGTH)]
    response = Response.model_validate(gateway.respond().json)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert gateway.respond(stream=True).events[-1]["type"] == "response.incomplete"


@pytest.mark.parametrize(
    "fields",
    [
        {"store": True},
        {"previous_response_id": "r"},
        {"conversation": "c"},
        {"background": True},
        {"truncation": "auto"},
        {"n": 2},
    ],
    ids=str,
)
def test_stored_state_is_refused_by_name(gateway, fields):
    reply = gateway.respond(**fields)
    assert (reply.status, [reply.error["param"]]) == (400, list(fields))


def test_a_failure_in_mid_stream_is_reported_and_never_looks_like_an_end(gateway, router):
    router.script = [piece("Hi"), Abort(grpc.StatusCode.INTERNAL, "The processor raised.")]
    with pytest.raises(openai.APIError, match="The processor raised"):
        list(gateway.openai.chat.completions.create(model="m", messages=HELLO, stream=True))
    reply = gateway.complete(prompt=["a", "b"], stream=True)
    assert reply.events[-1]["error"]["type"] == "server_error" and b"[DONE]" not in reply.data
    failed = TypeAdapter(ResponseStreamEvent).validate_python(gateway.respond(stream=True).events[-1])
    assert (failed.type, failed.response.error.message) == ("response.failed", "The processor raised.")


def test_models_tokens_workers_and_metrics_are_passed_on(gateway):
    assert [model.id for model in gateway.openai.models.list()] == ["org/model"]
    assert gateway.openai.models.retrieve("org/model").max_model_len == 99
    with pytest.raises(openai.NotFoundError, match="org/model"):
        gateway.openai.models.retrieve("other")
    assert gateway.send("/tokenize", {"prompt": "ab"}).json == {"count": 2, "max_model_len": 99, "tokens": [97, 98]}
    assert gateway.send("/tokenize", {"messages": HELLO * 3}).json["tokens"] == [3]
    assert gateway.send("/detokenize", {"tokens": [97, 98]}).json == {"prompt": "ab"}
    (worker,) = gateway.send("/cluster").json["workers"]
    assert (worker["roles"], worker["requests"], worker["bytes_received"]) == ("epd", 0, 1 << 40)
    assert gateway.send("/metrics").data.endswith(b"\ntercet_requests_open 0.0\n")
