"""Where workers and routers listen, kept in the head's key-value store.

Hosts write their entries anew every second, so the head needs no memory: a new one is filled in again by hosts that
have gone on serving. These are plain calls to whichever head has the address; Ray's own client is tied to the first.
"""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from typing import Any, Literal

import grpc
from ray.core.generated import gcs_service_pb2
from ray.core.generated import gcs_service_pb2_grpc as stubs

from tercet_common import secret
from tercet_common.errors import StartError
from tercet_common.settings import Settings

log = logging.getLogger(__name__)

gcs: Any = gcs_service_pb2  # it has no types
Kind = Literal["worker", "router"]
_NAMESPACE = b"tercet"
_CALL_SECONDS = 3
_POLL_SECONDS = 0.25
_STALE_POLLS = 40
"""An entry is dropped once the head has answered this often without news of it. Time without a head does not count."""
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


class HeadAway(Exception):
    """No head answers at the address."""


class Directory:
    def __init__(self, settings: Settings, head: str, edition: str = "") -> None:
        """A router finds only the workers of its `edition` of the model, or it would misread their tokens."""
        name = settings.cluster_name or settings.name
        self._clusters = {"router": name, "worker": f"{name} (edition {edition})"}
        self._head = head
        self._channel: grpc.aio.Channel | None = None
        self._metadata = (("authorization", f"Bearer {secret.read()}"),) if secret.read() else ()
        self._counter = itertools.count()

    async def check_secret(self) -> None:
        """Raise StartError unless the head asks for just the secret that this host has."""
        request = gcs.InternalKVKeysRequest(namespace=_NAMESPACE, prefix=b"none")
        try:
            await self._call(stubs.InternalKVGcsServiceStub, "InternalKVKeys", request, ())
        except StartError:
            await self._store("InternalKVKeys", request)
        else:
            if self._metadata:
                raise StartError(
                    f"The head at {self._head} lets in anyone. Start it with this {secret.VARIABLE}; if it is not "
                    "Tercet's, with RAY_AUTH_MODE=token and the secret as RAY_AUTH_TOKEN."
                )

    async def knows(self, node_id: str) -> bool:
        """Whether the head counts that Ray node among its living ones."""
        request = gcs.CheckAliveRequest(node_ids=[bytes.fromhex(node_id)])
        return any((await self._call(stubs.NodeInfoGcsServiceStub, "CheckAlive", request, self._metadata)).raylet_alive)

    async def publish(self, kind: Kind, name: str, address: str | None) -> None:
        key, value = f"{kind} {name} {self._clusters[kind]}".encode(), f"{next(self._counter)} {address or ''}".encode()
        request = gcs.InternalKVPutRequest(namespace=_NAMESPACE, key=key, value=value, overwrite=True)
        await self._store("InternalKVPut", request)

    async def follow(self, kind: Kind, addresses: list[str]) -> None:
        """Keep `addresses` current."""
        entries: dict[bytes, bytes] = {}
        unchanged = Counter[bytes]()
        ours = self._clusters[kind]
        mentioned = {ours}
        while True:
            with contextlib.suppress(HeadAway, StartError):  # the host's keeper reports them
                news = {key: value for key, value in (await self._read(kind)).items() if value != entries.get(key)}
                entries |= news
                unchanged = Counter({key: unchanged[key] + 1 for key in entries if key not in news})
                for key in [key for key, polls in unchanged.items() if polls > _STALE_POLLS]:
                    await self._store("InternalKVDel", gcs.InternalKVDelRequest(namespace=_NAMESPACE, key=key))
                    del entries[key]
                clusters = {key: key.decode().split(" ", 2)[2] for key in entries}
                found = (entries[key].decode().partition(" ")[2] for key in entries if clusters[key] == ours)
                addresses[:] = filter(None, found)
                for other in {*clusters.values()} - mentioned:
                    mentioned.add(other)
                    log.info("leaving out the %ss of cluster %r: this one is %r", kind, other, ours)
            await asyncio.sleep(_POLL_SECONDS)

    async def _read(self, kind: Kind) -> dict[bytes, bytes]:
        prefix = gcs.InternalKVKeysRequest(namespace=_NAMESPACE, prefix=kind.encode())
        if not (keys := (await self._store("InternalKVKeys", prefix)).results):
            return {}
        reply = await self._store("InternalKVMultiGet", gcs.InternalKVMultiGetRequest(namespace=_NAMESPACE, keys=keys))
        return {entry.key: entry.value for entry in reply.results}

    async def _store(self, method: str, request: Any) -> Any:
        return await self._call(stubs.InternalKVGcsServiceStub, method, request, self._metadata)

    async def _call(self, stub: Any, method: str, request: Any, metadata: tuple[tuple[str, str], ...]) -> Any:
        channel = self._channel = self._channel or grpc.aio.insecure_channel(self._head, _OPTIONS)
        try:
            return await getattr(stub(channel), method)(request, metadata=metadata, timeout=_CALL_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise StartError(
                    f"The head at {self._head} refuses this host. Set {secret.VARIABLE} to the head's secret."
                ) from None
            self._channel = None  # a new one looks the name up again at once, and has no back-off to wait out
            await channel.close()
            raise HeadAway(error.details()) from None
