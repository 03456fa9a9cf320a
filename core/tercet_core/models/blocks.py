"""The small parts that models are made of. Each takes its weights from the checkpoint as it is built."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.kernels import fp8
from tercet_core.kernels.linear import Norm, is_thin, thin_linear
from tercet_core.kernels.linear_cpu import CURVES, Panels, packed_bfloat16
from tercet_core.kernels.pointwise import gate, rms_norm
from tercet_core.models.weights import Weights
from tercet_core.parallel.shard import Cut, Shard, Size

_GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
_OTHER_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu_,
    "silu": F.silu,
    "quick_gelu": lambda x: x.mul_((1.702 * x).sigmoid_()),
}


def check_activation(name: str) -> str:
    if name not in (known := [*_GELUS, *_OTHER_ACTIVATIONS]):
        raise StartError(f"The activation {name} is not supported. Use a model with one of: {', '.join(known)}.")
    return name


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None, in_fp8: bool = False) -> None:
        self.size = weight.numel()
        self._bias, self._scales, self._weight = bias, None, weight.new_empty(0)
        self._panels: Panels | None = None
        self._packed: Callable[[Tensor], Tensor] | None = None
        if in_fp8 and fp8.fits(weight):
            self._weight, self._scales = fp8.quantise(weight)
            self._packed = partial(fp8.product, weight=self._weight, scales=self._scales, bias=bias)
        elif Panels.take(weight):
            self._panels = Panels(weight, bias)
        elif weight.is_cpu and weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            self._packed = packed_bfloat16(weight, bias)
        else:
            self._weight = weight.contiguous()

    @staticmethod
    def load(weights: Weights, inputs: Size, outputs: Mapping[str, Size], bias: bool = False) -> "Linear":
        """Several projections of the same input become one."""
        weight = torch.cat([weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        biases = [weights.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        parts = (weight, torch.cat(biases) if bias else None, weights.in_fp8)
        linear = _Summed(*parts, weights.shard) if isinstance(inputs, Cut) else Linear(*parts)
        if linear._scales is not None:
            weights.kept_in_fp8(*(f"{name}.weight" for name in outputs))
        return linear

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        if self._panels:
            return self._panels(x, norm)
        if self._fuses(x):
            return thin_linear(x, self._weight, self._scales, norm)
        if norm:
            x = rms_norm(x, *norm)
        return self._packed(x) if self._packed else F.linear(x, self._weight, self._bias)

    def _fuses(self, x: Tensor) -> bool:
        return self._bias is None and x.ndim == 2 and is_thin(x)

    def gated(self, x: Tensor, norm: Norm | None, gelu: bool) -> Tensor:
        if self._panels:
            return self._panels(x, norm, "gelu_new" if gelu else "silu", gated=True)
        return thin_linear(x, self._weight, self._scales, norm, gelu) if self._fuses(x) else gate(self(x, norm), gelu)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """May change `residual` in place."""
        if self._panels:
            return self._panels(x, residual=residual)
        if self._fuses(x):
            return thin_linear(x, self._weight, self._scales, residual=residual)
        if self._packed or self._bias is not None:
            return self(x).add_(residual)
        return residual.addmm_(x, self._weight.T)

    def activated(self, x: Tensor, activation: str) -> Tensor:
        if self._panels and activation in CURVES:
            return self._panels(x, activation=activation)
        if activation not in _GELUS:
            return _OTHER_ACTIVATIONS[activation](self(x))
        if x.is_cuda and not self._packed and self._bias is not None and _GELUS[activation] == "tanh":
            return torch._addmm_activation(self._bias, x, self._weight.T, use_gelu=True)  # cuBLAS's epilogue
        return F.gelu(self(x), approximate=_GELUS[activation])


class _Summed(Linear):
    """A projection whose inputs are split among the ranks. Each rank gets the whole result."""

    def __init__(self, weight: Tensor, bias: Tensor | None, in_fp8: bool, shard: Shard) -> None:
        super().__init__(weight, None if shard.number else bias, in_fp8)
        self._sum = shard.sum

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        assert norm is None, "a norm needs all the inputs"
        return self._sum(super().__call__(x))

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """The residual stays out of the sum, which would round it once for each rank."""
        return self(x).add_(residual)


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
    def __init__(self, weights: Weights, names: tuple[str, str], sizes: tuple[int, Size, int], activation: str) -> None:
        self.up = Linear.load(weights, sizes[0], {names[0]: sizes[1]}, bias=True)
        self.down = Linear.load(weights, sizes[1], {names[1]: sizes[2]}, bias=True)
        self._activation = check_activation(activation)

    def inner(self, x: Tensor) -> Tensor:
        return self.up.activated(x, self._activation)
