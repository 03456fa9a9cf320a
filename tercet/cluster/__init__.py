"""Starting and stopping a cluster, or one host's part of it."""

from tercet.cluster.host import Host
from tercet.cluster.whole import Cluster, serve

__all__ = ["Cluster", "Host", "serve"]
