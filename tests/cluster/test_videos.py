"""On clusters that other tests start too."""

import openai
import pytest

from tercet_proto import inference_pb2 as api
from tests.support.oracle import oracle
from tests.support.pictures import data_url, picture
from tests.support.requests import request
from tests.support.served import SMALL_SPLIT, SPARES, Setup, on_cluster
from tests.support.video_files import film, gif, scenes, video_url

OPTIONS = {"fps": 3, "videos_kwargs": {"size": {"shortest_edge": 1024, "longest_edge": 16384}}}
FILM, PICTURE = film(scenes(1, 25)), picture(1)
ASKED = request(api.Part(video={"data": FILM}), PICTURE, "What happens?", width=3, image_options=OPTIONS)


@on_cluster(
    Setup("qwen3_vl", workers="epd", prefill_chunk=7, cuda_graphs=False),
    Setup("qwen3_vl", workers="e,pd", prefill_chunk=17, cuda_graphs=True),
    SPARES,
)
def test_beams_on_a_video_and_an_image_equal_transformers(cluster):
    cluster.assert_equals_transformers([ASKED] * 2)


@on_cluster(SMALL_SPLIT)
def test_the_official_client_sends_a_video(cluster):
    def chat(file):
        content = [
            {"type": "video_url", "video_url": {"url": video_url(file)}},
            {"type": "image_url", "image_url": {"url": data_url(PICTURE)}},
            {"type": "text", "text": "What happens?"},
        ]
        more = {"use_beam_search": True, "return_token_ids": True, "mm_processor_kwargs": OPTIONS}
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(model="qwen3_vl", messages=messages, n=3, max_tokens=12, extra_body=more)

    with openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="unused", max_retries=0) as client:
        choices = [api.Choice(tokens=choice.token_ids, score=choice.score) for choice in chat(FILM).choices]
        oracle("qwen3_vl").check(ASKED, choices)
        assert len(chat(gif(scenes(2, 3, 33, 17))).choices) == 3
        with pytest.raises(openai.BadRequestError, match="only sound"):
            chat(film([], sound=1))
