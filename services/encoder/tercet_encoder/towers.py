"""Running a tower into the embedding pool."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from tercet_core.devices import upload
from tercet_core.models.vision import Picture, Tower


def encode(tower: Tower, pool: Tensor, pictures: Sequence[Picture], slots: np.ndarray) -> Iterator[float]:
    """Yields the operations launched since the last yield."""
    embeddings = yield from tower(pictures)
    pool.flatten(0, 1)[upload(slots, pool.device)] = embeddings
