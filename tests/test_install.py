"""Installed outside the checkout, `tercet serve` answers. The dependencies are borrowed from this environment."""

import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tomllib
import urllib.request
import venv
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.models import model_folder
from tests.support.oracle import oracle
from tests.support.pictures import data_url, picture
from tests.support.requests import request

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [Path(folder).name for folder in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
ONLY_TERCET = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*words):
    return subprocess.run(words, env=OUTSIDE, cwd="/", check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel(place):
    run(sys.executable, "-m", "pip", "wheel", *ONLY_TERCET, "--wheel-dir", place, ROOT)
    return next(place.glob("*.whl"))


def git_url(place):
    """Of a new repository that has the working tree as its one commit."""
    run("git", "init", "--quiet", "--bare", place / "tercet.git")
    git = ["git", "-C", ROOT, "--git-dir", place / "tercet.git", "--work-tree", ROOT]
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--no-gpg-sign", "--message", "All")
    return f"git+{(place / 'tercet.git').as_uri()}"


@pytest.mark.parametrize(("source", "model"), [(wheel, "qwen3_vl"), (git_url, "llama")])
def test_an_installed_tercet_serves(tmp_path, source, model):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python, own = home / "bin" / "python", next(home.glob("lib/*/site-packages"))
    # The .pth files in a borrowed folder are not read, so the editable checkout stays out of sight.
    (own / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", *ONLY_TERCET, "--ignore-installed", source(tmp_path))
    found = run(python, "-c", f"import importlib.util as u\nfor p in {PACKAGES}: print(u.find_spec(p).origin)")
    assert found.split() == [str(own / package / "__init__.py") for package in PACKAGES]

    images = [picture(1)] if oracle(model).processor else []
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    body = {
        "model": "installed",
        "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Hello"}]}],
        "max_tokens": 12,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    flags = [
        "--served-model-name",
        "installed",
        "--port",
        "0",
        "--grpc-port",
        "0",
        "--dtype",
        "float32",
        "--kv-cache-tokens",
        "1024",
    ]
    command = [home / "bin" / "tercet", "serve", model_folder(model), *flags]
    with subprocess.Popen(command, env=OUTSIDE, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next((found[0] for line in server.stdout if (found := re.search(r"http://[\d.:]+", line))), None)
            assert url, "The server exited without printing its address."
            headers = {"Content-Type": "application/json"}
            post = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
            with urllib.request.urlopen(post, timeout=60) as response:
                [choice] = json.load(response)["choices"]
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate(timeout=60)
    [expected] = oracle(model).generate(request(*images, "Hello", stops={"ignore_eos": True}))
    assert choice["token_ids"] == expected.tokens


def test_the_declared_dependencies_bring_everything_that_is_imported():
    brought, pending = set(), list(PROJECT["project"]["dependencies"])
    while pending:
        needed = Requirement(pending.pop())
        name = canonicalize_name(needed.name)
        if name not in brought and (not needed.marker or needed.marker.evaluate({"extra": ""})):
            brought.add(name)
            pending += importlib.metadata.requires(name) or []
    graph = grimp.build_graph(*PACKAGES, include_external_packages=True, cache_dir=None)
    imported = {module.partition(".")[0] for module in graph.modules} - {*PACKAGES, *sys.stdlib_module_names}
    owners = importlib.metadata.packages_distributions()
    assert "torch" in imported
    assert [name for name in imported if not brought & set(map(canonicalize_name, owners.get(name, [])))] == []
