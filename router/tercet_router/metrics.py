"""A router's metrics. No number is published by two routers, so any of them may be summed over all.

Every series of a counter exists from the start: Prometheus would miss the first rise of one that appeared at 1.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import grpc
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tercet_proto import inference_pb2 as api
from tercet_router.timeline import Stage, Timeline

if TYPE_CHECKING:
    from tercet_router.dispatch import Dispatcher

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]
_STATUSES = ("OK", "CANCELLED", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED", "UNAVAILABLE", "INTERNAL")
_CAUSES = ("worker_lost", "transfer_failed", "preempted", "slow_reader", "long_rope", "strayed")

_WORKER_GAUGES: dict[str, tuple[str, Callable[[api.WorkerStatus], float]]] = {
    "requests": ("Requests that a worker has, from all routers.", lambda status: status.requests),
    "pages": ("Pages in a worker's KV and embedding pools.", lambda status: status.pages_total),
    "pages_held": ("Those that requests hold.", lambda status: status.pages_held),
    "leases": ("Offers of pages that their reader has not released.", lambda status: status.leases),
    "bandwidth_bytes_per_second": ("The speed of a worker's NIXL reads.", lambda status: status.bandwidth),
}


class RequestMetrics:
    """Each request is counted once, when it ends."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tercet_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"tercet_{name}_seconds", meaning, labels, buckets=_SECONDS, registry=registry)

        disable_created_metrics()
        self._requests = counter("requests", "Generation requests that have ended, by gRPC status.", "status")
        for status in _STATUSES:
            self._requests.labels(status)
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of accepted requests.")
        self._cached_tokens = counter("cached_tokens", "Those that were not computed again.")
        self._completion_tokens = counter("completion_tokens", "Tokens in the returned choices.")
        self._images = counter("images", "Images of accepted requests.")
        self._cached_images = counter("cached_images", "Those that did not go through the tower again.")
        self._transfer_bytes = counter("transfer_bytes", "KV pages and embeddings that were read over NIXL.")
        stages = seconds("stage", "The time that a request spent in a stage, over all its attempts.", "stage")
        self._stages = {stage: stages.labels(stage) for stage in Stage}
        self._first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._token_gap = seconds("token_gap", "A finished request's mean time from one token to the next.")
        self._duration = seconds("request_duration", "From a finished request's arrival to its last token.")

    def count(self, timeline: Timeline, status: grpc.StatusCode) -> None:
        self._requests.labels(status.name).inc()
        self._prompt_tokens.inc(timeline.prompt_tokens)
        self._cached_tokens.inc(timeline.cached_tokens)
        self._completion_tokens.inc(timeline.completion_tokens)
        self._images.inc(timeline.images)
        self._cached_images.inc(timeline.cached_images)
        self._transfer_bytes.inc(sum(stretch.bytes for stretch in timeline.stretches))
        for stage, seconds in timeline.totals().items():
            self._stages[stage].observe(seconds)
        if timeline.first_token is not None:
            self._first_token.observe(timeline.first_token)
        if status is grpc.StatusCode.OK:
            self._duration.observe(timeline.seconds)
            if (gap := timeline.token_gap()) is not None:
                self._token_gap.observe(gap)


def retry_counter(registry: CollectorRegistry) -> Counter:
    retries = Counter("tercet_retries", "Attempts given up for a new one.", ["cause"], registry=registry)
    for cause in _CAUSES:
        retries.labels(cause)
    return retries


class Gauges(Collector):
    """Read off the dispatcher at each scrape, on its event loop."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[GaugeMetricFamily]:
        dispatcher = self._dispatcher
        yield GaugeMetricFamily("tercet_router_ready", "Whether this router can serve a request.", dispatcher.ready)
        yield GaugeMetricFamily("tercet_requests_open", "Requests running or queued.", len(dispatcher.tickets))
        yield GaugeMetricFamily("tercet_requests_held", "Requests that wait for a worker.", len(dispatcher.held))

        meaning = "What a pool is asked for: requests for encoder and prefill, full workers for decode."
        demand = GaugeMetricFamily("tercet_pool_demand", meaning, labels=["pool"])
        for pool, value in dispatcher.demand.mean()._asdict().items():
            demand.add_metric([pool], value)
        yield demand

        workers = dispatcher.cluster(published=True).workers
        labels = ["worker", "roles", "state", "host", "device", "transport"]
        info = GaugeMetricFamily("tercet_worker_info", "1 for each worker.", labels=labels)
        for each in workers:
            info.add_metric([each.id, each.roles, each.state, each.host, each.device, each.transport], 1)
        yield info
        for name, (meaning, read) in _WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(f"tercet_worker_{name}", meaning, labels=["worker", "roles"])
            for each in workers:
                gauge.add_metric([each.id, each.roles], read(each))
            yield gauge
