import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet_common import errors
from tercet_proto import inference_pb2 as api
from tercet_proto.inference_pb2_grpc import InferenceStub
from tests.support.front import Recorder, listening
from tests.support.models import model_folder

HELLO = api.GenerateRequest(prompt="a private matter")
Code = grpc.StatusCode


@pytest.fixture
def recorder():
    recorder = Recorder(vocabulary=600)
    recorder.answer = [39, 72, 2]  # "H", "i" and the end.
    return recorder


@pytest.fixture
def start(recorder):
    return lambda **settings: listening(model_folder("llama"), recorder, **settings)


@pytest.fixture
def channel(start):
    with start(max_request_bytes=10_000) as (address, _), grpc.insecure_channel(address) as channel:
        yield channel


def failure(call):
    with pytest.raises(grpc.RpcError) as failed:
        call()
    return failed.value


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def serving(channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return reply.status == reply.SERVING


def test_a_stream_begins_with_acceptance_ends_with_usage_and_adds_up_to_the_whole(channel):
    stub = InferenceStub(channel)
    request = api.GenerateRequest(prompt="so", request_id="mine", echo=True)
    first, *rest = stub.GenerateStream(request)
    whole = stub.Generate(request)
    assert first == api.GenerateResponse(request_id="mine")
    assert [(piece.prompt_text, piece.choices[0].text) for piece in rest] == [("so", "H"), ("", "i"), ("", "")]
    assert list(whole.choices) == [api.Choice(text="Hi", tokens=[39, 72, 2], finish_reason=api.STOP)]
    assert rest[-1].usage == whole.usage == api.Usage(prompt_tokens=len(whole.prompt_tokens), completion_tokens=3)


def test_tokenizing_and_detokenizing_give_back_a_text_longer_than_the_context(channel):
    stub = InferenceStub(channel)
    tokens = stub.Tokenize(api.TokenizeRequest(prompt="Zürich 🙂 " * 250))
    assert len(tokens.ids) > stub.GetModel(api.GetModelRequest()).max_model_len
    assert stub.Detokenize(tokens).text == "Zürich 🙂 " * 250
    assert failure(lambda: stub.Detokenize(api.TokenIds(ids=[-1]))).code() == Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (errors.InvalidRequestError, Code.INVALID_ARGUMENT),
        (errors.NotFoundError, Code.NOT_FOUND),
        (errors.OverloadedError, Code.RESOURCE_EXHAUSTED),
        (errors.UnavailableError, Code.UNAVAILABLE),
        (errors.InternalError, Code.INTERNAL),
    ],
)
def test_a_refusal_comes_before_any_message_with_its_code_and_field_and_is_counted(channel, recorder, error, code):
    stub, recorder.error = InferenceStub(channel), error("Nö. " * 9000, "regex")
    refused = failure(lambda: next(stub.GenerateStream(HELLO)))
    assert (refused.code(), refused.details()[:4]) == (code, "Nö. ")
    assert dict(refused.trailing_metadata()) == {"tercet-field": "regex"}
    eventually(
        lambda: f'tercet_requests_total{{status="{code.name}"}} 1' in stub.GetMetrics(api.GetMetricsRequest()).text
    )


def test_a_fault_in_the_router_shows_the_prompt_to_no_log(channel, recorder, caplog):
    recorder.error = KeyError(HELLO.prompt)
    assert failure(lambda: InferenceStub(channel).Generate(HELLO)).code() == Code.INTERNAL
    assert "KeyError" in caplog.text and "private" not in caplog.text


def test_a_request_past_the_size_limit_is_refused(channel):
    refused = failure(lambda: InferenceStub(channel).Generate(api.GenerateRequest(prompt="x" * 10_001)))
    assert refused.code() == Code.RESOURCE_EXHAUSTED and "10000" in refused.details()


def test_a_hang_up_or_a_deadline_frees_the_ticket(channel, recorder, caplog):
    stub = InferenceStub(channel)
    recorder.flowing.clear()
    stream = stub.GenerateStream(HELLO)
    next(stream)
    assert recorder.tickets == 1
    stream.cancel()
    assert failure(lambda: stub.Generate(HELLO, timeout=0.2)).code() == Code.DEADLINE_EXCEEDED
    eventually(lambda: recorder.tickets == 0)
    assert not caplog.text


def test_health_follows_the_dispatcher(channel, recorder):
    assert serving(channel)
    recorder.ready = False
    eventually(lambda: not serving(channel))
    recorder.ready = True
    eventually(lambda: serving(channel))


def test_a_drain_lets_accepted_requests_finish_and_turns_new_ones_away(start, recorder):
    recorder.flowing.clear()
    with start() as (address, drain), grpc.insecure_channel(address) as channel:
        stub = InferenceStub(channel)
        stream = stub.GenerateStream(HELLO)
        next(stream)
        drain()
        eventually(lambda: stub.GetModel.future(api.GetModelRequest()).code() == Code.UNAVAILABLE)
        recorder.flowing.set()
        assert list(stream)[-1].choices[0].finish_reason == api.STOP


def test_the_key_guards_every_call_but_health(start):
    with start(api_key="sesame") as (address, _), grpc.insecure_channel(address) as channel:
        stub = InferenceStub(channel)
        for method in api.DESCRIPTOR.services_by_name["Inference"].methods:
            call = channel.unary_stream(f"/tercet.v1.Inference/{method.name}")
            for metadata in ((), (("authorization", "Bearer sesam"),), (("authorization", "sesame"),)):
                assert failure(call(b"", metadata=metadata).__next__).code() == Code.UNAUTHENTICATED
        assert stub.Generate(HELLO, metadata=(("authorization", "Bearer sesame"),)).choices[0].text == "Hi"
        assert serving(channel)


def test_with_a_certificate_only_tls_is_spoken(start, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with start(tls_cert=str(cert), tls_key=str(key)) as (address, _):
        with grpc.secure_channel(address, grpc.ssl_channel_credentials(cert.read_bytes())) as channel:
            assert InferenceStub(channel).Generate(HELLO).choices[0].text == "Hi"
        with grpc.insecure_channel(address) as channel:
            assert failure(lambda: InferenceStub(channel).Generate(HELLO)).code() == Code.UNAVAILABLE


def test_a_taken_port_stops_the_start(start):
    with start() as (address, _):
        second = listening(model_folder("llama"), Recorder(), grpc_port=int(address.rpartition(":")[2]))
        with pytest.raises(errors.StartError, match="--grpc-port"):
            second.__enter__()


def test_grpcurl_finds_and_calls_the_service_through_reflection(start):
    grpcurl = shutil.which("grpcurl", path=f"{os.environ['PATH']}:{Path(sys.prefix, 'tools', 'bin')}")
    assert grpcurl, "`make test` installs grpcurl."
    with start(api_key="sesame") as (address, _):

        def call(*arguments, body="{}"):
            options = ["-plaintext", "-H", "authorization: Bearer sesame", "-d", body]
            return subprocess.check_output([grpcurl, *options, address, *arguments])

        assert b"tercet.v1.Inference" in call("list")
        body = '{"chat": {"messages": [{"role": "user", "content": [{"text": "Hello"}]}]}}'
        assert json.loads(call("tercet.v1.Inference/Generate", body=body))["choices"][0]["text"] == "Hi"
        assert call("tercet.v1.Inference/GenerateStream", body=body).count(b"request_id") == 4
        assert json.loads(call("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
