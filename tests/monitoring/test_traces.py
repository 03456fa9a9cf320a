"""A real gateway and router that export to a collector on loopback, before real workers."""

import contextlib
import json
import logging
import secrets
import threading
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry import trace

import tercet
from tercet_proto import inference_pb2 as api
from tercet_proto.inference_pb2_grpc import InferenceStub
from tercet_router.ticket import Ticket
from tests.gateway.mock import Router, start_gateway
from tests.support.engine import start_router
from tests.support.harm import until
from tests.support.monitoring import Collector
from tests.support.pictures import data_url, picture
from tests.support.processors import PROCESSORS
from tests.support.served import Setup, on_engine

SPLIT = Setup("qwen3_vl", workers="e,p,d", prefill_chunk=11, logits_processor=PROCESSORS)
SECRET = "my-private-words"
CALLER = "00f067aa0ba902b7"


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@contextlib.contextmanager
def front(engine, **fields):
    """Stopping them sends what is left of their spans."""
    settings = SPLIT.settings().model_copy(update=fields)
    with (
        start_router(settings, engine.worker_addresses) as address,
        start_gateway(SimpleNamespace(address=address), **fields) as gateway,
    ):
        until(lambda: len(gateway.send("/cluster").json["workers"]) == 3)
        gateway.router_address = address
        yield gateway


def chat(gateway, traceparent=None, **fields):
    image = {"type": "image_url", "image_url": {"url": data_url(picture(7))}}
    body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": SECRET}]}], "max_tokens": 8}
    body |= {"min_tokens": 8, "cache_salt": secrets.token_hex()} | fields
    return gateway.send("/v1/chat/completions", body, {"traceparent": traceparent} if traceparent else {})


def tree(spans, parent):
    """Each kind of span under `parent`, with the kinds under it."""
    return {(span.service[7:], span.name): tree(spans, span.id) for span in spans if span.parent == parent}


def leaves(*kinds):
    return {tuple(kind.split()): {} for kind in kinds}


STAGES = leaves(
    *("encoder preprocess", "router prepare", "decode queue", "prefill prefill_queue", "encoder encode"),
    *("prefill transfer", "prefill prefill", "decode transfer", "decode decode"),
)


@on_engine(SPLIT)
def test_a_request_is_one_trace_over_all_services_and_attempts_under_its_callers_span(engine, collector, monkeypatch):
    def move(ticket, report):
        on_tokens(ticket, report)
        if len(ticket.timeline.attempts) == 1:
            ticket._retry("worker_lost", "")

    calm, moved, direct, unsampled = (secrets.token_hex(16) for _ in range(4))
    with front(engine, otlp_endpoint=collector.url) as gateway:
        reply = chat(gateway, f"00-{calm}-{CALLER}-01", return_timings=True)
        chat(gateway, f"00-{unsampled}-{CALLER}-00")
        fresh = [chat(gateway, given).headers["x-request-id"] for given in (None, "00-nonsense")]
        with grpc.insecure_channel(gateway.router_address) as channel:
            metadata = [("traceparent", f"00-{direct}-{CALLER}-01"), ("other-bin", b"\xff")]
            InferenceStub(channel).Generate(api.GenerateRequest(prompt=SECRET, max_tokens=2), metadata=metadata)
        on_tokens = Ticket.on_tokens
        monkeypatch.setattr(Ticket, "on_tokens", move)
        assert b"[DONE]" in chat(gateway, f"00-{moved}-{CALLER}-01", stream=True).data

    spans = collector.trace(calm)
    routed = leaves("router prepare") | {("router", "attempt"): STAGES}
    served = leaves("gateway load_images") | {("router", "tercet.v1.Inference/Generate"): routed}
    assert tree(spans, CALLER) == {("gateway", "POST /v1/chat/completions"): served}
    by_id = {span.id: span for span in spans}
    for span in spans:
        outer = by_id.get(span.parent, span)
        assert span.start <= span.end and not span.failed
        assert (
            span.service == "tercet-gateway" or outer is spans[0] or outer.start <= span.start <= span.end <= outer.end
        )
    assert {span.facts.get("tercet.request_id") for span in spans} == {None, reply.headers["x-request-id"]}
    stages = [span for span in spans if (span.service[7:], span.name) in STAGES]
    assert [(span.name, span.facts.get("tercet.worker", ""), (span.end - span.start) / 1e9) for span in stages] == [
        (each["stage"], each["worker"], pytest.approx(each["seconds"], abs=1e-6)) for each in reply.json["timings"]
    ]

    attempts = [span for span in collector.trace(moved) if span.name == "attempt"]
    assert [span.facts for span in attempts] == [
        {"tercet.attempt": 1, "tercet.retry_cause": "worker_lost"},
        {"tercet.attempt": 2},
    ]
    assert tree(collector.spans, attempts[0].id) == STAGES
    assert tree(collector.spans, attempts[1].id).keys() >= {("prefill", "prefill"), ("decode", "decode")}

    assert list(tree(collector.trace(direct), CALLER)) == [("router", "tercet.v1.Inference/Generate")]
    assert not collector.trace(unsampled)
    for request_id in fresh:
        (own,) = {span.trace for span in collector.spans if span.facts.get("tercet.request_id") == request_id}
        assert tree(collector.trace(own), "") == tree(spans, CALLER)
    assert len({span.trace for span in collector.spans}) == 5


@on_engine(SPLIT)
def test_no_text_of_a_request_gets_into_a_span_or_a_log_however_it_ends(engine, collector, caplog):
    for package in ("gateway", "router", "core"):
        caplog.set_level(logging.DEBUG, f"tercet_{package}")
    cases = {
        200: {"stop": SECRET, "user": SECRET},
        400: {"guided_json": {"$ref": f"#/{SECRET}"}},
        404: {"model": SECRET},
        500: {"logits_processors": ["failing"]},
    }
    with front(engine, otlp_endpoint=collector.url) as gateway:
        replies = {status: chat(gateway, request_id=f"case-{status}", **fields) for status, fields in cases.items()}
    assert [reply.status for reply in replies.values()] == list(cases)
    assert SECRET in replies[404].error["message"] and "on purpose" in replies[500].error["message"]

    logged = json.dumps([vars(record) for record in caplog.records], default=repr)
    for text in SECRET, "'on purpose'":  # as an exception's text has it, and no line of source
        assert text not in logged and text.encode() not in collector.received
    for status in cases:
        spans = [span for span in collector.spans if span.facts.get("tercet.request_id") == f"case-{status}"]
        assert [span.failed for span in spans] == [status == 500] * 2
        records = [record for record in caplog.records if getattr(record, "request_id", "") == f"case-{status}"]
        loggers = {"tercet_gateway", "tercet_router"} | ({"tercet_core"} if status == 500 else set())
        assert {record.name.partition(".")[0] for record in records} == loggers
        assert {record.trace_id for record in records if hasattr(record, "trace_id")} == {spans[0].trace}


@on_engine(SPLIT)
def test_nothing_is_exported_without_the_setting(engine, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    with front(engine) as gateway:
        assert chat(gateway, f"00-{secrets.token_hex(16)}-{CALLER}-01").status == 200
    assert not collector.received


def test_a_collector_that_does_not_answer_holds_up_no_request(collector, monkeypatch):
    arrived, answer, export = threading.Event(), threading.Event(), collector.finish_request
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setattr("tercet_common.traces._EXPORT_SECONDS", 600)
    monkeypatch.setattr(collector, "finish_request", lambda *call: (arrived.set(), answer.wait(200), export(*call)))
    with Router() as router, start_gateway(router, otlp_endpoint=f"{collector.url}/v1/traces") as gateway:
        assert gateway.chat().status == 200 and arrived.wait(60)
        assert gateway.chat().status == 200 and not collector.spans
        answer.set()
    assert len(collector.spans) == 2


def test_the_python_client_sends_its_current_span_and_returns_timings():
    span = trace.NonRecordingSpan(trace.SpanContext(7, 9, False, trace.TraceFlags(trace.TraceFlags.SAMPLED)))
    with Router() as router, tercet.Client(router.address) as client:
        router.last.timings.add(stage="queue")
        client.complete("Once")
        assert "traceparent" not in router.metadata and not router.request.timings
        with trace.use_span(span):
            assert [timing.stage for timing in client.complete("Once", timings=True).timings] == ["queue"]
        assert router.metadata["traceparent"] == f"00-{7:032x}-{9:016x}-01" and router.request.timings
