"""Fixed workloads, and the client that times them against any OpenAI-compatible server."""
