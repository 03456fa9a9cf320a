"""Starting and stopping a cluster on this machine."""

from tercet.cluster.local import Cluster, serve

__all__ = ["Cluster", "serve"]
