"""Each file in examples/, as a user runs it against `make run`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.models import SMOLVLM
from tests.support.served import Setup, on_cluster

EXAMPLES = Path(__file__).parents[2] / "examples"
on_make_run = on_cluster(Setup(SMOLVLM, workers="e,p,d"))


def run(*words, cluster=None):
    where = {"TERCET_URL": cluster.http_url, "TERCET_ADDRESS": cluster.grpc_address} if cluster else {}
    done = subprocess.run([sys.executable, *words], env=os.environ | where, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_cluster_can_be_started_from_python():
    assert "Paris" in run(EXAMPLES / "embedded.py")


@on_make_run
def test_the_photo_shows_a_cat(cluster):
    assert re.fullmatch(r"animal='cat' indoors=(True|False)\n", run(EXAMPLES / "photo.py", cluster=cluster))


@on_make_run
def test_the_readmes_example_sees_the_cat(cluster, monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)
    [code] = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)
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
def test_the_commands_chat_report_and_answer_a_batch(cluster, tmp_path):
    flags = ["--image", EXAMPLES / "cat.jpg", "--low-detail", "--beams", "2", "--max-tokens", "16"]
    assert "cat" in run("-m", "tercet", "chat", "What animal is this?", *flags, cluster=cluster).lower()
    assert run("-m", "tercet", "status", cluster=cluster).count(" ready ") == 3
    run("-m", "tercet", "batch", EXAMPLES / "batch.jsonl", output := tmp_path / "results.jsonl", cluster=cluster)
    bodies = {each["custom_id"]: each["response"]["body"] for each in map(json.loads, output.read_text().splitlines())}
    assert bodies["sky"]["choices"][0]["message"]["content"] and len(bodies["story"]["choices"]) == 2
    assert re.fullmatch(r"\d{4}", bodies["year"]["output"][0]["content"][0]["text"])
