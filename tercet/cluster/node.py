"""A host's own Ray node: the head of a cluster, or a member of one."""

import logging
import os
from pathlib import Path
from typing import Any

from tercet.cluster.addresses import ANY_PORT, Ports
from tercet_common import secret
from tercet_common.errors import StartError
from tercet_common.settings import Settings

_BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
# One heap of huge pages that keeps freed blocks: otherwise each layer on a CPU faults its activations in anew.
_MALLOC = {"arena_max": 1, "hugetlb": 1, "mmap_threshold": 32 << 20, "trim_threshold": 256 << 20}
_TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
_NODE_PORTS = (
    "node_manager_port",
    "object_manager_port",
    "runtime_env_agent_port",
    "dashboard_agent_listen_port",
    "metrics_agent_port",
    "metrics_export_port",
)
# Nodes of an earlier head poll a new one, are refused, and poll again at once: a core's worth for each host. Ray has
# no back-off there, so a head for other hosts takes up each poll a quarter of a second late.
_DELAY, _LATE_POLLS = "RAY_testing_asio_delay_us", "ControlPlanePubSubGcsService.grpc_server.GcsSubscriberPoll"
ACTOR_ENVIRONMENT = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
"""A rank must see its siblings' and its peers' GPUs, or NCCL and NIXL could not use NVLink."""


def ray_environment(home: Path, shared_secret: str) -> dict[str, str]:
    """Ray asks cloud metadata addresses at its start, unless its HOME has a bootstrap file: so it gets its own."""
    (home / _BOOTSTRAP_FILE).write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it would find its own address by way of a public DNS server's
        **ACTOR_ENVIRONMENT,
        "RAY_memory_monitor_refresh_ms": "0",  # pools are sized to fill memory; that is no reason to kill a worker
        "RAY_DEDUP_LOGS": "0",
        "RAY_ROTATION_MAX_BYTES": str(8 << 20),  # by default, each of its processes may log 3 GiB
        "RAY_ROTATION_BACKUP_COUNT": "1",
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _TUNABLES),
        "RAY_worker_niceness": "0",  # by default, any other process on the host would come before a step
        "RAY_AUTH_MODE": "token" if shared_secret else "disabled",
        "RAY_AUTH_TOKEN": shared_secret,
        secret.VARIABLE: shared_secret,
        # By default a node ends its actors a minute after it has lost its head, or as soon as it meets a new one.
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(10**9),
        "RAY_raylet_liveness_self_check_interval_ms": str(10**12),
        "RAY_health_check_failure_threshold": "200",  # a head gives a node up after ten minutes or more
        "GRPC_ENABLE_FORK_SUPPORT": "0",
    }


def start_node(settings: Settings, home: Path, address: str, resource: str, forward_logs: bool) -> Any:
    """Start the node, which alone has `resource`, and make this process its driver."""
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    if not (Path.home() / _BOOTSTRAP_FILE).exists() or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        raise StartError("Ray must be started through tercet.cluster.")
    ports, is_head = Ports.of(settings), not settings.ray_address
    fixed: dict[str, Any] = dict.fromkeys(_NODE_PORTS, 0)
    if ports.ray_node != ANY_PORT:
        fixed = dict(zip(_NODE_PORTS, ports.ray_node, strict=False))
        fixed |= {"min_worker_port": ports.ray_actors[0], "max_worker_port": ports.ray_actors[-1]}
    parameters = RayParams(
        gcs_address=settings.ray_address,
        gcs_server_port=settings.ray_port if is_head and settings.node_address else None,
        node_ip_address=address,
        num_cpus=0,
        num_gpus=0,
        resources={resource: 10_000, "TPU": 0},  # counting TPUs would ask a metadata address too
        object_store_memory=80 << 20,  # the least that Ray accepts; nothing is put there
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        temp_dir=str(home),
        plasma_directory=str(home),
        **fixed,
    )
    logging.getLogger("ray").setLevel(logging.ERROR)
    if is_head and settings.node_address:
        os.environ[_DELAY] = f"{_LATE_POLLS}=250000:250000"
    # Even with usage statistics off, a head that is not marked as ray.init's tells Ray's makers that they are off.
    node = Node(parameters, head=is_head, shutdown_at_exit=False, ray_init_cluster=is_head)
    os.environ.pop(_DELAY, None)  # or the driver would announce it
    ray.init(
        node.gcs_address, namespace="tercet", logging_level=logging.ERROR, _node_ip_address=address, _temp_dir=str(home)
    )
    if not forward_logs:  # under a new head, the threads that poll for other nodes' logs would spin
        ray._private.worker.global_worker.threads_stopped.set()
    return node
