"""The whole engine as a GPU runs it, but for the graphs: Triton's kernels, interpreted, in the padded step."""

import os
import subprocess
import sys

from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup


def test_a_mixed_batch_on_the_triton_kernels_equals_transformers():
    command = [sys.executable, "-c", f"from tests.engine.{__name__.rpartition('.')[2]} import serve; serve()"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def serve():
    """Triton reads its switch when it is imported, so this has a process of its own."""
    from tercet_core.batch import Batch
    from tests.support.engine import start_engine

    drafts, add_draft = [], Batch.add_draft
    Batch.add_draft = lambda *arguments: drafts.append(1) or add_draft(*arguments)
    asked = [
        request([5, 6, 7], max_tokens=4, logprobs=1, penalties={"repetition": 1.3}),
        request(list(range(19)), width=3, max_tokens=4),
        request([8], grammar={"regex": "qzqzqzqz"}, max_tokens=5),
        request(picture(1, 32, 32), max_tokens=3),
    ]
    with start_engine(Setup("qwen3_vl", workers="epd", cuda_graphs=True)) as engine:
        engine.assert_equals_transformers(asked)
    assert drafts
