"""Running a tower into the embedding pool."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from tercet_core.devices import upload
from tercet_core.models.family import Family, VisionFamily
from tercet_core.models.vision import Picture, Tower


def warm_up(tower: Tower, family: Family, processor: Any) -> None:
    """Compile and load the tower's kernels, which would otherwise stall the step of the first request."""
    picture = Picture(np.zeros(64, np.int64), "")
    if isinstance(family, VisionFamily):
        picture = family.prepare(processor, Image.new("RGB", (256, 256)), True, {})
    for _ in tower([picture]):
        pass


def encode(tower: Tower, pool: Tensor, pictures: Sequence[Picture], slots: np.ndarray) -> Iterator[float]:
    """Yields the operations launched since the last yield."""
    embeddings = yield from tower(pictures)
    pool.flatten(0, 1)[upload(slots, pool.device)] = embeddings
