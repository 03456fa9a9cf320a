from pathlib import Path

import torch

from tests.core.test_kernels import run


def test_the_recurrent_kernels_follow_the_equations_and_serve_a_model():
    checks, interpret = Path(__file__).parent / "recurrence_checks.py", "0" if torch.cuda.is_available() else "1"
    assert " passed" in run("-m", "pytest", "-q", checks, TRITON_INTERPRET=interpret)
