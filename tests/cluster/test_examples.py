"""Each file in examples/, and the examples of the README and the API reference, as a user runs them."""

import json
import os
import re
import subprocess
import sys

import openai

from tests.support.docs import ROOT, blocks, commands
from tests.support.programs import program
from tests.support.served import DEFAULT_SPLIT, SMALL_SPLIT, on_cluster
from tests.support.video_files import film, scenes, video_url

EXAMPLES, API = ROOT / "examples", "docs/api.md"
on_make_run = on_cluster(DEFAULT_SPLIT)


def run(*words, cluster=None, cwd=ROOT, input=""):
    where = {"TERCET_URL": cluster.http_url, "TERCET_ADDRESS": cluster.grpc_address} if cluster else {}
    done = subprocess.run(
        [sys.executable, *words], env=os.environ | where, cwd=cwd, input=input, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_cluster_can_be_started_from_python():
    assert "Paris" in run(EXAMPLES / "embedded.py")


@on_make_run
def test_the_photo_shows_a_cat(cluster):
    assert re.fullmatch(r"animal='cat' indoors=(True|False)\n", run(EXAMPLES / "photo.py", cluster=cluster))


@on_make_run
def test_the_readmes_example_sees_the_cat(cluster):
    [code] = blocks("README.md", "python")
    assert "cat" in run("-c", code.replace("http://127.0.0.1:8000", cluster.http_url)).lower()


@on_make_run
def test_the_tool_loop_makes_a_call_and_then_answers(cluster):
    call, answer = run(EXAMPLES / "tool_loop.py", cluster=cluster).split("\n", 1)
    assert call in ("Weather(city=Oslo)", "Weather(city=Lima)") and answer.strip()


@on_make_run
def test_the_python_client_gets_beams_and_an_ordered_batch(cluster):
    output = run(EXAMPLES / "python_client.py", cluster=cluster)
    assert len(re.findall(r"^-\d\.\d\d ", output, re.MULTILINE)) == 2
    assert output.endswith("Is this a cat? Yes.\nIs this a train? No.\n")


@on_make_run
def test_the_references_python_example_sees_the_cat(cluster):
    [code] = blocks(API, "python")
    assert run("-c", code.replace("127.0.0.1:50051", cluster.grpc_address)) == "{'animal': 'cat'}\n"


@on_make_run
def test_the_references_grpcurl_gets_a_beam(cluster):
    [[_, *words]] = commands(API, "grpcurl")
    words[words.index("127.0.0.1:50051")] = cluster.grpc_address
    [choice] = json.loads(subprocess.check_output([program("grpcurl"), *words]))["choices"]
    assert choice["text"] and choice["score"] < 0


@on_make_run
def test_the_references_commands_chat_report_and_answer_a_batch(cluster, tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)

    def tercet(name, flag=None, **more):
        words = next(words for words in commands(API, "tercet", name) if flag is None or flag in words)
        return run("-m", *words, cluster=cluster, cwd=tmp_path, **more)

    question = "Is the sea wet? Answer in one word."
    assert tercet("chat", input=question) == run("-m", "tercet", "chat", question, cluster=cluster) != "\n"
    assert "cat" in tercet("chat", "--image").lower()
    assert tercet("status").count(" ready ") == 3
    tercet("batch")
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    bodies = {each["custom_id"]: each["response"]["body"] for each in results}
    assert bodies["sky"]["choices"][0]["message"]["content"] and len(bodies["story"]["choices"]) == 2
    assert re.fullmatch(r"\d{4}", bodies["year"]["output"][0]["content"][0]["text"])


@on_cluster(SMALL_SPLIT)
def test_the_references_video_message_and_command_get_the_same_answer(cluster, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(clip := film(scenes(1, 25)))
    [block] = blocks(API, "json")
    message = json.loads(block.replace("data:video/mp4;base64,...", video_url(clip)))
    with openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="none") as client:
        reply = client.chat.completions.create(model="qwen3_vl", messages=[message], max_tokens=32, temperature=0)
    [words] = (words for words in commands(API, "tercet", "chat") if "--video" in words)
    answer = reply.choices[0].message.content
    assert answer and run("-m", *words, cluster=cluster, cwd=tmp_path).split() == answer.split()
