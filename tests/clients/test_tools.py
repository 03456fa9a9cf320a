"""Outside tools, unchanged, against a real cluster."""

import json
from pathlib import Path

import pytest

from tests.support.models import SMOLLM, model_folder
from tests.support.served import Setup, on_cluster

pytestmark = [pytest.mark.clients, on_cluster(Setup(SMOLLM, workers="p,d"))]

# Model-written: a start, its possible endings, and the index of the right one.
CLOZES = [
    ("The capital of France is", ["Paris", "Rome", "a large river"], 0),
    ("Water freezes at zero degrees", ["of freedom", "Celsius", "north"], 1),
    ("Seventeen times three is", ["forty-one", "fifty-one", "sixty-one"], 1),
    ("A café au lait is coffee with", ["lemon", "crème brûlée", "milk"], 2),
    ("The opposite of hot is", ["cold", "warm", "heat"], 0),
    ("The sixth planet from the Sun is", ["Mars", "Jupiter", "Saturn"], 2),
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "endings", "doc_to_target": "right"},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "start"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": " {{endings[right]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
    },
}


def leaves(value):
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, list) else [value]


def test_lm_eval_scores_as_with_its_own_transformers_back_end(cluster, tool, tmp_path):
    rows = [json.dumps({"start": start, "endings": endings, "right": right}) for start, endings, right in CLOZES]
    (data := tmp_path / "clozes.jsonl").write_text("\n".join(rows))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    (tasks := tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():
        (tasks / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "start"} | source | task))

    def evaluate(back_end, arguments):
        words = ["--model", back_end, "--model_args", arguments, "--device", "cpu", "--batch_size", 4, "--log_samples"]
        tool("lm-eval", "run", *words, "--include_path", tasks, "--tasks", ",".join(TASKS), "--output_path", back_end)
        (summary,) = (tmp_path / back_end).rglob("results_*.json")
        results = json.loads(summary.read_text())["results"]
        scores = {
            (task, key): value
            for task in TASKS
            for key, value in results[task].items()
            if "stderr" not in key and "," in key
        }
        files = sorted((tmp_path / back_end).rglob("samples_*.jsonl"))
        answers = leaves(
            [json.loads(line)["filtered_resps"] for file in files for line in file.read_text().splitlines()]
        )
        return scores, [
            float(each) if each.lstrip("-")[:1].isdigit() and "." in each else each for each in map(str, answers)
        ]

    folder = model_folder(SMOLLM)
    ours = evaluate(
        "local-completions", f"model={SMOLLM},base_url={cluster.http_url}/v1/completions,tokenizer={folder}"
    )
    theirs = evaluate("hf", f"pretrained={folder},dtype=float32")
    assert len(ours[1]) == len(CLOZES) * 8 and ours[0]["choice", "acc,none"] >= 0.5
    assert ours[0] == pytest.approx(theirs[0], rel=1e-4)
    assert ours[1] == pytest.approx(theirs[1], abs=1e-3)


def test_langchain_chats_streams_parses_and_calls_tools_over_both_apis(cluster, tool):
    program = Path(__file__).with_name("langchain_program.py")
    chat, responses = json.loads(tool("python", program, f"{cluster.http_url}/v1", SMOLLM))
    for got in chat, responses:
        assert "Paris" in got["whole"] and got["streamed"] == got["whole"] and got["tokens"] > 0
        assert got["structured"] == "Paris" and got["after_call"]
        assert (got["call"]["name"], got["call"]["args"].keys()) == ("Capital", {"city"})


def test_guidellm_measures_a_load_without_an_error(cluster, tool, tmp_path):
    tool(
        "guidellm", "run", "--disable-progress",
        "--backend", f"kind=openai_http,target={cluster.http_url}",
        "--tokenizer", f"kind=huggingface_auto,model={model_folder(SMOLLM)}",
        "--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--profile", "kind=concurrent,streams=4",
        "--constraint", "kind=max_requests,count=12",
        "--output", "kind=json,path=report.json",
    )  # fmt: skip
    metrics = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (12, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 8
    assert metrics["time_to_first_token_ms"]["successful"]["mean"] > 0
