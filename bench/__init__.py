"""Fixed workloads, sent by one client to Tercet and to a peer. Start with `python -m bench --help`."""
