"""What the pages show, given to the real parsers. tests/cluster/test_examples.py runs what needs a server."""

import json
import os
import re
import shlex
import subprocess
import sys
from itertools import pairwise

import pytest
import typer
import yaml

from bench.__main__ import _arguments as bench_arguments
from tercet import cli
from tercet.bench.workloads import choose
from tercet.config import make_settings, read_config
from tercet_common.settings import Settings
from tercet_proto import inference_pb2 as api
from tests.support.chart import render
from tests.support.docs import FENCED, PAGES, ROOT, blocks, commands, text

COMMANDS = typer.main.get_command(cli.app).commands
# How many examples of Python and JSON a page has, and the test that runs them.
RUN_BY = {
    "README.md": (1, "tests/cluster/test_examples.py"),
    "docs/api.md": (2, "tests/cluster/test_examples.py"),
    "docs/decoding.md": (7, "tests/cluster/test_decoding.py"),
    "docs/models.md": (1, "tests/test_docs.py"),
    "docs/monitoring.md": (1, "tests/test_docs.py"),
    "docs/tools.md": (1, "tests/engine/test_tools.py"),
}


def prose(page):
    return FENCED.sub("", text(page))


def shown(*start):
    return [words for page in PAGES for words in commands(page, *start)]


def test_every_example_has_a_test_that_runs_it():
    counts = {page: count for page in PAGES if (count := len(blocks(page, "python", "json")))}
    assert counts == {page: count for page, (count, _) in RUN_BY.items()}
    assert all(page.removeprefix("docs/") in text(test) for page, (_, test) in RUN_BY.items())


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


@pytest.mark.parametrize("page", sorted(set(PAGES) - {"docs/kubernetes.md", "docs/performance.md"}))
def test_every_flag_in_the_text_is_one_of_tercets(page):
    words = prose(page)
    if page == "docs/migrating.md":  # the first two of three columns are other servers'
        words = re.sub(r"^\|[^|\n]*\|[^|\n]*\|(?=.*\|)", "", words, flags=re.MULTILINE)
    known = {flag for each in COMMANDS.values() for one in each.params for flag in (*one.opts, *one.secondary_opts)}
    spans = [span for span in re.findall(r"`([^`]*)`", words) if span.startswith(("--", "tercet "))]
    assert set(re.findall(r"--[\w-]+", " ".join(spans))) <= known | {"--help"}


@pytest.mark.parametrize("words", shown("tercet"), ids=" ".join)
def test_a_tercet_command_is_understood(words, tmp_path, monkeypatch):
    _, name, *arguments = words
    monkeypatch.chdir(ROOT)
    if "--config" in arguments:
        (tmp_path / "cluster.yaml").write_text(*blocks("docs/operations.md", "yaml"))
        monkeypatch.chdir(tmp_path)
    given = COMMANDS[name].make_context(name, list(arguments)).params
    if name == "bench":
        assert choose(given["scale"], given["workloads"], {})
    elif name in ("serve", "worker", "head", "router", "gateway"):
        hosts = []
        monkeypatch.setattr(cli.logs, "configure", lambda *_: None)
        monkeypatch.setattr(cli, "_run", lambda host, _: hosts.append(host))
        cli.app([name, *arguments], standalone_mode=False)
        [host] = hosts
        assert host._workers() != [] or name not in ("serve", "worker")


@pytest.mark.parametrize("words", shown("make"), ids=" ".join)
def test_a_make_command_has_its_target_and_the_benchmark_its_arguments(words, monkeypatch):
    alone = {"PATH": os.environ["PATH"]}  # `make test` would pass on its own ARGS
    dry = subprocess.check_output([*words, "--dry-run", "PYTHON=python"], cwd=ROOT, env=alone, text=True)
    for line in re.findall(r"^python -m (bench(?: .*)?)$", dry, re.MULTILINE):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        assert bench_arguments().works


def test_the_example_config_and_the_tables_of_settings_name_real_ones(tmp_path):
    (file := tmp_path / "cluster.yaml").write_text(*blocks("docs/operations.md", "yaml"))
    assert make_settings(read_config(file)).max_model_len == 16384
    tables = re.findall(r"^\| Setting \|.*\n((?:\|.*\n)+)", "".join(map(prose, PAGES)), re.MULTILINE)
    named = set(re.findall(r"^\| `(\w+)`", "".join(tables), re.MULTILINE))
    assert named and named <= Settings.model_fields.keys()


def test_the_chart_takes_the_pages_values_and_flags(tmp_path, monkeypatch):
    page, flags = "docs/kubernetes.md", []
    for words in commands(page, "helm") + commands(page, "--set-file"):
        flags += [word for pair in pairwise(words) if pair[0].startswith("--set") for word in pair]
    for name in ("ban.py", "chat.jinja"):
        (tmp_path / name).write_text(f"# {name}")
    monkeypatch.chdir(tmp_path)
    made = render(*flags, **yaml.safe_load(blocks(page, "yaml")[0]))
    assert "short" in made.templates()
    (file := tmp_path / "config.yaml").write_text(made.config("decode"))
    settings = make_settings(read_config(file))
    assert (settings.tensor_parallel, settings.logits_processor) == (2, {"ban": "ban:processor"})


def test_all_yaml_is_well_formed():
    assert all(isinstance(yaml.safe_load(block), dict) for page in PAGES for block in blocks(page, "yaml"))


def test_the_timings_shown_have_the_fields_of_real_ones():
    timings = json.loads("{" + "".join(blocks("docs/monitoring.md", "json")) + "}")["timings"]
    fields = api.GenerateResponse.DESCRIPTOR.fields_by_name["timings"].message_type.fields_by_name
    assert {name for timing in timings for name in timing} == set(fields)


def test_the_family_shown_is_the_one_in_the_source():
    [example] = blocks("docs/models.md", "python")
    assert example in text("core/tercet_core/models/families/qwen2.py")
