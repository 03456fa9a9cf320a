"""Users' logits processors, registered by name at start, in TensorRT-LLM's form or transformers'."""

import inspect
import itertools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from tercet_common.errors import StartError
from tercet_core.devices import upload

BoundProcessor = Callable[[torch.Tensor, np.ndarray], None]
"""Takes float32 scores [rows, width], to change in place, and int64 histories [rows, length], prompt included.
It may change those too."""

_FORMS = (
    "(req_id, logits, token_ids, stream_ptr[, client_id]) as in TensorRT-LLM, or (input_ids, scores) as in transformers"
)
_request_numbers = itertools.count(1)


class Processor:
    """A function or an instance serves all requests. A class gives each request an instance of its own."""

    def __init__(self, target: Any) -> None:
        self._make: Callable[[], Any] = target if inspect.isclass(target) else lambda: target
        self._parameters = _count_parameters(self._make())

    def bind(self, request_id: str) -> BoundProcessor:
        function = self._make()
        # TensorRT-LLM's req_id is an integer that no other request has; clients may repeat a request id.
        number = next(_request_numbers)

        def call_transformers(scores: torch.Tensor, histories: np.ndarray) -> None:
            _keep(function(upload(histories, scores.device), scores), scores)

        def call_tensorrt(scores: torch.Tensor, histories: np.ndarray) -> None:
            logits = scores.unsqueeze(1)
            stream = torch.cuda.current_stream(scores.device).cuda_stream if scores.is_cuda else None
            arguments = (number, logits, histories.tolist(), stream, request_id)
            _keep(function(*arguments[: self._parameters]), logits)

        return call_transformers if self._parameters == 2 else call_tensorrt


def load_processors(named: Mapping[str, str]) -> dict[str, Processor]:
    """`named` maps each name to "module:attr"."""
    processors = {}
    for name, path in named.items():
        try:
            if not all(path.partition(":")):
                raise ValueError("write it as NAME=module:attr")
            processors[name] = Processor(pkgutil.resolve_name(path))
        except Exception as error:  # Importing and constructing run the user's code.
            raise StartError(f"cannot load the logits processor {name}={path}: {error}", "logits_processor") from error
    return processors


def _count_parameters(function: Any) -> int:
    if not callable(function):
        raise TypeError(f"a {type(function).__name__} cannot be called; a processor takes {_FORMS}")
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        raise TypeError("a processor cannot be async")
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    required = sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
    # Two required parameters are transformers' form, whatever options follow them.
    for count in (2,) if required == 2 else (5, 4):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return count
    raise TypeError(f"it takes ({', '.join(signature.parameters)}), but a processor takes {_FORMS}")


def _keep(result: Any, scores: torch.Tensor) -> None:
    """A processor may return new scores instead of changing the ones it was given."""
    if result is None or result is scores:
        return
    if not isinstance(result, torch.Tensor) or result.shape != scores.shape:
        found = list(result.shape) if isinstance(result, torch.Tensor) else f"a {type(result).__name__}"
        raise TypeError(f"it returned {found}, not None or scores of shape {list(scores.shape)}")
    scores.copy_(result)
