"""Bringing log-probabilities, and each row's likeliest tokens, from the device into messages."""

from torch import Tensor

from tercet_core.devices import download
from tercet_proto import inference_pb2 as api


class Alternatives:
    """Read it once the device has caught up."""

    def __init__(self, logprobs: Tensor, most: int) -> None:
        top = logprobs.topk(min(most, logprobs.shape[1]))
        self._tokens, self._values = download(top.indices), download(top.values)

    def of(self, row: int, count: int) -> list[api.Logprob]:
        pairs = zip(self._tokens[row, :count].tolist(), self._values[row, :count].tolist(), strict=True)
        return [api.Logprob(token=token, logprob=value) for token, value in pairs]
