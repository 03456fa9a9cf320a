"""One HTTP request's way through the gateway, and what the three generating endpoints have in common."""

from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from tercet_common.settings import Settings
from tercet_gateway.formats import Formats, grammar_of
from tercet_gateway.images import Images
from tercet_gateway.messages import ChatBuilder
from tercet_gateway.monitor import Monitor, Visit
from tercet_gateway.options import Options, beams_of, request_of
from tercet_gateway.parsing import Count, Json, refusal
from tercet_gateway.routers import Routers, Stream
from tercet_proto import inference_pb2 as pb

Events = AsyncIterator[bytes]
"""Server-sent events, ready for the wire."""

_FIELD_NAMES = {"forced_first_token": "forced_bos_token_id", "forced_last_token": "forced_eos_token_id"}


class _StreamOptions(TypedDict, total=False):
    include_usage: bool | None
    continuous_usage_stats: bool | None


class Body(Options, Formats, total=False):
    model: str
    stream: bool
    stream_options: _StreamOptions
    use_beam_search: bool
    best_of: Count
    return_token_ids: bool
    return_tokens_as_token_ids: bool
    detokenize: bool
    request_id: str

    # These have no bearing on the answer.
    user: str
    metadata: Json
    safety_identifier: str
    service_tier: str
    prompt_cache_key: str
    prompt_cache_options: Json
    prompt_cache_retention: str
    session_id: str
    stream_interval: Count
    guided_decoding_backend: str

    # vLLM's and TensorRT-LLM's, at the values that change nothing.
    spaces_between_special_tokens: bool
    watermarking: Literal[False]
    thinking_token_budget: Literal[-1]
    top_p_min: Literal[0]
    return_context_logits: Literal[False]
    return_token_offsets: Literal[False]


def wants_running_usage(body: Body) -> bool:
    options = body.get("stream_options", {})
    return bool(options.get("include_usage") and options.get("continuous_usage_stats"))


@dataclass
class Exchange:
    settings: Settings
    routers: Routers
    images: Images
    monitor: Monitor
    visit: Visit
    model: str = ""
    timeout: float | None = None
    # What the fields that a router may blame are called in this request.
    field_names: dict[str, str] = field(default_factory=_FIELD_NAMES.copy)
    # Runs when the exchange ends, however it ends.
    cleanup: ExitStack = field(default_factory=ExitStack)

    async def request(self, body: Body) -> pb.GenerateRequest:
        """The request without its input, with OpenAI's defaults filled in."""
        model = await self.routers.model()
        self.model, self.timeout = model.name, body.get("timeout")
        request = request_of(body)
        request.model = body.get("model", "")
        request.request_id = self.visit.request_id = body.get("request_id") or self.visit.request_id
        request.running_usage = wants_running_usage(body)
        if asked := grammar_of(body):
            self.constrain(request, *asked)
        if body.get("use_beam_search"):
            request.beams.CopyFrom(beams_of(body, body.get("best_of")))
            return request
        for name, neutral in ("best_of", body.get("n", 1)), ("length_penalty", 1), ("early_stopping", False):
            if body.get(name, neutral) != neutral:
                raise refusal(name, "this value needs use_beam_search: true.")
        if "temperature" not in body and not model.default_sampling.HasField("temperature"):
            request.sampling.temperature = 1
        return request

    def constrain(self, request: pb.GenerateRequest, name: str, grammar: pb.Grammar) -> None:
        if request.HasField("grammar"):
            raise refusal(name, f"cannot be combined with {self.field_names['grammar']}; give one constraint.")
        request.grammar.CopyFrom(grammar)
        self.field_names["grammar"] = self.field_names[str(grammar.WhichOneof("kind"))] = name

    async def load_images(self, chat: ChatBuilder) -> None:
        if chat.urls:
            with self.monitor.step("load_images"):
                files = await self.images.load(chat.urls)
            for image, data in zip(chat.images, files, strict=True):
                image.data = data

    async def generate(self, request: pb.GenerateRequest) -> pb.GenerateResponse:
        return await self.routers.call("Generate", request, self.timeout)

    async def stream(self, request: pb.GenerateRequest) -> Stream:
        return await self.routers.stream(request, self.timeout, self.cleanup)
