"""The quick part of tests/rehearsal."""

import os
import subprocess
import sys

import pytest


@pytest.mark.unhurried
def test_the_engine_equals_transformers_on_a_pretended_gpu():
    command = [sys.executable, "-m", "pytest", "tests/rehearsal", "-k", "not family"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
