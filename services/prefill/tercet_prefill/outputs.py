"""What prefill does with the hidden rows of a step."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from tercet_core.devices import download, upload
from tercet_core.logprobs import Alternatives
from tercet_core.runner import Runner
from tercet_proto import inference_pb2 as api

_ROWS_AT_ONCE = 256  # bounds the memory that logits take


class Outputs:
    def __init__(self, runner: Runner, vocabulary: int) -> None:
        self._runner = runner
        self._vocabulary = vocabulary

    def keep_final_rows(self, hidden: Tensor, rows: list[int], pages: list[int]) -> None:
        source, target = upload(np.array([rows, pages]), hidden.device)
        self._runner.final_rows[target] = hidden[source]

    def score(self, hidden: Tensor, row: int, following: np.ndarray, top: int) -> Callable[[], list[api.Logprob]]:
        """Score the tokens that follow the rows from `row` on. Call the result once the device has caught up."""
        parts = []
        for start in range(0, len(following), _ROWS_AT_ONCE):
            self._runner.beat()
            tokens = following[start : start + _ROWS_AT_ONCE].astype(np.int64)
            logprobs = self._runner.logits(hidden[row + start :][: len(tokens)]).float().log_softmax(1)
            own = logprobs.gather(1, upload(tokens, hidden.device)[:, None])[:, 0]
            parts.append((tokens, download(own), Alternatives(logprobs[:, : self._vocabulary], top)))
        return lambda: [
            api.Logprob(token=token, logprob=value, top=others.of(place, top))
            for tokens, values, others in parts
            for place, (token, value) in enumerate(zip(tokens.tolist(), values.tolist(), strict=True))
        ]
