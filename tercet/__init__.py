"""Tercet serves language and vision models. Names load on first use, so a client never imports torch or Ray."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tercet.calls import Video as Video
    from tercet.client import AsyncClient as AsyncClient
    from tercet.client import Client as Client
    from tercet.cluster import serve as serve
    from tercet.replies import Choice as Choice
    from tercet.replies import Reply as Reply
    from tercet_common import errors as errors

_HOMES = {
    "AsyncClient": "tercet.client",
    "Client": "tercet.client",
    "Choice": "tercet.replies",
    "Reply": "tercet.replies",
    "Video": "tercet.calls",
    "serve": "tercet.cluster",
}


def __getattr__(name: str) -> Any:
    if name == "errors":
        return importlib.import_module("tercet_common.errors")
    if name not in _HOMES:
        raise AttributeError(f"module 'tercet' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*_HOMES, "errors"]
