"""Moving small arrays to and from the device without making the host wait."""

import os

import numpy as np
import torch

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" or _INTERPRETED


def staged(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A host tensor from which a copy to the device does not block."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=True)


def download(tensor: torch.Tensor) -> np.ndarray:
    """The array is filled only once the device has caught up."""
    return tensor.to("cpu", non_blocking=True).numpy()
