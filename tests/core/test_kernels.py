import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.unhurried
HERE = Path(__file__).parent
HOPPER_SHARED_BYTES = 227 * 1024


def run(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("checks", sorted(HERE.glob("*_checks.py")), ids=lambda path: path.stem)
def test_the_triton_kernels_equal_their_cpu_forms(checks):
    interpret = "0" if torch.cuda.is_available() else "1"
    assert " passed" in run("-m", "pytest", "-q", checks, TRITON_INTERPRET=interpret)


def test_every_kernel_compiles_for_hopper_and_attention_uses_its_tensor_cores():
    kernels = [json.loads(line) for line in run(HERE / "compile_for_hopper.py", TRITON_INTERPRET="0").splitlines()]
    names = [
        "_rms_norm",
        "_gate",
        "_thin_linear",
        "_quantise",
        "_thin_linear",
        "_rotate",
        "_attend",
        "_attend",
        "_merge",
        "_score",
        "_mask",
        "_draw",
        "_route",
        "_group",
        "_grouped_product",
        "_grouped_product",
        "_sum_shares",
        *["_route", "_grouped_product", "_grouped_product", "_sum_shares"],
        *["_convolve", "_advance", "_advance"] * 2,
        "_gated_norm",
    ]
    assert [kernel["name"] for kernel in kernels] == names
    assert all(kernel["shared"] <= HOPPER_SHARED_BYTES for kernel in kernels)
    with_products = ("_attend", "_grouped_product")
    assert all(kernel["tensor_cores"] for kernel in kernels if kernel["name"] in with_products)
    assert [kernel["tensor_cores"] for kernel in kernels if kernel["name"] == "_advance"] == [False, True] * 2
