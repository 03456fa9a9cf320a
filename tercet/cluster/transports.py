"""The network devices that UCX, which carries NIXL's reads, may use on this host."""

import contextlib
import os
from pathlib import Path

import psutil

from tercet.cluster.addresses import ANY_PORT
from tercet_common.secret import LOOPBACK

_ROOT = Path("/")


def configure(address: str, ports: range) -> None:
    """The user's own variables win."""
    for variable, value in environment(address, ports).items():
        os.environ.setdefault(variable, value)


def environment(address: str, ports: range) -> dict[str, str]:
    """UCX picks the best transport for each peer among these devices, shared memory and CUDA IPC (NVLink or PCIe).

    Left to itself, it would also listen on and choose interfaces that lead nowhere, such as a container bridge.
    """
    devices = ["lo"] if address in LOOPBACK else [*rdma_ports(), *interfaces(address)]
    variables = {"UCX_NET_DEVICES": ",".join(devices)} if devices else {}
    if any(_ROOT.glob("dev/nvidia[0-9]*")):  # without NVLink, UCX would otherwise read a neighbouring GPU over TCP
        variables["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
    # Connecting blocks the thread that does all of a worker's reads: for minutes, by default, if the link is cut.
    variables["UCX_TCP_SYN_CNT"] = "2"
    # Only a broken connection ends a read from a host that has gone silent, and its pages are held until then.
    variables["UCX_TCP_USER_TIMEOUT"] = "30s"
    if ":" in address:
        variables["UCX_TCP_AF_PRIO"] = "inet6,inet"
    return variables if ports == ANY_PORT else variables | {"UCX_TCP_PORT_RANGE": f"{ports[0]}-{ports[-1]}"}


def interfaces(address: str) -> list[str]:
    """The one that has the address; for the other addresses of 127.0.0.0/8, loopback."""
    found = [name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own)]
    return ["lo"] if address.startswith("127.") else found[:1]


def rdma_ports(root: Path = _ROOT) -> list[str]:
    """The active ports, such as mlx5_0:1, of the devices in /dev. In /sys, a container also sees the others."""
    ports = []
    for verbs in sorted((root / "sys/class/infiniband_verbs").glob("uverbs*")):
        with contextlib.suppress(OSError):
            device = (verbs / "ibdev").read_text().strip()
            if (root / "dev/infiniband" / verbs.name).exists():
                states = sorted((root / "sys/class/infiniband" / device).glob("ports/*/state"))
                ports += [f"{device}:{state.parent.name}" for state in states if "ACTIVE" in state.read_text()]
    return ports
