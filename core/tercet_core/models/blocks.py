"""The small parts that models are made of. Each takes its weights from the checkpoint as it is built."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tercet_common.errors import StartError
from tercet_core.kernels.linear import Norm, is_thin, thin_linear
from tercet_core.kernels.pointwise import gate, rms_norm
from tercet_core.kernels.rotary import Turn
from tercet_core.models.weights import Weights

_GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
_OTHER_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu_,
    "silu": F.silu,
    "quick_gelu": lambda x: x.mul_((1.702 * x).sigmoid_()),
}
_ROPE_KINDS = ("default", "linear", "llama3", "yarn")


def check_activation(name: str) -> str:
    if name not in (known := [*_GELUS, *_OTHER_ACTIVATIONS]):
        raise StartError(f"The activation {name} is not supported. Use a model with one of: {', '.join(known)}.")
    return name


class Linear:
    """On a CPU the weight is packed for oneDNN, which is two to three times as fast as torch's default there."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.size = weight.numel()
        self._bias = bias
        self._packed = weight.is_cpu and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16) if self._packed else weight

    @staticmethod
    def load(weights: Weights, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> "Linear":
        """Several projections of the same input become one."""
        weight = torch.cat([weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        biases = [weights.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return Linear(weight, torch.cat(biases) if bias else None)

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        if self._fuses(x):
            return thin_linear(x, self._weight, norm)
        if norm:
            x = rms_norm(x, *norm)
        if self._packed:
            return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return F.linear(x, self._weight, self._bias)

    def _fuses(self, x: Tensor) -> bool:
        return not self._packed and self._bias is None and is_thin(x)

    def gated(self, x: Tensor, norm: Norm | None, gelu: bool) -> Tensor:
        return thin_linear(x, self._weight, norm, gelu) if self._fuses(x) else gate(self(x, norm), gelu)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """May change `residual` in place."""
        if self._fuses(x):
            return thin_linear(x, self._weight, residual=residual)
        if self._packed or self._bias is not None:
            return self(x).add_(residual)
        return residual.addmm_(x, self._weight.T)

    def activated(self, x: Tensor, activation: str) -> Tensor:
        if activation not in _GELUS:
            return _OTHER_ACTIVATIONS[activation](self(x))
        if self._packed:
            return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "gelu", [], _GELUS[activation])
        if x.is_cuda and self._bias is not None and _GELUS[activation] == "tanh":
            return torch._addmm_activation(self._bias, x, self._weight.T, use_gelu=True)  # cuBLAS's epilogue
        return F.gelu(self(x), approximate=_GELUS[activation])


class LayerNorm:
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        self._arguments = ((size,), weights.take("weight", size), weights.take("bias", size), eps)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, *self._arguments)


class GatedMLP:
    def __init__(self, up: Linear, down: Linear, activation: str) -> None:
        if activation != "silu" and _GELUS.get(activation) != "tanh":
            raise StartError(f"The activation {activation} is not supported in a gated MLP; silu and tanh GELU are.")
        self._up = up
        self.down = down
        self._gelu = activation != "silu"

    def inner(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self._up.gated(x, norm, self._gelu)


class GeluMLP:
    def __init__(self, weights: Weights, names: tuple[str, str], sizes: tuple[int, int, int], activation: str) -> None:
        self.up = Linear.load(weights, sizes[0], {names[0]: sizes[1]}, bias=True)
        self.down = Linear.load(weights, sizes[1], {names[1]: sizes[2]}, bias=True)
        self._activation = check_activation(activation)

    def inner(self, x: Tensor) -> Tensor:
        return self.up.activated(x, self._activation)


def check_rope(config: Any) -> None:
    if (kind := config.rope_parameters["rope_type"]) not in _ROPE_KINDS:
        raise StartError(f"The rope kind {kind!r} is not supported. Use a model with one of: {', '.join(_ROPE_KINDS)}.")


class Rotary:
    def __init__(self, config: Any, width: int, device: torch.device, axes: Tensor | None = None) -> None:
        """`axes` says which axis of the positions each frequency reads. Default: the first."""
        rope = config.rope_parameters
        if rope["rope_type"] == "default":
            frequencies, self._scale = default_frequencies(rope["rope_theta"], width), 1.0
        else:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        self._frequencies = frequencies.to(device)
        self._axes = None if axes is None else axes.to(device)

    def __call__(self, positions: Tensor) -> Turn:
        """`positions` is [axes, tokens]."""
        places = positions.T[:, :1] if self._axes is None else positions.T.index_select(1, self._axes)
        return Turn.of(places * self._frequencies, self._scale)


def default_frequencies(base: float, width: int) -> Tensor:
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
