"""What a cluster is to run, and where."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tercet_common.settings import Settings

_GPU_SHARE = 0.92
_CPU_SHARE = 0.5
_ENCODER_WEIGHT = 0.2
"""The memory of a worker that only encodes, next to that of one with a language model and a KV pool."""


@dataclass(frozen=True)
class Seat:
    """A worker's place, which outlasts its restarts."""

    name: str
    roles: str
    gpu: int | None
    memory_bytes: int


@dataclass(frozen=True)
class Plan:
    settings: Settings
    """With the ports that were chosen."""
    folder: Path
    seats: list[Seat]
    environment: dict[str, str | None]
    """The user's values of the variables that are changed for Ray, or by it."""


def default_workers(gpus: int, encodes: bool) -> list[str]:
    """One worker a GPU. An encoder has too little to do for a GPU of its own until there are four."""
    if gpus < 2:
        return ["epd"]
    encoders = ["e"] if encodes and gpus >= 4 else []
    prefills = (gpus - len(encoders)) // 2
    return encoders + ["p" if encoders else "ep"] * prefills + ["d"] * (gpus - len(encoders) - prefills)


def without_encoders(workers: Sequence[str]) -> list[str]:
    return [roles.removeprefix("e") for roles in workers if roles != "e"]


def seat_workers(workers: Sequence[str], free_on_gpus: Sequence[int], free_on_host: int) -> list[Seat]:
    """Spread the workers over the GPUs, large ones first, and divide each device's memory among its workers."""
    weights = [_ENCODER_WEIGHT if roles == "e" else 1.0 for roles in workers]
    budgets: dict[int | None, float] = {gpu: free * _GPU_SHARE for gpu, free in enumerate(free_on_gpus)}
    budgets = budgets or {None: free_on_host * _CPU_SHARE}
    taken = dict.fromkeys(budgets, 0.0)
    devices: dict[int, int | None] = {}
    for index in sorted(range(len(workers)), key=lambda index: -weights[index]):
        device = devices[index] = min(budgets, key=lambda d: (taken[d] + weights[index]) / max(budgets[d], 1))
        taken[device] += weights[index]
    seats, numbers = [], Counter[str]()
    for index, roles in enumerate(workers):
        device = devices[index]
        seats.append(
            Seat(f"{roles}{numbers[roles]}", roles, device, int(budgets[device] * weights[index] / taken[device]))
        )
        numbers[roles] += 1
    return seats
