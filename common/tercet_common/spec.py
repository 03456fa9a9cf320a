"""SPEC, the list of a cluster's workers: `epd`, `e,pd`, `e,2p,4d`."""

import re

from tercet_common.errors import StartError

_ENTRY = re.compile(r"([1-9][0-9]{0,2})?([epd]{1,3})")
_HELP = "List workers by their roles (e encodes, p prefills, d decodes), such as epd, e,pd or e,2p,4d."


def parse_spec(spec: str) -> list[str]:
    """One string of roles a worker, its letters in the order e, p, d."""
    workers: list[str] = []
    for entry in spec.split(","):
        match = _ENTRY.fullmatch(entry.strip().lower())
        if not match or len(set(match[2])) != len(match[2]):
            raise StartError(f"--workers {spec!r}: {entry.strip()!r} is not a worker. {_HELP}", "workers")
        workers += ["".join(sorted(match[2], key="epd".index))] * int(match[1] or 1)
    for letter, name in (("p", "prefill"), ("d", "decode")):
        if not any(letter in roles for roles in workers):
            raise StartError(f"--workers {spec!r} has no {name} worker: add {letter}. {_HELP}", "workers")
    return workers
