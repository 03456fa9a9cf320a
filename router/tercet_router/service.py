"""The calls of the public gRPC API: each one's status, and what is recorded of it."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
from prometheus_client import generate_latest

from tercet_common import errors, logs
from tercet_common.settings import Settings
from tercet_common.traces import Traces
from tercet_proto import inference_pb2 as api
from tercet_proto import inference_pb2_grpc
from tercet_router.checks import MAX_LABEL
from tercet_router.dispatch import Dispatcher
from tercet_router.generation import Generator, Send
from tercet_router.metrics import RequestMetrics
from tercet_router.spans import SERVER_FAULTS, RequestSpans
from tercet_router.template import ChatTemplate, find_template
from tercet_router.timeline import Timeline
from tercet_router.tokenizer import Tokenizer

Context = grpc.aio.ServicerContext

SERVICE = api.DESCRIPTOR.services_by_name["Inference"].full_name
# The status's text travels in a header, and clients refuse large ones.
_MAX_DETAIL_BYTES = 2000
_CODES = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
log = logging.getLogger(__name__)


class Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, settings: Settings, folder: Path, dispatcher: Dispatcher) -> None:
        self._settings = settings
        self._dispatcher = dispatcher
        self._metrics = RequestMetrics(dispatcher.registry)
        self.traces = Traces(settings)
        self._tokenizer = Tokenizer.load(folder)
        pretrained = self._tokenizer.pretrained
        source = find_template(settings, folder, pretrained)
        self._template = ChatTemplate(source, pretrained.special_tokens_map) if source else None
        self._generator: Generator | None = None

    def generator(self) -> Generator:
        """The rest of the model's description comes from the first worker."""
        if self._generator is None:
            facts = self._dispatcher.card().model
            self._generator = Generator(self._settings, facts, self._tokenizer, self._template, self._dispatcher)
        return self._generator

    async def _answer[T](self, context: Context, work: Callable[[Generator], Awaitable[T]], **log_fields: object) -> T:
        try:
            return await work(self.generator())
        except errors.TercetError as error:
            code, message, field = _CODES.get(type(error), grpc.StatusCode.INTERNAL), error.message, error.field
        except Exception as error:
            if context.done():  # A write to a client that has gone.
                raise asyncio.CancelledError from None
            logs.fault(log, "a request failed", error, **log_fields)
            code, message, field = grpc.StatusCode.INTERNAL, "The router failed on this request; see its log.", ""
        detail = message.encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
        named = field and field.isascii() and field.isprintable()
        await context.abort(code, detail, (("tercet-field", field[:200]),) if named else ())

    async def _generate(self, request: api.GenerateRequest, context: Context, send: Send | None) -> Any:
        timeline = Timeline(request.request_id[:MAX_LABEL] or uuid.uuid4().hex)
        metadata = {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
        spans = RequestSpans(self.traces, f"{SERVICE}/Generate{'Stream' if send else ''}", metadata, timeline)
        status = grpc.StatusCode.CANCELLED
        try:
            response = await self._answer(
                context, lambda generator: generator.generate(request, send, timeline), **timeline.log_fields
            )
            status = grpc.StatusCode.OK
        except grpc.aio.AbortError:
            status = context.code()
            raise
        finally:
            timeline.close()
            self._metrics.count(timeline, status)
            spans.end(self._settings.name, status)
            _log_end(timeline, status)
        if request.timings:
            timeline.write(response)
        return response

    async def Generate(self, request: api.GenerateRequest, context: Context) -> api.GenerateResponse:
        return await self._generate(request, context, None)

    async def GenerateStream(self, request: api.GenerateRequest, context: Context) -> None:
        await context.write(await self._generate(request, context, context.write))

    async def Tokenize(self, request: api.TokenizeRequest, context: Context) -> api.TokenIds:
        return await self._answer(context, lambda generator: generator.tokenize(request))

    async def Detokenize(self, request: api.TokenIds, context: Context) -> api.DetokenizeResponse:
        return await self._answer(context, lambda generator: generator.detokenize(request))

    async def GetModel(self, request: api.GetModelRequest, context: Context) -> api.Model:
        return await self._answer(context, Generator.model)

    async def GetCluster(self, request: api.GetClusterRequest, context: Context) -> api.Cluster:
        return self._dispatcher.cluster()

    async def GetMetrics(self, request: api.GetMetricsRequest, context: Context) -> api.Metrics:
        return api.Metrics(text=generate_latest(self._dispatcher.registry).decode())


def _log_end(timeline: Timeline, status: grpc.StatusCode) -> None:
    level = logging.WARNING if status in SERVER_FAULTS else logging.DEBUG
    if log.isEnabledFor(level):
        fields = timeline.log_fields | {
            "status": status.name,
            "prompt_tokens": timeline.prompt_tokens,
            "completion_tokens": timeline.completion_tokens,
            "attempts": len(timeline.attempts),
            "seconds": round(timeline.seconds, 4),
            "stages": {stage: round(seconds, 4) for stage, seconds in timeline.totals().items()},
        }
        log.log(level, "a request ended", extra=fields)
