"""What a router counts about the requests it answers."""

from prometheus_client import CollectorRegistry, Counter, Histogram

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 300)


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tercet_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"tercet_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Generation requests that have ended, by gRPC status.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of accepted requests.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were not computed again.")
        self.completion_tokens = counter("completion_tokens", "Tokens in the returned choices.")
        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first delivered token.")
        self.duration = seconds("request_duration", "From a request's arrival to its last token.")
