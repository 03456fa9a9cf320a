"""Outside programs. A test that lacks one is skipped, except under .ci/run, where it fails."""

import os
import shutil
import sys
from pathlib import Path

import pytest


def unavailable(reason):
    (pytest.fail if os.environ.get("TERCET_TESTS_STRICT") else pytest.skip)(reason)


def program(name):
    """Its path. The pinned one from tests/programs.txt comes before the machine's own."""
    folders = [str(Path(sys.prefix, "tools", "bin")), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders)) or unavailable(
        f"{name} is not installed; .ci/run shows where it comes from."
    )
