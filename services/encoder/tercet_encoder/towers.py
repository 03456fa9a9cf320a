"""Running a tower into the embedding pool."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, cast

import numpy as np
from torch import Tensor

from tercet_core.devices import upload
from tercet_core.models.family import Family, VisionFamily
from tercet_core.models.video import Clip
from tercet_core.models.vision import Picture, Tower

_FRAME_PATCHES = 16384  # on a GPU; a CPU is fastest on one frame, which fits its cache


def warm_up(tower: Tower, family: Family, processor: Any) -> None:
    """Compile and load the tower's kernels, which would otherwise stall the step of the first request."""
    picture = Picture(np.zeros(64, np.int64), "")
    if isinstance(family, VisionFamily):
        picture = family.blank(processor)
    for _ in tower([picture]):
        pass


def encode(tower: Tower, pool: Tensor, pictures: Sequence[Picture], slots: np.ndarray) -> Iterator[float]:
    """Yields the operations launched since the last yield."""
    done = 0
    for run in _runs(pictures, _FRAME_PATCHES * pool.is_cuda):
        embeddings = yield from tower(run)
        pool.flatten(0, 1)[upload(slots[done : done + len(embeddings)], pool.device)] = embeddings
        done += len(embeddings)


def _runs(pictures: Sequence[Picture], patches: int) -> Iterator[Sequence[Picture]]:
    """Neighbouring images go together. A video goes a few frames at a time, which bounds a block's time and memory."""
    for are_clips, alike in groupby(pictures, lambda picture: isinstance(picture, Clip)):
        if not are_clips:
            yield list(alike)
            continue
        for stills in (cast(Clip, clip).stills() for clip in alike):
            count = max(patches // len(stills[0].pixels), 1)
            yield from (stills[start : start + count] for start in range(0, len(stills), count))
