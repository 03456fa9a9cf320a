import numpy as np

from tercet_core import batch
from tests.support.oracle import oracle
from tests.support.requests import request
from tests.support.served import Setup, on_engine


@on_engine(
    Setup("llama", workers="pd", drafts=False), Setup("gemma3_text", workers="p,d", drafts=False, cuda_graphs=True)
)
def test_requests_that_read_a_common_prefix_together_equal_transformers(engine, monkeypatch):
    rng, together, share = np.random.default_rng(0), [0], batch._share_prefixes

    def counted(spans, table):
        result = share(spans, table)
        together.append(sum(int(added[0, batch.Span.QUERIES]) for added in result[1:]))
        return result

    monkeypatch.setattr(batch, "_share_prefixes", counted)
    starts = [rng.integers(0, 500, length).tolist() for length in (200, 150)]
    engine.generate_together([request(start, max_tokens=1) for start in starts])
    prompts = [
        starts[number % 2] + rng.integers(0, 500, rest).tolist() for number, rest in enumerate((60, 1, 3, 40, 0))
    ]
    asked = [request(prompt, max_tokens=64, stops={"ignore_eos": True}) for prompt in prompts]
    for each, response in zip(asked, engine.generate_together(asked), strict=True):
        oracle(engine.model).check(each, response.choices)
    assert max(together) == len(prompts)
