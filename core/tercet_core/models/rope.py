"""Rotary positions: from a config's rope parameters and a token's position to its angles."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tercet_common.errors import StartError
from tercet_core.kernels.rotary import Turn

_KINDS = ("default", "linear", "llama3", "yarn", "longrope")


def ropes_of(config: Any) -> dict[str | None, dict[str, Any]]:
    """By kind of layer, or under None if all layers have the same. Empty for a model without rotary positions."""
    if not (ropes := config.rope_parameters):
        return {}
    return {None: ropes} if "rope_type" in ropes else {kind: ropes[kind] for kind in config.layer_types}


def check_rope(config: Any) -> None:
    for rope in ropes_of(config).values():
        if (kind := rope["rope_type"]) not in _KINDS:
            raise StartError(f"The rope kind {kind!r} is not supported. Use a model with one of: {', '.join(_KINDS)}.")


def short_context(config: Any) -> int | None:
    """Long-rope turns every token of a sequence that is longer than this by other frequencies."""
    ropes = ropes_of(config).values()
    return next((rope["original_max_position_embeddings"] for rope in ropes if rope["rope_type"] == "longrope"), None)


class Rotary:
    """A long sequence under long-rope numbers its positions from `short_context`, where a short one's end. So each
    token names its own frequencies, in whatever chunk or batch it is."""

    def __init__(
        self, config: Any, layers: str | None, head_size: int, device: torch.device, axes: Tensor | None = None
    ) -> None:
        """`layers` is a key of `ropes_of`. `axes` says which axis each frequency reads. Default: the first."""
        rope = ropes_of(config)[layers]
        if rope["rope_type"] == "default":
            width = int(head_size * rope.get("partial_rotary_factor", 1))
            frequencies, self._scale = default_frequencies(rope["rope_theta"], width), 1.0
        else:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layers)
        self._frequencies = frequencies.to(device)
        self._axes = None if axes is None else axes.to(device)
        self._short = short_context(config)
        if self._short:
            long, _ = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=self._short + 1, layer_type=layers)
            self._long_frequencies = long.to(device)

    def __call__(self, positions: Tensor) -> Turn:
        """`positions` is [axes, tokens]."""
        places = positions.T[:, :1] if self._axes is None else positions.T.index_select(1, self._axes)
        angles = places * self._frequencies
        if self._short:
            angles = torch.where(places < self._short, angles, (places - self._short) * self._long_frequencies)
        return Turn.of(angles, self._scale)


def default_frequencies(base: float, width: int) -> Tensor:
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
