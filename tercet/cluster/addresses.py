"""Addresses and ports."""

import socket
from typing import NamedTuple

from tercet_common.settings import INTERNAL_PORTS, Settings

ANY_PORT = range(1)


class Ports(NamedTuple):
    """The parts of --internal-ports. Without it, each is ANY_PORT."""

    ray_node: range
    ray_actors: range
    workers: range
    nixl: range

    @classmethod
    def of(cls, settings: Settings) -> "Ports":
        if not settings.internal_ports:
            return cls(*[ANY_PORT] * 4)
        block = range(settings.internal_ports, settings.internal_ports + INTERNAL_PORTS)
        return cls(block[:10], block[10:70], block[70:100], block[100:])


def local_host(host: str) -> str:
    """Where this machine reaches a server that listens on `host`, as written before a port."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]" if ":" in host else host


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def address_towards(address: str) -> str:
    """This host's own IP address on the way to HOST:PORT. Nothing is sent there."""
    found = socket.getaddrinfo(host_of(address), address.rpartition(":")[2], type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def bind(host: str, port: int) -> socket.socket:
    """Until one of them listens, several such sockets can have the same port."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except OSError:
        bound.close()
        raise
    return bound
