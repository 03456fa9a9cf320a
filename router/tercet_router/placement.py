"""Which workers get an attempt. Every choice is priced in prompt tokens, so a cached prefix can be set against load."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tercet_proto import workers_pb2 as pb
from tercet_router.links import Link

SHORT_PROMPT = 256
"""With no more than this left to compute, a decode worker that can prefill does so itself."""
_BLOCK = 64
_REQUEST_PRICE = 256
_IMAGE_PRICE = 1024
_TRANSFER_PRICE = 0.1
_IMAGES_REMEMBERED = 256


class Route(NamedTuple):
    encoder: Link | None
    prefill: Link
    decode: Link


def routes(links: Sequence[Link], encoders: Iterable[Link | None]) -> list[Route]:
    """All that cannot deadlock: see `Job.encoder` in workers.proto."""
    return [
        Route(encoder, prefill, decode)
        for encoder in encoders
        for prefill in links
        if "p" in prefill.roles and (encoder is None or encoder is prefill or "e" not in prefill.roles)
        for decode in links
        if "d" in decode.roles and (decode is prefill or "p" not in decode.roles or "d" not in prefill.roles)
    ]


def with_role(links: Sequence[Link], role: str) -> list[Link]:
    return [link for link in links if role in link.roles]


def choose_encoder(encoders: Sequence[Link], describe: pb.Describe) -> Link:
    if len(encoders) == 1:
        return encoders[0]
    keys = [hash((image.data, describe.cache_salt)) for image in describe.images]
    best = min(encoders, key=lambda e: _load(e) + _IMAGE_PRICE * sum(key not in e.remembered for key in keys))
    _remember(best, keys)
    return best


def choose_route(options: Sequence[Route], prompt: pb.Prompt, caching: bool) -> tuple[Route, int]:
    """The cheapest route, and how many tokens its prefill worker is expected to compute."""
    length = len(prompt.tokens)
    if len(options) == 1:
        return options[0], length
    keys = _prefix_keys(prompt) if caching and not prompt.HasField("logprobs") else []
    links = {link for route in options for link in (route.prefill, route.decode)}
    missing = {link: length - _BLOCK * _known(link, keys) for link in links}
    has_pool = any("d" not in route.prefill.roles for route in options)

    def price(route: Route) -> tuple[bool, float]:
        encoder, prefill, decode = route
        local = prefill is decode
        misplaced = has_pool and "p" in decode.roles and local != (missing[decode] <= SHORT_PROMPT)
        total: float = _load(decode) + prefill.backlog + missing[prefill] + (_load(encoder) if encoder else 0)
        if not local:
            total += _TRANSFER_PRICE * (_load(prefill) + missing[decode])
        return misplaced, total

    best = min(options, key=price)
    for link in {best.prefill, best.decode}:
        _remember(link, keys)
    return best, missing[best.prefill]


def _load(link: Link) -> int:
    """The worker's own count is late, but includes other routers' requests."""
    return _REQUEST_PRICE * max(link.load, link.status.requests)


def _prefix_keys(prompt: pb.Prompt) -> list[int]:
    """One for each whole block, standing for all up to its end."""
    tokens, keys = tuple(prompt.tokens), [hash(prompt.cache_salt)]
    for end in range(_BLOCK, len(tokens), _BLOCK):
        images = [image.hash for image in prompt.images if end - _BLOCK <= image.start < end]
        keys.append(hash((keys[-1], tokens[end - _BLOCK : end], *images)))
    return keys[1:]


def _known(link: Link, keys: Sequence[int]) -> int:
    return next((count for count, key in enumerate(keys) if key not in link.remembered), len(keys))


def _remember(link: Link, keys: Sequence[int]) -> None:
    for key in reversed(keys):  # so that a prefix is forgotten from its end
        link.remembered[key] = None
        link.remembered.move_to_end(key)
    while len(link.remembered) > link.card.kv_tokens // _BLOCK + _IMAGES_REMEMBERED:
        link.remembered.popitem(last=False)
