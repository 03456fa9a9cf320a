"""A whole cluster from one command: a host that has a gateway, a router and all the workers."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tercet.cluster import probes
from tercet.cluster.addresses import local_host
from tercet.cluster.host import Host
from tercet_common.errors import StartError
from tercet_common.settings import Settings

if TYPE_CHECKING:
    from tercet.client import Client


class Cluster(Host):
    """Entering returns once a request can be served."""

    def __init__(self, settings: Settings, progress: Callable[[str], None] = lambda line: None) -> None:
        super().__init__(settings, "serve", progress=progress)

    @property
    def grpc_address(self) -> str:
        return f"{local_host(self.settings.host)}:{self.settings.grpc_port}"

    def _start(self, stack: contextlib.ExitStack) -> None:
        super()._start(stack)
        count = sum(not seat.rank.number for seat in self.seats)

        def all_linked() -> bool:
            workers = probes.linked_workers(self.settings, self.grpc_address)
            if odd := [worker.id for worker in workers if worker.state == "mismatched"]:
                raise StartError(f"Worker {odd[0]} does not match the others; the log names the field.")
            return len(workers) >= count

        self._wait_until(all_linked, "The router does not reach every worker")
        self._wait_until(lambda: probes.gateway_is_ready(self.settings), f"{self.http_url}/health does not answer 200")


@contextlib.contextmanager
def serve(model: str | os.PathLike[str], **settings: Any) -> Iterator["Client"]:
    """Start a cluster and give a client of it. `settings` are fields of Settings; the ports default to free ones."""
    from tercet.client import Client
    from tercet.config import make_settings

    chosen = make_settings({"model": os.fspath(model), "port": 0, "grpc_port": 0, **settings})
    with Cluster(chosen) as cluster, Client.of(cluster.settings, cluster.grpc_address) as client:
        yield client
