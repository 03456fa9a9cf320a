"""The endpoints that generate nothing: models, tokens, health and figures."""

import contextlib
import time
from typing import Required, TypedDict

from prometheus_client import generate_latest

from tercet_common.errors import NotFoundError, TercetError, UnavailableError
from tercet_gateway.exchange import Exchange
from tercet_gateway.messages import ChatBuilder, ChatOptions, Message, ToolOptions
from tercet_gateway.parsing import Checker, Json, Many, TokenId, refusal
from tercet_gateway.replies import fields_of
from tercet_proto import inference_pb2 as pb

_STARTED = int(time.time())
_SCRAPE_SECONDS = 4


class _TokenizeBody(ChatOptions, ToolOptions, total=False):
    model: str
    prompt: str
    messages: Many[Message]
    add_special_tokens: bool
    return_token_strs: bool


class _DetokenizeBody(TypedDict, total=False):
    model: str
    tokens: Required[Many[TokenId]]


_check_tokenize = Checker(_TokenizeBody)
_check_detokenize = Checker(_DetokenizeBody)


async def _served(name: str | None, exchange: Exchange) -> pb.Model:
    served = await exchange.routers.model()
    if name and name != served.name:
        raise NotFoundError(f"The model {name[:200]!r} is not served here; {served.name!r} is.", "model")
    return served


async def model(fields: Json, exchange: Exchange) -> Json:
    served = await _served(fields.get("model"), exchange)
    return {
        "id": served.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tercet",
        "max_model_len": served.max_model_len,
        "takes_chats": served.takes_chats,
        "takes_images": served.takes_images,
        "takes_videos": served.takes_videos,
    }


async def models(fields: Json, exchange: Exchange) -> Json:
    return {"object": "list", "data": [await model(fields, exchange)]}


async def tokenize(fields: Json, exchange: Exchange) -> Json:
    body = _check_tokenize(fields)
    served = await _served(body.get("model"), exchange)
    if ("prompt" in body) == ("messages" in body):
        raise refusal("prompt", "give either prompt or messages.")
    if body.get("return_token_strs"):
        raise refusal("return_token_strs", "is not supported; use /detokenize.")
    request = pb.TokenizeRequest(prompt=body.get("prompt"), add_special_tokens=body.get("add_special_tokens"))
    if "messages" in body:
        chat = ChatBuilder(request.chat, body)
        chat.add_messages(body["messages"])
        chat.add_tools(body)
        await exchange.load_images(chat)
    tokens = (await exchange.routers.call("Tokenize", request)).ids[:]
    return {"count": len(tokens), "max_model_len": served.max_model_len, "tokens": tokens}


async def detokenize(fields: Json, exchange: Exchange) -> Json:
    body = _check_detokenize(fields)
    await _served(body.get("model"), exchange)
    return {"prompt": (await exchange.routers.call("Detokenize", pb.TokenIds(ids=body["tokens"]))).text}


async def health(fields: Json, exchange: Exchange) -> Json:
    if not await exchange.routers.ready():
        raise UnavailableError("No router can serve a request now.")
    return {"status": "ready"}


async def live(fields: Json, exchange: Exchange) -> Json:
    return {"status": "live"}


async def cluster(fields: Json, exchange: Exchange) -> Json:
    workers = (await exchange.routers.call("GetCluster", pb.GetClusterRequest())).workers
    return {"workers": [fields_of(worker) for worker in workers]}


async def metrics(fields: Json, exchange: Exchange) -> str:
    """Routers that gateways share are scraped one by one: through here, each would be counted once a gateway."""
    text = generate_latest(exchange.monitor.registry).decode()
    if exchange.monitor.own_router:
        with contextlib.suppress(TercetError):  # the gateway's own say most while the router is away
            text += (await exchange.routers.call("GetMetrics", pb.GetMetricsRequest(), _SCRAPE_SECONDS)).text
    return text
