"""What a gateway counts, and whose metrics it serves."""

import contextlib
import json

import grpc
import pytest

from tercet_proto import inference_pb2 as api
from tests.gateway.mock import HANG, HELLO, Abort, Router, piece, start_gateway
from tests.support.harm import until
from tests.support.monitoring import samples


def counted(gateway):
    found = +samples(gateway.send("/metrics").data.decode())
    return {key[1:]: value for key, value in found.items() if key[0] == "tercet_http_requests_total"}


def test_each_post_is_counted_once_by_how_it_ended(router):
    with start_gateway(router) as gateway:
        gateway.chat(), gateway.chat(stream=True), gateway.chat(n="many"), gateway.send("/nowhere", {})
        router.script = [piece("Hi"), Abort(grpc.StatusCode.UNAVAILABLE)]
        assert gateway.complete(stream=True).status == gateway.respond(stream=True).status == 200
        router.script = [HANG]
        with contextlib.closing(gateway.connection()) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps({"messages": HELLO}))
            assert router.hanging.acquire(timeout=60)
        until(lambda: len(counted(gateway)) == 5)
        assert counted(gateway) == {
            ("200", "/v1/chat/completions"): 2,
            ("400", "/v1/chat/completions"): 1,
            ("499", "/v1/chat/completions"): 1,
            ("503", "/v1/completions"): 1,
            ("503", "/v1/responses"): 1,
        }


def test_only_a_router_of_its_own_is_in_a_gateways_metrics_and_they_outlast_it(router):
    with Router() as other, start_gateway(router, other) as sharing, start_gateway(other) as owning:
        assert b"tercet_requests_open" in owning.send("/metrics").data
        assert b"tercet_requests_open" not in sharing.send("/metrics").data
        other.server.stop(0).wait()
        assert owning.chat().status == 503 and counted(owning) == {("503", "/v1/chat/completions"): 1}


@pytest.mark.parametrize("usage", [False, True])
@pytest.mark.parametrize("method", ["chat", "complete"])
def test_timings_come_when_asked_for_and_in_a_streams_last_chunk(gateway, router, method, usage):
    ask = getattr(gateway, method)
    timing = {"stage": "queue", "start": 0.0, "seconds": 0.5, "worker": "", "attempt": 0, "bytes": 0}
    assert "timings" not in ask().json and not router.request.timings
    router.last.timings.append(api.Timing(**timing))
    assert ask(return_timings=True).json["timings"] == [timing] and router.request.timings
    last = ask(return_timings=True, stream=True, stream_options={"include_usage": usage}).events[-1]
    assert (last["timings"], last["choices"], "usage" in last) == ([timing], [], usage)
    assert gateway.complete(prompt=["a", "b"], return_timings=True).error["param"] == "return_timings"


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1:8000", "http://127.0.0.1:8000", 200),
        ("localhost:8000", "http://localhost:8000", 200),
        ("[::1]:8000", "http://[::1]:8000", 200),
        ("127.0.0.1:8000", "http://127.0.0.1:3000", 403),
        ("127.0.0.1:8000", "null", 403),
        ("app.example:8000", "http://app.example:8000", 403),
        ("localhost.app.example", "http://localhost.app.example", 403),
    ],
)
def test_without_a_key_its_own_page_may_post_unless_it_was_reached_by_a_name(gateway, host, origin, status):
    assert gateway.send("/v1/completions", {"prompt": "a"}, {"Host": host, "Origin": origin}).status == status


@pytest.mark.parametrize("members", [1, 32])
def test_a_callers_trace_reaches_the_router_and_a_long_state_does_not_fail_the_call(gateway, router, members):
    state = ",".join(f"{'k' * 250}{number}={'v' * 250}" for number in range(members))
    given = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": state}
    assert gateway.send("/v1/completions", {"prompt": "a"}, given).status == 200
    assert router.metadata["traceparent"] == given["traceparent"]
    assert router.metadata.get("tracestate") == (state if members == 1 else None)
