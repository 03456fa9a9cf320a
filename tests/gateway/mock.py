"""A router that plays a script, and the real gateway on a thread in front of it."""

import asyncio
import contextlib
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
import openai
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tercet_common.settings import Settings
from tercet_gateway.server import serve
from tercet_proto import inference_pb2 as api
from tercet_proto import inference_pb2_grpc

HANG = "hang"
"""In a script: wait until the caller gives up."""
HELLO = [{"role": "user", "content": "Hello"}]
USAGE = api.Usage(prompt_tokens=7, completion_tokens=3, cached_tokens=4, reasoning_tokens=1)


class Abort(NamedTuple):
    code: grpc.StatusCode
    message: str = "It was scripted."
    field: str = ""


def piece(text="", **fields):
    return api.GenerateResponse(choices=[api.Choice(text=text, **fields)])


def joined(responses):
    """As the proto says that pieces are joined."""
    whole, choices = api.GenerateResponse(), {}
    for response in responses:
        whole.MergeFrom(response)
    for each in whole.choices:
        choice = choices.setdefault(each.index, api.Choice())
        text, reasoning, calls = choice.text + each.text, choice.reasoning + each.reasoning, list(choice.tool_calls)
        for call in each.tool_calls:
            if call.id:
                calls.append(call)
            else:
                calls[call.index].arguments += call.arguments
        choice.MergeFrom(each)
        choice.text, choice.reasoning = text, reasoning
        choice.ClearField("tool_calls")
        choice.tool_calls.extend(calls)
    whole.ClearField("choices")
    whole.choices.extend(choices[index] for index in sorted(choices))
    return whole


class Router(inference_pb2_grpc.InferenceServicer):
    def __init__(self, certificate=None):
        self.model = api.Model(name="org/model", max_model_len=99, takes_images=True, takes_chats=True)
        self.health = health.HealthServicer()
        self.server = grpc.server(ThreadPoolExecutor(32), options=[("grpc.max_receive_message_length", 1 << 23)])
        inference_pb2_grpc.add_InferenceServicer_to_server(self, self.server)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self.server)
        if certificate:
            credentials = grpc.ssl_server_credentials([(certificate.key.read_bytes(), certificate.cert.read_bytes())])
            port = self.server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = self.server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{port}"
        self.reset()

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *_):
        self.server.stop(0).wait()

    def reset(self):
        self.requests, self.metadata, self.refusal = [], {}, None
        self.hanging, self.cancelled = threading.Semaphore(0), threading.Semaphore(0)
        self.script = [piece("Hi", tokens=[5]), piece(" there", tokens=[6, 2], finish_reason=api.STOP)]
        """A list of responses, HANG and Abort, or a function from the request to one."""
        self.last = api.GenerateResponse(usage=USAGE)
        self.workers = [api.WorkerStatus(id="epd-1", roles="epd", state="ready", pages_total=9, bytes_received=1 << 40)]
        self.health.set("tercet.v1.Inference", health_pb2.HealthCheckResponse.SERVING)

    @property
    def request(self):
        return self.requests[-1]

    def GenerateStream(self, request, context):
        self.requests.append(request)
        self.metadata = dict(context.invocation_metadata())
        script = self.script(request) if callable(self.script) else self.script
        for step in [self.refusal] if self.refusal else [api.GenerateResponse(request_id=request.request_id), *script]:
            if isinstance(step, Abort):
                context.set_trailing_metadata([("tercet-field", step.field)])
                context.abort(step.code, step.message)
            elif step is HANG:
                gone, cancelled = threading.Event(), self.cancelled
                if not context.add_callback(gone.set):
                    gone.set()
                self.hanging.release()
                if gone.wait(30):
                    cancelled.release()
                return
            else:
                yield step
        yield self.last

    def Generate(self, request, context):
        return joined(self.GenerateStream(request, context))

    def Tokenize(self, request, context):
        self.requests.append(request)
        return api.TokenIds(ids=request.prompt.encode() or [len(request.chat.messages)])

    def Detokenize(self, request, context):
        return api.DetokenizeResponse(text=bytes(request.ids).decode())

    def GetModel(self, request, context):
        return self.model

    def GetCluster(self, request, context):
        return api.Cluster(workers=self.workers)

    def GetMetrics(self, request, context):
        return api.Metrics(text="tercet_requests_open 0.0\n")


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        lines = [line[6:] for line in self.data.splitlines() if line.startswith(b"data: ")]
        return [json.loads(line) for line in lines if line != b"[DONE]"]


class Http:
    def __init__(self, url):
        self.url = url
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    def connection(self):
        return http.client.HTTPConnection(self.url.partition("//")[2], timeout=120)

    def send(self, path, body=None, headers=None, method=None):
        with contextlib.closing(self.connection()) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def chat(self, **fields):
        return self.send("/v1/chat/completions", {"messages": HELLO} | fields)

    def complete(self, **fields):
        return self.send("/v1/completions", {"prompt": "Once"} | fields)

    def respond(self, **fields):
        return self.send("/v1/responses", {"input": "Hello"} | fields)


@contextlib.contextmanager
def start_gateway(*routers, **fields):
    """`routers` have addresses. The gateway's `stop` makes it drain."""
    settings, stop, loop = Settings(model="unused", **fields), asyncio.Event(), uvloop.new_event_loop()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        gateway = Http(f"http{'s' if settings.tls_cert else ''}://127.0.0.1:{listener.getsockname()[1]}")
        gateway.stop = lambda: loop.call_soon_threadsafe(stop.set)
        addresses = [router.address for router in routers]
        serving = thread.submit(loop.run_until_complete, serve(settings, listener, addresses, stop, len(routers) == 1))
        try:
            yield gateway
        finally:
            gateway.openai.close()
            gateway.stop()
            serving.result(30)
            loop.close()
