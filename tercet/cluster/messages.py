"""What a command and its keeper say to each other. The command also sends a Plan, and the keeper may send an error."""

import enum
from typing import NamedTuple

from tercet_common.settings import Settings


class Charter(NamedTuple):
    """The first message: enough to start Ray while the model is still being fetched."""

    settings: Settings
    service: str
    environment: dict[str, str | None]
    """The user's values of the variables that are changed for Ray, or by it."""


class Order(enum.Enum):
    DRAIN = enum.auto()
    STOP = enum.auto()


class Health(NamedTuple):
    """Sent when it changes, and at least once a second."""

    waiting_for: str = "Ray"
    """Empty while all that the host runs is up."""
    moving: bool = True
    router: str | None = None
    """Its address."""
    lendable: tuple[float, float] | None = None
    """The CPUs and GPUs that the Ray cluster had free when this host joined it."""
