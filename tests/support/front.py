"""The router's public side over a dispatcher that records each Job and answers with given tokens."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from prometheus_client import CollectorRegistry

from tercet_common.settings import Settings
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb
from tercet_router import server
from tercet_router.service import Inference
from tercet_router.timeline import Timeline


class Recorder:
    """Both the dispatcher and its tickets."""

    def __init__(self, config=None, kv_tokens=1 << 20, **facts):
        facts = {"max_model_len": 2048, "vocabulary": 500, "eos_tokens": [2]} | facts
        model = pb.ModelFacts(generation_config_json=json.dumps(config or {}), **facts)
        self._card = pb.Card(model=model, page_tokens=16, kv_tokens=kv_tokens, embedding_tokens=4096)
        self.registry, self.ready, self.prompt_logprobs = CollectorRegistry(), True, ()
        self.jobs, self.layouts, self.answer, self.tickets, self.error = [], [], [5], 0, None
        self.flowing = threading.Event()  # While it is clear, an answer stops before its last token.
        self.flowing.set()

    def card(self):
        return self._card

    def cluster(self):
        return api.Cluster()

    @contextlib.contextmanager
    def open(self, request_id, timeline=None):
        self.tickets += 1
        try:
            yield self
        finally:
            self.tickets -= 1

    async def describe(self, describe):
        return self.layouts

    async def start(self, job):
        if self.error:
            raise self.error
        self.jobs.append(job)

    async def __aiter__(self):
        for token in self.answer[:-1]:
            yield [pb.Tokens(tokens=[token])]
        while not self.flowing.is_set():
            await asyncio.sleep(0.01)
        yield [pb.Tokens(tokens=self.answer[-1:], finish_reason=api.STOP, last=True)]


class Front:
    """Without gRPC."""

    def __init__(self, folder, recorder=None, **settings):
        self.recorder = recorder or Recorder()
        self._service = Inference(Settings(model="test", **settings), folder, self.recorder)

    def generate(self, request):
        return asyncio.run(self._service.generator().generate(request, None, Timeline("test")))

    def job(self, **fields):
        if not {"prompt", "prompt_tokens", "chat"} & set(fields):
            fields["prompt_tokens"] = {"ids": [7] * 10}
        self.generate(api.GenerateRequest(**fields))
        return self.recorder.jobs[-1]

    def tokens(self, chat, **fields):
        return list(self.job(chat=chat, **fields).prompt.tokens)


@contextlib.contextmanager
def listening(folder, recorder, **fields):
    """Gives the address, and a function that begins the drain."""
    settings, stop, started = Settings(model="test", **{"grpc_port": 0} | fields), asyncio.Event(), Future()

    async def serve():
        loop = asyncio.get_running_loop()
        try:
            await server.serve(settings, folder, recorder, lambda port: started.set_result((loop, port)), stop)
        except Exception as error:
            started.set_exception(error)

    def drain():
        if not stop.is_set():
            loop.call_soon_threadsafe(stop.set)

    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(asyncio.run, serve())
        loop, port = started.result()
        try:
            yield f"127.0.0.1:{port}", drain
        finally:
            recorder.flowing.set()
            drain()
            serving.result()
