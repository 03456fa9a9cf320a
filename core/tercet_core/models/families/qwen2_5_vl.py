"""Qwen2.5-VL: Qwen2-VL with a tower of RMS norms and gated MLPs, most of whose blocks attend within windows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tercet_core.devices import upload
from tercet_core.kernels.rotary import Turn
from tercet_core.models.families.qwen2_vl import Qwen2VL
from tercet_core.models.qwen_vision import Merger, Patches
from tercet_core.models.timm_blocks import timm_blocks
from tercet_core.models.video import Clip
from tercet_core.models.vision import Encoding, GatedVisionMLP, Picture, RMSNorm, Tower
from tercet_core.models.weights import Weights


class Qwen25VL(Qwen2VL):
    architectures = ("Qwen2_5_VLForConditionalGeneration",)

    def place_frames(self, processor: Any, clip: Clip, seconds: np.ndarray, fps: float) -> None:
        """The time axis counts real time. It is rounded down from float32, as in transformers."""
        super().place_frames(processor, clip, seconds, fps)
        step = np.float32(seconds.shape[1] / fps) * np.float32(self.config.vision_config.tokens_per_second)
        clip.frame_times = (np.arange(len(seconds), dtype=np.float32) * step).astype(int).tolist()

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return WindowTower(self.config.vision_config, weights.under("model.visual"), processor)


class WindowTower:
    def __init__(self, config: Any, weights: Weights, processor: Any) -> None:
        hidden = config.hidden_size
        self._square: int = config.spatial_merge_size**2
        self._window: int = config.window_size // config.spatial_merge_size // config.patch_size  # squares a side
        self._unwindowed = set(config.fullatt_block_indexes)
        self._patches = Patches(config, weights, processor, hidden)
        mlp = partial(
            GatedVisionMLP, hidden=hidden, inner=config.intermediate_size, activation=config.hidden_act, bias=True
        )
        self._blocks = timm_blocks(weights, config.depth, config.num_heads, hidden, RMSNorm, mlp)
        self._merger = Merger(config, weights.under("merger"), RMSNorm, hidden, config.out_hidden_size)

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        x, turn = self._patches(pictures)
        order, windows = self._by_window(pictures)
        there, back = upload(np.stack([order, order.argsort()]), x.device)
        x, cos, sin = (part.unflatten(0, (-1, self._square))[there].flatten(0, 1) for part in (x, *turn))
        images = [len(picture.pixels) for picture in pictures]
        for depth, each in enumerate(self._blocks):
            x = yield from each(x, images if depth in self._unwindowed else windows, Turn(cos, sin))
        return self._merger(x)[back, None]

    def _by_window(self, pictures: Sequence[Picture]) -> tuple[np.ndarray, list[int]]:
        """The squares in the order of their windows, and each window's patches.

        An image's windows are sorted by size, of which it has at most four, so that few attention calls cover them.
        """
        orders, lengths, start = [], [], 0
        for picture in pictures:
            row, column = np.indices(picture.grid[1:]).reshape(2, -1) // self._window
            window = row * (column[-1] + 1) + column
            sizes = np.bincount(window)
            orders.append(start + np.lexsort((window, sizes[window])))
            lengths += (np.sort(sizes) * self._square).tolist()
            start += len(window)
        return np.concatenate(orders), lengths
