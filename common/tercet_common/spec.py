"""SPEC, the list of a cluster's workers: `epd`, `e,pd`, `e,2p,4d`, and with tensor parallelism `e,2p:4,d:2`."""

import re
from typing import NamedTuple

from tercet_common.errors import StartError
from tercet_common.settings import MAX_RANKS

_ENTRY = re.compile(r"([1-9][0-9]{0,2})?([epd]{1,3})(?::([1-9][0-9]?))?")
_HELP = "List workers by their roles (e encodes, p prefills, d decodes), such as epd, e,pd, e,2p,4d or p:2,d."


class Shape(NamedTuple):
    """Of one worker."""

    roles: str
    """In the order e, p, d."""
    ranks: int = 1

    def __str__(self) -> str:
        return self.roles if self.ranks == 1 else f"{self.roles}:{self.ranks}"


def parse_workers(spec: str, tensor_parallel: int = 1, field: str = "workers") -> list[Shape]:
    """Any part of a cluster."""
    workers: list[Shape] = []
    for entry in spec.split(","):
        match = _ENTRY.fullmatch(entry.strip().lower())
        if not match or len(set(match[2])) != len(match[2]):
            raise StartError(f"--{field} {spec!r}: {entry.strip()!r} is not a worker. {_HELP}", field)
        roles = "".join(sorted(match[2], key="epd".index))
        ranks = int(match[3] or (1 if roles == "e" else tensor_parallel))
        if ranks > (most := 1 if roles == "e" else MAX_RANKS):
            raise StartError(f"--{field} {spec!r}: {roles} takes at most :{most}. {_HELP}", field)
        workers += [Shape(roles, ranks)] * int(match[1] or 1)
    return workers


def parse_spec(spec: str, tensor_parallel: int = 1) -> list[Shape]:
    """A whole cluster."""
    workers = parse_workers(spec, tensor_parallel)
    for letter, name in (("p", "prefill"), ("d", "decode")):
        if not any(letter in worker.roles for worker in workers):
            raise StartError(f"--workers {spec!r} has no {name} worker: add {letter}. {_HELP}", "workers")
    return workers
