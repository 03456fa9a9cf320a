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
