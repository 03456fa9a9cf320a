"""What a host is to run, and on which devices."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tercet_common.errors import StartError
from tercet_common.rank import Rank
from tercet_common.settings import Settings
from tercet_common.spec import Shape

GPU_SHARE = 0.92
CPU_SHARE = 0.5
_ENCODER_WEIGHT = 0.2
"""The memory of a worker that only encodes, next to that of one with a language model and a KV pool."""


@dataclass(frozen=True)
class Seat:
    """The place of one rank of a worker, which outlasts its restarts."""

    worker: str
    roles: str
    rank: Rank
    gpu: int | None = None
    memory_bytes: int | None = None
    """None where Ray chooses the host and the GPU."""

    @property
    def name(self) -> str:
        return f"{self.worker}.{self.rank.number}" if self.rank.number else self.worker


@dataclass(frozen=True)
class Plan:
    settings: Settings
    """With the ports that were chosen."""
    folder: Path | None = None
    seats: list[Seat] = field(default_factory=list)
    router: bool = False
    gateway: bool = False
    """Beside a router, the two keep to each other; alone, each works with all of the other kind."""
    edition: str = ""
    """Of the model in `folder`."""


def default_workers(gpus: int, encodes: bool, ranks: int = 1) -> list[Shape]:
    """One worker for each `ranks` GPUs. An encoder has too little to do for a GPU of its own until there are four."""
    spare = gpus >= 4 if ranks == 1 else gpus > ranks and gpus % ranks
    encoders = [Shape("e")] if encodes and spare else []
    count = (gpus - len(encoders)) // ranks
    first = "p" if encoders else "ep"
    roles = [first] * (count // 2) + ["d"] * (count - count // 2) if count > 1 else [first + "d"]
    return encoders + [Shape(each, ranks) for each in roles]


def without_encoders(workers: Sequence[Shape]) -> list[Shape]:
    return [Shape(roles.removeprefix("e"), ranks) for roles, ranks in workers if roles != "e"]


def open_seats(workers: Sequence[Shape]) -> list[Seat]:
    """A seat for each rank, as yet without a device."""
    seats, numbers = [], Counter[str]()
    for roles, ranks in workers:
        meeting = secrets.token_hex(8)
        seats += [Seat(f"{roles}{numbers[roles]}", roles, Rank(meeting, number, ranks)) for number in range(ranks)]
        numbers[roles] += 1
    return seats


def seat_workers(workers: Sequence[Shape], free_on_gpus: Sequence[int], free_on_host: int) -> list[Seat]:
    """Spread the ranks over the GPUs, large workers first, and divide each device's memory among its ranks."""
    if free_on_gpus and (ranks := max((worker.ranks for worker in workers), default=0)) > len(free_on_gpus):
        raise StartError(
            f"A worker of {ranks} ranks needs {ranks} GPUs, and this host shows {len(free_on_gpus)}. "
            "Lower --tensor-parallel, or check CUDA_VISIBLE_DEVICES.",
            "tensor_parallel",
        )
    seats = open_seats(workers)
    weights = {seat: _ENCODER_WEIGHT if seat.roles == "e" else 1 / seat.rank.size for seat in seats}
    budgets: dict[int | None, float] = {gpu: free * GPU_SHARE for gpu, free in enumerate(free_on_gpus)}
    budgets = budgets or {None: free_on_host * CPU_SHARE}
    taken, ranks_on = dict.fromkeys(budgets, 0.0), dict.fromkeys(budgets, 0.0)
    devices: dict[Seat, int | None] = {}
    for seat in sorted(seats, key=lambda seat: (seat.roles == "e", -seat.rank.size)):
        siblings = {device for other, device in devices.items() if other.worker == seat.worker} - {None}
        busy = _ENCODER_WEIGHT if seat.roles == "e" else 1
        choices = [device for device in budgets if device not in siblings]
        device = devices[seat] = min(choices, key=lambda d: (ranks_on[d] + busy) / max(budgets[d], 1))
        taken[device] += weights[seat]
        ranks_on[device] += busy
    shares = {seat: int(budgets[device] * weights[seat] / taken[device]) for seat, device in devices.items()}
    return [Seat(seat.worker, seat.roles, seat.rank, devices[seat], shares[seat]) for seat in seats]
