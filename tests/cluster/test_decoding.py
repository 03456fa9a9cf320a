"""Grammars, beams and image files over HTTP on e,p,d, and the examples of docs/decoding.md."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy as np
import openai
import pytest
import torch

from tercet_decode.processors import Processor
from tests.support.image_files import COLOURS, claiming, image_files, save
from tests.support.models import SMOLVLM
from tests.support.pictures import PHOTO, data_url, picture
from tests.support.processors import PROCESSORS
from tests.support.served import DEFAULT_SPLIT, Setup, on_cluster

SMALL = Setup("qwen3_vl", workers="e,p,d", grammar_timeout=3, logits_processor=PROCESSORS)
PAGE = (Path(__file__).parents[2] / "docs" / "decoding.md").read_text()


def chat(cluster, *content, **body):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in content[:-1]]
    messages = body.pop("messages", None) or [
        {"role": "user", "content": [*parts, {"type": "text", "text": content[-1]}]}
    ]
    plain = openai.DefaultHttpxClient(verify=False)  # loading certificates would take longer than most answers
    with openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="none", max_retries=0, http_client=plain) as client:
        return client.chat.completions.create(model=cluster.model, messages=messages, extra_body=body).choices


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def under(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def as_jpeg(data):
    return f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"


@on_cluster(DEFAULT_SPLIT, SMALL)
def test_a_photo_with_a_schema_and_four_beams_gives_valid_json(cluster):
    schema = fields(animal={"type": "string", "maxLength": 12}, legs={"type": "integer", "minimum": 0, "maximum": 8})
    body = {"use_beam_search": True, "n": 4, "max_tokens": 150, "response_format": under(schema)}
    choices = chat(cluster, data_url(PHOTO), "What animal is this? Answer in JSON.", **body)
    assert len({choice.message.content for choice in choices}) == 4
    for choice in choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert cluster.model != SMOLVLM or "cat" in choices[0].message.content.lower()


@on_cluster(SMALL)
@pytest.mark.parametrize("form", ["structures", "format"])
@pytest.mark.parametrize("search", [{}, {"use_beam_search": True, "best_of": 3}], ids=["greedy", "beams"])
def test_a_structural_tag_gives_calls_to_two_functions(cluster, form, search):
    schemas = {
        "weather": fields(city={"type": "string", "maxLength": 6}, unit={"enum": ["C", "F"]}),
        "clock": fields(hour={"type": "integer", "minimum": 0, "maximum": 23}),
    }
    items = [{"begin": f"<function={name}>", "schema": one, "end": "</function>"} for name, one in schemas.items()]
    tag = {"structures": items, "triggers": ["<function="]}
    if form == "format":
        tags = [item | {"content": {"type": "json_schema", "json_schema": item.pop("schema")}} for item in items]
        tag = {"format": {"type": "triggered_tags", "triggers": ["<function="], "tags": tags}}
    body = {"temperature": 0, "max_tokens": 300, "logits_processors": ["calling"], **search}
    [choice] = chat(cluster, "Call both.", response_format={"type": "structural_tag", **tag}, **body)
    calls = re.findall(r"<function=(\w+)>(.*?)</function>", choice.message.content, re.DOTALL)
    assert ([name for name, _ in calls], choice.finish_reason) == (["weather", "clock"], "stop")
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), schemas[name])


@on_cluster(SMALL)
def test_a_huge_one_of_is_stopped_while_other_requests_go_on(cluster):
    huge = {"oneOf": [fields(kind={"const": number}) for number in range(5000)]}
    with ThreadPoolExecutor(1) as thread:
        slow, answered = thread.submit(chat, cluster, "Pick.", response_format=under(huge)), 0
        while not slow.done():
            [choice] = chat(cluster, "Count.", structured_outputs={"regex": str(answered)})
            assert choice.message.content == str(answered)
            answered += 1
    assert isinstance(slow.exception(), openai.BadRequestError)
    assert "to compile" in slow.exception().message
    assert answered > 5


@on_cluster(SMALL)
def test_every_kind_of_image_file_gives_the_answer_of_the_picture_that_it_shows(cluster):
    def scores(url):
        [choice] = chat(cluster, url, "See.", temperature=0, max_tokens=1, logprobs=True, top_logprobs=5)
        return [top.logprob for top in choice.logprobs.content[0].top_logprobs]

    assert scores(data_url(picture(1))) != pytest.approx(scores(data_url(picture(2))), abs=1e-2)
    for name, (data, seen, exact) in image_files().items():
        answer = scores(as_jpeg(data))
        assert answer == pytest.approx(scores(data_url(save(seen))), abs=1e-4 if exact else 0.5), name
    wrapped = "data:image/png;charset=utf-8;base64," + base64.encodebytes(save(COLOURS)).decode()
    assert scores(wrapped) == pytest.approx(scores(data_url(save(COLOURS))), abs=1e-4)


@on_cluster(DEFAULT_SPLIT, SMALL)
def test_odd_sizes_and_broken_files_get_an_answer_or_the_cause(cluster):
    for size in ((1, 1), (26, 28), (1, 5000)):
        try:
            assert chat(cluster, data_url(picture(0, *size)), "See.", max_tokens=1)
        except openai.BadRequestError as error:
            assert size == (1, 5000) and "1x5000" in error.message
    for data, cause in ((PHOTO[: len(PHOTO) // 2], "truncated"), (claiming(9000, 9000), "9000x9000 pixels")):
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(cluster, as_jpeg(data), "See.")


@on_cluster(DEFAULT_SPLIT)
def test_the_pages_requests_do_what_it_says(cluster):
    bodies = [json.loads(block) for block in re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)]
    samples, beams, either, [event], [phone], [call] = (chat(cluster, **body) for body in bodies)
    assert len(samples) == 3
    assert [choice.message.content for choice in chat(cluster, **bodies[0])] == [c.message.content for c in samples]
    assert beams[0].score > beams[1].score
    assert sorted(choice.message.content for choice in either) == ["No.", "Yes."]
    schema = bodies[3]["response_format"]["json_schema"]["schema"]
    jsonschema.validate(json.loads(event.message.content), schema, format_checker=jsonschema.FormatChecker())
    assert re.fullmatch(r"\d{3}-\d{4}", phone.message.content)
    assert re.fullmatch(r'<function=light>{\s*"on": ?(true|false)\s*}</function>', call.message.content)


def test_the_pages_processor_does_what_it_says():
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names := {})
    scores = torch.zeros(2, 4)
    Processor(names["no_echo"]).bind("a")(scores, np.array([[0, 1], [0, 3]]))
    assert scores.isinf().nonzero().tolist() == [[0, 1], [1, 3]]
