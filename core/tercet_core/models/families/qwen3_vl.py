"""Qwen3-VL: images at their own size, placed on three rotary axes, with further planes from inside the tower."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from tercet_core.batch import AXES
from tercet_core.models.blocks import GeluMLP, LayerNorm
from tercet_core.models.decoder import Traits, heads_of
from tercet_core.models.qwen_video import GridFamily
from tercet_core.models.qwen_vision import Merger, Patches
from tercet_core.models.timm_blocks import timm_blocks
from tercet_core.models.video import Clip, Video
from tercet_core.models.vision import Encoding, Picture, Tower
from tercet_core.models.weights import Weights

_MLP = ("linear_fc1", "linear_fc2")


class Qwen3VL(GridFamily):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3VLForConditionalGeneration",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.video_wrapper = (config.vision_start_token_id, config.vision_end_token_id)
        self.planes = 1 + len(config.vision_config.deepstack_visual_indexes)
        # Frequencies take the axes in turn, until the rows' and the columns' sections are used up.
        axes = torch.zeros(heads_of(self.text).size // 2, dtype=torch.int64)
        for axis, section in enumerate(self.text.rope_parameters.get("mrope_section", [24, 20, 20])):
            axes[axis : AXES * section : AXES] = axis
        self.traits = Traits(head_norms=True, axes=axes)

    def processor(self, folder: Path) -> Any:
        """A checkpoint without a file for videos would get Qwen2-VL's video processor, which takes other frames."""
        processor = super().processor(folder)
        processor.video_processor = transformers.Qwen3VLVideoProcessor.from_pretrained(folder)
        return processor

    def frame_size(self, videos: Any, video: Video, frames: int, least: int, most: int) -> tuple[int, int]:
        """The bounds are for all frames together."""
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        side = videos.patch_size * videos.merge_size
        return smart_resize(frames, video.height, video.width, videos.temporal_patch_size, side, least, most)

    def place_frames(self, processor: Any, clip: Clip, seconds: np.ndarray, fps: float) -> None:
        """Each frame is placed as an image, after its time in words."""
        embeddings = processor.video_token * (clip.grid[1] * clip.grid[2])
        frame = processor.vision_start_token + embeddings + processor.vision_end_token
        clip.text = "".join(f"<{(times[0] + times[-1]) / 2:.1f} seconds>{frame}" for times in seconds)

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config.vision_config, weights.under("model.visual"), processor)


class _Merger(Merger):
    names = ("norm", *_MLP)


class _Tower:
    def __init__(self, config: Any, weights: Weights, processor: Any) -> None:
        hidden, side = config.hidden_size, int(config.num_position_embeddings**0.5)
        self._merge: int = config.spatial_merge_size
        self._patches = Patches(config, weights, processor, hidden, bias=True)
        table = weights.take("pos_embed.weight", side**2, hidden)
        self._positions = table.view(1, side, side, hidden).permute(0, 3, 1, 2)
        mlp = partial(
            GeluMLP, names=_MLP, sizes=(hidden, config.intermediate_size, hidden), activation=config.hidden_act
        )
        self._blocks = timm_blocks(weights, config.depth, config.num_heads, hidden, LayerNorm, mlp)
        merger = partial(_Merger, config, norm=LayerNorm, hidden=hidden, outputs=config.out_hidden_size)
        self._merger = merger(weights.under("merger"))
        self._taps = {
            depth: merger(weights.under(f"deepstack_merger_list.{i}"), joins_first=True)
            for i, depth in enumerate(config.deepstack_visual_indexes)
        }

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        x, turn = self._patches(pictures)
        x += torch.cat([self._learned(*picture.grid[1:]) for picture in pictures])
        lengths, planes = [len(picture.pixels) for picture in pictures], []
        for depth, each in enumerate(self._blocks):
            x = yield from each(x, lengths, turn)
            if depth in self._taps:
                planes.append(self._taps[depth](x))
        return torch.stack([self._merger(x), *planes], dim=1)

    def _learned(self, rows: int, columns: int) -> Tensor:
        """Each patch's learned position, square by square."""
        merge, size = self._merge, (rows * self._merge, columns * self._merge)
        learned = F.interpolate(self._positions, size, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        return learned.reshape(rows, merge, columns, merge, -1).transpose(1, 2).flatten(0, 3)
