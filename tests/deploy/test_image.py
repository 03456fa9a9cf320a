"""What can be known of deploy/Dockerfile without building it."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

from tests.support.chart import CHART, expand, render
from tests.support.programs import program, unavailable

ROOT = Path(__file__).parents[2]
STEPS = re.findall(r"^RUN (.*)", (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)
IPC_LOCK = 1 << 14


def step(word):
    [command] = [command for command in STEPS if word in command]
    return command


def test_the_build_context_makes_the_whole_wheel_and_the_list_of_dependencies(tmp_path):
    context, project = tmp_path / "context", tomllib.loads((ROOT / "pyproject.toml").read_text())
    context.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for command in (step("hatchling").partition("&&")[2], step("tomllib")):
        subprocess.run(command, shell=True, cwd=context, env=environment, check=True)
    [wheel] = (context / "dist").glob("*.whl")
    packages = {
        f"{Path(each).name}/__init__.py" for each in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    }
    assert packages <= set(zipfile.ZipFile(wheel).namelist())
    assert (context / "dependencies.txt").read_text().splitlines() == project["project"]["dependencies"]


def test_an_rdma_worker_that_is_not_root_keeps_ipc_lock_and_so_do_its_children():
    if os.getuid():
        unavailable("Only root can set a file capability.")
    manifests = render("--values", CHART / "examples" / "rdma.yaml")
    container, user = manifests.container("decode"), manifests.pod("decode")["securityContext"]["runAsUser"]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        variables = {each["name"]: each["value"] for each in container["env"] if "value" in each}
        variables["PATH"] = f"{folder}:/usr/bin:{Path(program('setcap')).parent}"
        subprocess.run(step("setcap").replace("/usr/local/bin", folder), shell=True, env=variables, check=True)
        Path(folder, "tercet").write_text(
            "#!/bin/sh\nawk '/CapEff/ {print $2}' /proc/self/status; echo $LD_LIBRARY_PATH"
        )
        Path(folder, "tercet").chmod(0o755)

        def start(*command):
            """As a container runtime does."""
            runtime = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--no-new-privs"]
            runtime += ["--bounding-set=-all,+ipc_lock"]
            effective, libraries = subprocess.check_output([*runtime, *command], env=variables, text=True).split()
            return int(effective, 16), libraries

        libraries = variables["LD_LIBRARY_PATH"]
        assert start("tercet") == (0, libraries)
        assert start(*(expand(word, variables) for word in container["command"])) == (IPC_LOCK, libraries)
