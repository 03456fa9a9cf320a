import subprocess
import sys

from tercet import compose
from tercet_core.kernels.launch import Kernel
from tests.support.models import model_folder
from tests.support.served import Setup


def test_an_encoder_on_a_cpu_has_its_kernels_compiled_before_its_first_request():
    for kernel in Kernel.all:
        vars(kernel).pop("compiled", None)
    worker = compose.build_worker(Setup("bart").settings(), model_folder("bart"), "e-warm", "e", None, 1 << 30)
    worker._site.transfers.close()
    assert Kernel.all and all("compiled" in vars(kernel) for kernel in Kernel.all)


def test_a_worker_without_an_encoder_imports_nothing_that_only_images_need():
    code = """
import os, pathlib, sys
from tercet.compose import Settings, build_worker
settings = Settings(model=sys.argv[1], kv_cache_tokens=256)
build_worker(settings, pathlib.Path(settings.model), "pd", "pd", None, 1 << 30)
print({"torchvision", "torch._dynamo", "transformers.modeling_utils"} & set(sys.modules), flush=True)
os._exit(0)
"""
    output = subprocess.check_output([sys.executable, "-c", code, model_folder("qwen3_vl")], text=True)
    assert output.splitlines()[-1] == "set()"
