"""A process's place in a worker that is split by tensor parallelism."""

from typing import NamedTuple


class Rank(NamedTuple):
    meeting: str
    """Where the worker's ranks find each other: a short name that is unique on their host and outlasts restarts."""
    number: int
    size: int
