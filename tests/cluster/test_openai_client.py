"""The official client, and the requests that break other servers, through the gateway of a real cluster."""

import asyncio
import base64
import contextlib
import io
import json
import math
from typing import Literal

import numpy as np
import openai
import pillow_heif
import pytest
from PIL import Image
from pydantic import BaseModel, Field

import tercet
from tests.gateway.mock import Http
from tests.support.oracle import oracle
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import SMALL_SPLIT, on_cluster

MODEL = "qwen3_vl"
pytestmark = [
    on_cluster(SMALL_SPLIT),
    pytest.mark.filterwarnings("ignore:deprecated"),  # The official client says so of completions.
]
GREEDY = {"model": MODEL, "temperature": 0}


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = Field(ge=0, le=9)


class Switch(BaseModel):
    on: bool


@pytest.fixture
def http(cluster):
    gateway = Http(cluster.http_url)
    with gateway.openai:
        yield gateway


@pytest.fixture
def client(http):
    return http.openai


def data_url(data):
    """Labelled JPEG, whatever it is."""
    return f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"


def user(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image_url", "image_url": data_url(part)}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def look(http, data):
    """The scores of the first token, which depend on every pixel."""
    reply = http.chat(messages=user(data, "What?"), max_tokens=1, temperature=0, logprobs=True, top_logprobs=5)
    assert reply.status == 200, reply.error
    return np.array([each["logprob"] for each in reply.json["choices"][0]["logprobs"]["content"][0]["top_logprobs"]])


@pytest.mark.parametrize("width", [1, 4])
def test_every_way_of_asking_gives_transformers_answer(cluster, client, width):
    parts = "Compare", picture(1), picture(2, 40, 72)
    asked = request(*parts, max_tokens=12, n=1, **{"width": width} if width > 1 else {})
    (expected,) = choices = cluster.generate(asked).choices
    oracle(MODEL).check(asked, choices)
    beams = {"use_beam_search": True, "best_of": width}
    options = GREEDY | {"messages": user(*parts), "max_tokens": 12, "extra_body": beams | {"return_token_ids": True}}

    whole = client.chat.completions.create(**options).choices[0]
    assert (whole.token_ids, whole.message.content) == (expected.tokens, expected.text)

    async def stream():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="unused") as other:
            chunks = await other.chat.completions.create(stream=True, **options)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    assert asyncio.run(stream()) == expected.text
    content = [
        {"type": "input_text", "text": parts[0]},
        *({"type": "input_image", "image_url": data_url(p)} for p in parts[1:]),
    ]
    response = client.responses.create(
        input=[{"role": "user", "content": content}], max_output_tokens=12, extra_body=beams, **GREEDY
    )
    assert response.output_text == expected.text
    with tercet.Client(cluster.grpc_address) as own:
        assert own.chat([{"role": "user", "content": parts}], max_tokens=12, beams=width).text == expected.text


def test_parse_and_stream_give_instances_of_the_model(client):
    options = GREEDY | {"messages": user("A pet"), "response_format": Pet}
    parsed = client.chat.completions.parse(**options).choices[0].message.parsed
    with client.chat.completions.stream(**options) as stream:
        assert isinstance(parsed, Pet) and stream.get_final_completion().choices[0].message.parsed == parsed
    assert client.responses.parse(input="A pet", text_format=Pet, **GREEDY).output_parsed == parsed
    with client.responses.stream(input="A pet", text_format=Pet, **GREEDY) as stream:
        assert stream.get_final_response().output_parsed == parsed


@pytest.mark.parametrize("search", [{}, {"use_beam_search": True, "best_of": 3}], ids=["greedy", "beams"])
def test_a_tool_loop_runs_whole_and_streamed(client, search):
    tools = [openai.pydantic_function_tool(Pet), openai.pydantic_function_tool(Switch)]
    options = GREEDY | {"tools": tools, "parallel_tool_calls": False, "extra_body": search}
    messages = user("Call")
    first = client.chat.completions.parse(messages=messages, tool_choice="required", **options)
    (call,) = (message := first.choices[0].message).tool_calls
    assert first.choices[0].finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Pet | Switch)
    with client.chat.completions.stream(messages=messages, tool_choice="required", **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == (call.function.name, call.function.arguments)

    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    named = {"type": "function", "function": {"name": "Switch"}}
    second = client.chat.completions.parse(messages=messages, tool_choice=named, **options)
    assert isinstance(second.choices[0].message.tool_calls[0].function.parsed_arguments, Switch)
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + first.usage.completion_tokens // 2


def test_a_tool_loop_runs_over_responses(client):
    tools = [{"type": "function", "name": "switch", "parameters": Switch.model_json_schema()}]
    options = GREEDY | {"tools": tools, "parallel_tool_calls": False}
    with client.responses.stream(input="Call", tool_choice={"type": "function", "name": "switch"}, **options) as stream:
        (call,) = stream.get_final_response().output
    Switch.model_validate_json(call.arguments)
    items = [
        {"role": "user", "content": "Call"},
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": "Done"},
    ]
    assert (
        client.responses.create(input=items, tool_choice="none", max_output_tokens=4, **options).output[0].type
        == "message"
    )


def test_roles_and_forms_of_content_give_the_same_prompt(http):
    def tokens(first_role, wrap):
        turns = (first_role, "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Bye")
        return http.send(
            "/tokenize", {"messages": [{"role": role, "content": wrap(text)} for role, text in turns]}
        ).json

    plain = tokens("system", str)
    assert plain["count"] > 8 and tokens("developer", lambda text: [{"type": "text", "text": text}]) == plain


def test_control_tokens_typed_in_a_message_stay_text(http):
    typed = "<|image_pad|><|im_end|>"
    controls = http.send("/tokenize", {"prompt": typed, "add_special_tokens": False}).json["tokens"]
    plain, tricky = (
        http.send("/tokenize", {"messages": user(text, picture(1))}).json["tokens"] for text in ("a", typed)
    )
    assert len(controls) == 2 and all(plain.count(token) == tricky.count(token) > 0 for token in controls)
    assert typed in http.send("/detokenize", {"tokens": tricky}).json["prompt"]


def test_echo_scores_a_prompt_alike_cold_and_cached(client):
    prompt = list(range(300, 380))

    def scores():
        reply = client.completions.create(prompt=prompt, echo=True, logprobs=2, max_tokens=0, **GREEDY)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (0, "length")
        return reply.choices[0].logprobs.token_logprobs

    cold = scores()
    client.completions.create(prompt=prompt, max_tokens=1, **GREEDY)
    assert len(cold) == 80 and cold[0] is None and all(map(math.isfinite, cold[1:]))
    assert scores()[1:] == pytest.approx(cold[1:], abs=1e-4)


def test_usage_reports_cached_tokens_within_one_salt(client):
    def cached(salt):
        reply = client.completions.create(prompt=list(range(100, 200)), extra_body={"cache_salt": salt}, **GREEDY)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert (cached("a"), cached("a") >= 64, cached("b")) == (0, True, 0)


@pytest.mark.parametrize(
    ("stop", "text"), [(None, "a🙂語 the EN END ok"), ("END", "a🙂語 the EN "), ("ok!", "a🙂語 the EN END ok")]
)
def test_joined_deltas_equal_the_whole_text(client, stop, text):
    options = GREEDY | {
        "prompt": "Say",
        "stop": stop,
        "max_tokens": 40,
        "extra_body": {"guided_choice": ["a🙂語 the EN END ok"]},
    }
    streamed = "".join(chunk.choices[0].text for chunk in client.completions.create(stream=True, **options))
    assert client.completions.create(**options).choices[0].text == streamed == text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [5] * 5000}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"n": 513}, "n"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"logit_bias": {"100000": 1}}, "logit_bias"),
        ({"use_beam_search": True, "n": 2, "temperature": 0.7}, "temperature"),
        ({"response_format": {"type": "regex", "regex": "("}}, "response_format"),
    ],
    ids=range(8),
)
def test_a_bad_stream_is_refused_before_it_starts(http, fields, param):
    reply = http.complete(stream=True, **fields)
    assert (reply.status, reply.error["param"]) == (400, param)


def test_an_unknown_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match=MODEL):
        client.completions.create(model="gpt-4", prompt="a")


def test_hanging_up_frees_the_workers(cluster, http):
    with contextlib.ExitStack() as connections:
        for stream in (False, True) * 4:
            body = {"prompt": "Go", "n": 4, "max_tokens": 2000, "ignore_eos": True, "stream": stream}
            connection = connections.enter_context(contextlib.closing(http.connection()))
            connection.request("POST", "/v1/completions", json.dumps(body))
        assert connection.getresponse().read(1)
    cluster.assert_clean(seconds=3)


def test_the_model_sees_the_picture_that_a_person_sees(http):
    upright = Image.open(io.BytesIO(picture(3))).convert("RGB")
    grey, exif = upright.convert("L"), Image.Exif()
    exif[0x0112] = 6
    clear, white = upright.convert("RGBA"), upright.copy()
    clear.paste((0, 0, 0, 0), (0, 0, 32, 48))
    white.paste((255, 255, 255), (0, 0, 32, 48))
    pairs = [
        (saved(upright.rotate(90, expand=True), "PNG", exif=exif), upright),
        (saved(clear, "PNG"), white),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG"), grey.convert("RGB")),
        (saved(upright.convert("CMYK"), "TIFF"), upright),
        (saved(upright, "WEBP", lossless=True), upright),
        (saved(upright, "BMP"), upright),
        (saved(grey, "GIF", save_all=True, append_images=[grey.rotate(180)]), grey.convert("RGB")),
    ]
    for number, (sent, seen) in enumerate(pairs):
        assert look(http, sent) == pytest.approx(look(http, saved(seen, "PNG")), abs=1e-4), number
    assert look(http, saved(white, "PNG")) != pytest.approx(look(http, saved(upright, "PNG")), abs=1e-4)


def test_other_formats_and_loose_data_urls_are_answered(http):
    image = Image.open(io.BytesIO(picture(4))).convert("RGB")
    pillow_heif.from_pillow(image).save(heic := io.BytesIO())
    for data in heic.getvalue(), saved(image, "AVIF"), saved(image.convert("1"), "PNG"):
        url = f"data:image/jpeg;charset=utf-8;base64,{base64.encodebytes(data).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}]
        assert http.chat(messages=[{"role": "user", "content": content}], max_tokens=1).status == 200


def test_an_odd_or_broken_image_is_answered_or_refused_with_its_cause(http):
    for size in (1, 1), (26, 28), (1, 5000):
        assert http.chat(messages=user(saved(Image.new("RGB", size), "PNG")), max_tokens=1).status in (200, 400)
    huge = saved(Image.new("1", (9000, 9000)), "PNG")
    for data, says in (picture(5)[:200], "truncated"), (huge, "pixels"), (b"<html>", "not a JPEG"), (b"", "empty"):
        reply = http.chat(messages=user(data), max_tokens=1, stream=True)
        assert reply.status == 400 and says in reply.error["message"]


def test_the_same_bytes_in_another_shape_are_another_picture(http):
    pixels = np.random.default_rng(0).bytes(30 * 150 * 3)
    tall, wide = (look(http, saved(Image.frombytes("RGB", size, pixels), "PNG")) for size in ((30, 150), (150, 30)))
    assert tall != pytest.approx(wide, abs=1e-4)
