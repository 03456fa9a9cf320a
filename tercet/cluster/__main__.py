"""A keeper, as a `Host` starts it."""

from tercet.cluster.keeper import main

main()
