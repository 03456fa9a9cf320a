"""For tests that disturb a server: requests of every kind, and what must not change about their answers."""

import json
import random
import time
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from tercet_proto import inference_pb2 as api
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.video_files import film, scenes

_SCHEMA = json.dumps({"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "minItems": 12})


class _Near(float):
    """Batching changes the order of sums."""

    def __eq__(self, other):
        return abs(self - other) < 1e-3


def mixed_request(seed, length=48, **fields):
    """Greedy, sampled, several choices or beams; with or without images, videos, a grammar, penalties and logprobs."""
    chance = random.Random(seed)
    content = [f"Request {seed}: " + "tell me more. " * chance.randrange(6)]
    if chance.random() < 0.4:
        content.append(picture(seed, chance.choice([64, 96]), 64))
    if seed % 5 == 0:
        content.append(api.Part(video={"data": film(scenes(seed, 6), fps=2)}))
        fields["image_options"] = {"videos_kwargs": {"max_pixels": 8192}}
    sampling = {"temperature": 0.9, "top_k": 40, "seed": seed}
    fields |= [{}, {"sampling": sampling}, {"sampling": sampling, "n": 3}, {"width": 3}][seed % 4]
    if chance.random() < 0.3:
        fields["grammar"] = {"json_schema": _SCHEMA}
    elif chance.random() < 0.7:
        fields["stops"] = {"min_tokens": length // 2}
    if chance.random() < 0.3:
        fields["penalties"] = {"repetition": 1.2, "frequency": 0.3}
    if chance.random() < 0.3:
        fields["logprobs"] = 1
    return request(*content, max_tokens=chance.randint(length * 2 // 3, length), **fields)


def outcome(responses):
    """Of a stream, or of one whole response in a list: each choice's text, tokens, finish reasons and logprobs."""
    choices = defaultdict(lambda: ["", [], [], []])
    for response in responses:
        for piece in response.choices:
            choice = choices[piece.index]
            choice[0] += piece.text
            choice[1] += piece.tokens
            choice[2] += [piece.finish_reason] if piece.finish_reason else []
            choice[3] += [_Near(entry.logprob) for entry in piece.logprobs]
    return dict(choices), response.usage.prompt_tokens, response.usage.completion_tokens


def retries(served, cause):
    families = text_string_to_metric_families(served.stub.GetMetrics(api.GetMetricsRequest()).text)
    samples = [sample for family in families for sample in family.samples if sample.name == "tercet_retries_total"]
    return sum(sample.value for sample in samples if sample.labels["cause"] == cause)


def until(reached, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := reached()):
        assert time.monotonic() < deadline, f"Still not so after {seconds} s."
        time.sleep(0.005)
    return found
