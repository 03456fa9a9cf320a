from tercet import compose
from tercet_core.kernels import attention_cpu
from tests.support.models import model_folder
from tests.support.served import Setup


def test_an_encoder_on_a_cpu_has_its_attention_compiled_before_its_first_request():
    attention_cpu.kernel.cache_clear()
    worker = compose.build_worker(Setup("bart").settings(), model_folder("bart"), "e-warm", "e", None, 1 << 30)
    worker._site.transfers.close()
    assert attention_cpu.kernel.cache_info().currsize == 1
