"""A request's spans, written from its timeline once it is over. So workers need no collector and no common clock."""

from collections.abc import Mapping

import grpc
from opentelemetry import trace

from tercet_common import traces
from tercet_router.timeline import Timeline

SERVER_FAULTS = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNAVAILABLE)


class RequestSpans:
    def __init__(self, exports: traces.Traces, method: str, metadata: Mapping[str, str], timeline: Timeline) -> None:
        self._exports = exports
        self._timeline = timeline
        self._root = exports.tracer("router").start_span(
            method, traces.caller(metadata), trace.SpanKind.SERVER, start_time=timeline.began_ns
        )
        timeline.trace_id = traces.id_of(self._root)

    def end(self, model: str, status: grpc.StatusCode) -> None:
        """An error's message may quote the request, so only its code goes in."""
        root, timeline = self._root, self._timeline
        if not root.is_recording():
            return
        parents = [root]
        for number, attempt in enumerate(timeline.attempts, 1):
            facts: dict[str, str | int] = {"tercet.attempt": number}
            if attempt.given_up:
                facts["tercet.retry_cause"] = attempt.given_up
            parents.append(self._write("router", "attempt", root, attempt.start, attempt.end, facts))
        for each in timeline.stretches:
            facts = {"tercet.worker": each.worker} if each.worker else {}
            if each.bytes:
                facts["tercet.bytes"] = each.bytes
            self._write(each.service, each.stage.value, parents[each.attempt], each.start, each.end, facts)
        root.set_attributes(
            {
                "tercet.request_id": timeline.request_id,
                "tercet.status": status.name,
                "tercet.images": timeline.images,
                "tercet.cached_tokens": timeline.cached_tokens,
                "gen_ai.request.model": model,
                "gen_ai.usage.input_tokens": timeline.prompt_tokens,
                "gen_ai.usage.output_tokens": timeline.completion_tokens,
            }
        )
        if timeline.first_token is not None:
            root.add_event("first token", timestamp=self._ns(timeline.first_token))
        if status in SERVER_FAULTS:
            root.set_status(trace.StatusCode.ERROR)
        root.end(self._ns(timeline.seconds))

    def _write(
        self, service: str, name: str, parent: trace.Span, start: float, end: float, facts: Mapping[str, str | int]
    ) -> trace.Span:
        span = self._exports.tracer(service).start_span(
            name, trace.set_span_in_context(parent), attributes=facts, start_time=self._ns(start)
        )
        span.end(self._ns(end))
        return span

    def _ns(self, seconds: float) -> int:
        return self._timeline.began_ns + int(seconds * 1e9)
