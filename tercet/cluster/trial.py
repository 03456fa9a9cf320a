"""For `tercet doctor`: a real NIXL read between two processes that are set up as workers are. It prints JSON."""

import json
import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

from tercet.cluster import transports
from tercet.cluster.addresses import ANY_PORT
from tercet_core.lanes import LANES
from tercet_proto import workers_pb2 as pb

_PAGES, _PAGE_BYTES, _READS, _SECONDS = 32, 1 << 20, 20, 60


def _open(name: str, gpu: int) -> tuple[Any, Any]:
    """A pool on that GPU, or on the last there is, and its transfers."""
    import numpy as np
    import torch

    from tercet_core.transfer import Transfers

    device = f"cuda:{min(gpu, torch.cuda.device_count() - 1)}" if torch.cuda.is_available() else "cpu"
    pool = torch.full((_PAGES, 1, _PAGE_BYTES), gpu, dtype=torch.uint8, device=device)
    return pool, Transfers(name, {"kv": pool}, np.ones(1, np.uint64), _SECONDS)


def _offer(reader: Connection) -> None:
    _, transfers = _open("owner", 1)
    reader.send(transfers.identity().SerializeToString())
    reader.poll(None)
    transfers.close()


def main(address: str) -> None:
    transports.configure(address, ANY_PORT)
    owner, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=_offer, args=[theirs], daemon=True).start()
    theirs.close()
    LANES.listen()
    pool, transfers = _open("reader", 0)
    transfers.identity()
    transfers.meet(pb.Peer.FromString(owner.recv()))
    offer = pb.Offer(pages=range(_PAGES), lease=pb.Lease(slot=0, stamp=1))
    for _ in range(_READS):
        transfers.read("owner", "kv", offer, range(_PAGES)).result()
    found = {"transport": LANES.transport, "bandwidth": transfers.meter.bytes_a_second, "on_gpu": pool.is_cuda}
    print(json.dumps(found | {"intact": bool((pool == 1).all())}), flush=True)
    transfers.close()


if __name__ == "__main__":
    main(sys.argv[1])
