"""The head process, as `Cluster` starts it."""

from tercet.cluster.head import main

main()
