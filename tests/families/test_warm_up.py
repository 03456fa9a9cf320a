"""A worker on a GPU runs its tower once before it serves, so every family must take that first input."""

import pytest
import torch

from tercet_core.models.family import TowerFamily, VisionFamily, family_of
from tercet_core.models.weights import Weights
from tercet_encoder.towers import warm_up
from tests.support.models import model_folder, random_models


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_tower_takes_its_warm_up_input(dtype):
    warmed = []
    for folder in map(model_folder, random_models()):
        if isinstance(family := family_of(folder), TowerFamily):
            processor = family.processor(folder) if isinstance(family, VisionFamily) else None
            weights = Weights(family.files(folder), family.renames, dtype, torch.device("cpu"))
            warm_up(family.tower(weights, processor), family, processor)
            warmed.append(type(family))
    assert len(set(warmed)) >= 12
