"""From a plan to named actors. A worker's ranks share a placement group, which keeps them on one host."""

import itertools
import os
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tercet.cluster import actors
from tercet.cluster.directory import Kind
from tercet.cluster.node import ACTOR_ENVIRONMENT
from tercet.cluster.plan import Plan
from tercet.cluster.watch import Watch
from tercet_common import secret

_CPUS_A_RANK = 0.1
"""Only enough to steer it to a node that has CPUs to give: torch takes the cores that it finds."""


class Launch:
    """The actors end with this process, which owns them, so a dead host leaves none behind in the cluster."""

    def __init__(self, plan: Plan, here: actors.Surroundings, host_tag: str) -> None:
        """`host_tag` sets this host's names apart, and is a resource that only its node has."""
        self._plan, self._here, self._tag = plan, here, host_tag
        self._lent: list[PlacementGroup] = []
        self.workers: list[Watch] = []
        for _, group in itertools.groupby(plan.seats, lambda seat: seat.worker):
            seats = list(group)
            is_local = seats[0].memory_bytes is not None
            bundle: dict[str, float] = {host_tag: 1} if is_local else _lent_bundle()
            ranks = placement_group([bundle] * len(seats), strategy="STRICT_PACK")
            self._lent += [] if is_local else [ranks]
            for seat in seats:
                strategy = PlacementGroupSchedulingStrategy(ranks, seat.rank.number)
                kind: Kind | None = None if seat.rank.number else "worker"
                name = f"worker {seat.name}"
                self.workers.append(self._start(actors.Worker, name, kind, seat, bundle, scheduling_strategy=strategy))
        listed: Kind | None = None if plan.gateway else "router"
        self.routers = [self._start(actors.Router, "router", listed, "router", {host_tag: 1})] if plan.router else []
        self.gateways = [self._start(actors.Gateway, "gateway", None, "gateway", {host_tag: 1})] if plan.gateway else []
        self.watches = self.workers + self.routers + self.gateways

    def give_back(self) -> None:
        """Free other nodes' GPUs now, rather than when the head has missed this node."""
        for watch in self.watches if self._lent else []:
            ray.kill(watch.actor)
        for group in self._lent:
            ray.util.remove_placement_group(group)

    def _start(
        self, service: type, name: str, kind: Kind | None, argument: object, needs: dict[str, float], **options: Any
    ) -> Watch:
        is_local, surroundings = self._tag in needs, self._here
        if is_local:
            options["resources"] = needs
        else:
            surroundings = actors.Surroundings(
                {secret.VARIABLE: os.environ[secret.VARIABLE], "OMP_NUM_THREADS": None}, None
            )
            options["runtime_env"] = {"env_vars": ACTOR_ENVIRONMENT}
        remote: Any = ray.remote(service)
        actor = remote.options(
            name=f"{name.replace(' ', ':')}@{self._tag}",
            max_restarts=-1,
            num_cpus=needs.get("CPU", 0),
            num_gpus=needs.get("GPU", 0),
            **options,
        ).remote(self._plan, surroundings, argument)
        return Watch(name, kind, actor, is_local, self._plan.settings.freeze_timeout)


def _lent_bundle() -> dict[str, float]:
    return {"GPU": 1} if ray.cluster_resources().get("GPU") else {"CPU": _CPUS_A_RANK}
