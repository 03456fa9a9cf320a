"""Keys, TLS, errors, hang-ups, several routers and draining."""

import contextlib
import json
import select
import socket
import ssl
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2

import tercet
from tercet_common.settings import Settings
from tercet_gateway import endpoint, routers, server
from tercet_proto import inference_pb2 as api
from tests.gateway.mock import HANG, HELLO, Abort, Router, piece, start_gateway
from tests.support.harm import until

Code = grpc.StatusCode
PATHS = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("code", "status", "retry_after"),
    [(Code.INVALID_ARGUMENT, 400, None), (Code.NOT_FOUND, 404, None), (Code.RESOURCE_EXHAUSTED, 429, "1"),
     (Code.UNAVAILABLE, 503, "1"), (Code.INTERNAL, 500, None)],
)  # fmt: skip
def test_a_routers_refusal_is_an_http_status_also_for_a_stream(gateway, router, stream, code, status, retry_after):
    router.refusal = Abort(code, "Not now: é.", "regex")
    for path, body in PATHS.items():
        reply = gateway.send(path, body | {"stream": stream, "guided_regex": "("})
        assert (reply.status, reply.headers["retry-after"]) == (status, retry_after)
        assert (reply.error["message"], reply.error["param"]) == ("Not now: é.", "guided_regex")
        assert reply.headers["x-request-id"] == router.request.request_id


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), [*PATHS.items(), ("/v1/completions", {"prompt": ["a", "b", "c"]})])
def test_a_client_that_hangs_up_cancels_its_calls(gateway, router, path, body, stream):
    router.script, calls = [piece("Hi"), HANG], len(body.get("prompt", "a"))
    with contextlib.closing(gateway.connection()) as connection:
        connection.request("POST", path, json.dumps(body | {"stream": stream}))
        assert all(router.hanging.acquire(timeout=10) for _ in range(calls))
        assert not router.cancelled.acquire(blocking=False)
    assert all(router.cancelled.acquire(timeout=10) for _ in range(calls))


def test_one_refused_prompt_cancels_the_rest_of_its_batch(gateway, router):
    def script(request):
        return (
            [Abort(Code.INVALID_ARGUMENT)] if request.prompt == "bad" and router.hanging.acquire(timeout=10) else [HANG]
        )

    router.script = script
    assert gateway.complete(prompt=["good", "bad"]).status == 400
    assert router.cancelled.acquire(timeout=10)


def test_a_deadline_ends_the_request(gateway, router):
    router.script = [HANG]
    reply = gateway.chat(timeout=0.5)
    assert (reply.status, reply.error["code"]) == (504, "timeout") and router.cancelled.acquire(timeout=10)


@pytest.mark.parametrize(("given", "kept"), [("trace-1.2", True), ("a b", False), ("é", False), ("x" * 129, False)])
def test_a_callers_request_id_is_kept_if_it_is_plain(gateway, router, given, kept):
    reply = gateway.send("/v1/completions", {"prompt": "a"}, {"X-Request-Id": given})
    assert reply.headers["x-request-id"] == router.request.request_id and (router.request.request_id == given) == kept


def test_a_wrong_path_or_method_gets_an_error_body(gateway):
    reply = gateway.send("/chat/completions", {})
    assert reply.status == 404 and "POST /v1/chat/completions" in reply.error["message"]
    assert gateway.send("/v1/completions").status == 405


def test_the_key_guards_all_but_the_probes(router):
    with start_gateway(router, api_key="secret") as gateway:
        for path in *PATHS, "/tokenize", "/detokenize", "/v1/models", "/v1/models/org/model", "/cluster", "/metrics":
            body = {} if path in PATHS or "token" in path else None
            for headers in (
                {},
                {"Authorization": "Bearer wrong"},
                {"Authorization": "secret"},
                {"Authorization": "Bearer é"},
            ):
                reply = gateway.send(path, body, headers)
                assert (reply.status, reply.error["code"]) == (401, "invalid_api_key")
        assert gateway.send("/health").status == gateway.send("/live").status == 200 and not router.requests
        assert gateway.send("/v1/completions", {"prompt": "a"}, {"Authorization": "bearer secret"}).status == 200
        assert router.metadata["authorization"] == "Bearer secret"


def test_a_large_body_is_refused_before_it_is_read(router):
    with start_gateway(router, max_request_bytes=1024) as gateway:
        announced = gateway.send("/v1/completions", b"", {"Content-Length": str(1 << 40)})
        chunked = gateway.send("/v1/completions", iter([b" " * 600] * 2))
        assert announced.status == chunked.status == 413 and "1,024 bytes" in chunked.error["message"]
        assert gateway.send("/v1/completions", b'{"prompt": "a"}'.ljust(1024)).status == 200


def test_a_body_that_stalls_is_refused(gateway, monkeypatch):
    monkeypatch.setattr(endpoint, "BODY_SECONDS", 0.1)
    reply = gateway.send("/v1/completions", b'{"prompt"', {"Content-Length": "100"})
    assert (reply.status, reply.headers["connection"]) == (408, "close") and "9 bytes" in reply.error["message"]


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\n"])
def test_a_connection_without_a_request_is_closed_but_not_one_that_awaits_an_answer(router, monkeypatch, sent):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.5)
    router.script = [HANG]
    with start_gateway(router) as gateway:
        address = gateway.connection()
        with socket.create_connection((address.host, address.port), timeout=30) as idle:
            idle.sendall(sent)
            assert gateway.chat(timeout=1).status == 504
            assert idle.recv(1) == b""


def test_only_the_origins_that_the_operator_names_may_call_from_a_page(gateway, router):
    ask = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in gateway.send("/v1/completions", None, ask, "OPTIONS").headers
    assert gateway.send("/v1/completions", {"prompt": "a"}, ask).status == 403 and not router.requests
    with start_gateway(router, cors_origin=["https://app.example"]) as opened:
        assert opened.send("/v1/completions", {"prompt": "a"}, ask).status == 200
        reply = opened.send("/v1/completions", None, ask, "OPTIONS")
    assert reply.headers["access-control-allow-origin"] == "https://app.example"


def test_health_follows_the_routers(gateway, router):
    assert gateway.send("/health").status == 200
    router.health.set("tercet.v1.Inference", health_pb2.HealthCheckResponse.NOT_SERVING)
    assert (gateway.send("/health").status, gateway.send("/live").status) == (503, 200)


def test_routers_take_turns_and_a_full_or_lost_one_is_passed_over(monkeypatch):
    made = []
    monkeypatch.setattr(server, "Routers", lambda *given: made.append(routers.Routers(*given)) or made[0])
    with Router() as first, Router() as second, start_gateway(first, second) as gateway:

        def statuses():
            return {gateway.chat(stream=stream).status for stream in (False, False, True, True)}

        until(lambda: made and [each.state for each in [*made[0]._routers.values()]] == [routers._SERVING] * 2)
        assert statuses() == {200} and len(first.requests) == len(second.requests) == 2
        first.refusal = Abort(Code.RESOURCE_EXHAUSTED)
        assert statuses() == {200}
        first.server.stop(0).wait()
        assert statuses() == {200} and gateway.send("/health").status == 200
        second.server.stop(0).wait()
        assert statuses() == {503} and gateway.send("/health").status == 503


def test_stopping_lets_a_request_finish(router):
    with start_gateway(router) as gateway, ThreadPoolExecutor(1) as thread:

        def script(request):
            gateway.stop()
            with contextlib.suppress(OSError):
                while True:
                    gateway.send("/live")
            return [piece("Late", finish_reason=api.STOP)]

        router.script = script
        assert thread.submit(gateway.complete).result().json["choices"][0]["text"] == "Late"


@pytest.mark.parametrize("name", ["DNS:tercet.example", "DNS:*.tercet.example", "IP:192.0.2.1"])
def test_tls_reaches_a_router_whose_certificate_has_another_name_and_an_unknown_issuer(tmp_path, name):
    def issue(file, *more):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{file}.key"]
        command = ["openssl", "req", "-x509", *key, "-subj", f"/CN={file}", "-out", f"{file}.pem", *more]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return SimpleNamespace(cert=tmp_path / f"{file}.pem", key=tmp_path / f"{file}.key")

    authority = issue("ca", "-addext", "keyUsage=keyCertSign")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    own, other = (issue(file, *signed, "-addext", f"subjectAltName={name}") for file in ("own", "other"))
    tls = {"tls_cert": str(own.cert), "tls_key": str(own.key)}
    with Router(own) as router, Router(other) as stranger, start_gateway(router, **tls) as gateway:
        context = ssl.create_default_context(cafile=authority.cert)
        context.check_hostname = False
        with urllib.request.urlopen(f"{gateway.url}/v1/models", context=context) as reply:
            assert json.load(reply)["data"][0]["id"] == "org/model"
        settings = Settings(model="unused", **tls)
        with tercet.Client.of(settings, router.address) as client:
            assert client.chat("Hello").text == "Hi there"
        with tercet.Client.of(settings, stranger.address) as client, pytest.raises(tercet.errors.UnavailableError):
            client.chat("Hello")


@contextlib.contextmanager
def cable(router):
    """Another address for the router. Once `cut` is set, its connection carries nothing and stays open."""

    def carry():
        with listener, listener.accept()[0] as near, socket.create_connection(router.address.split(":")) as far:
            listener.close()
            while not cut.is_set():
                for end in select.select([near, far], [], [], 0.02)[0]:
                    (far if end is near else near).sendall(end.recv(1 << 16))
            done.wait()

    listener, cut, done = socket.create_server(("127.0.0.1", 0)), threading.Event(), threading.Event()
    threading.Thread(target=carry, daemon=True).start()
    try:
        yield SimpleNamespace(address=f"127.0.0.1:{listener.getsockname()[1]}", cut=cut)
    finally:
        cut.set(), done.set()


def test_a_stream_ends_with_an_error_when_its_routers_host_vanishes(router):
    router.script = [piece("Hi"), HANG]
    with ThreadPoolExecutor() as pool, cable(router) as way, start_gateway(way, freeze_timeout=1) as gateway:
        connection = gateway.connection()
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", "stream": True}))
        response = connection.getresponse()
        assert b"Hi" in response.readline()
        way.cut.set()
        assert b'"error"' in pool.submit(response.read).result(20)
