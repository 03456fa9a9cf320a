"""The signal that each pool scales on. A router counts its own requests, so the routers' signals add up.

A slow pool fills the queues of those before it. So a request counts only for the pool whose work it waits for.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tercet_router.links import Link
from tercet_router.ticket import Ticket
from tercet_router.timeline import Stage

MEAN_SECONDS = 30
_SAMPLE_SECONDS = 0.25
_SHUT_OUT_SECONDS = 1
"""A request that has waited this long for decode's pages shows that the pool is full, whatever it has left."""


class Sample(NamedTuple):
    encoder: float
    """Requests."""
    prefill: float
    """Requests."""
    decode: float
    """Workers."""


@dataclass(slots=True)
class _Decoder:
    admitted: int = 0
    decoding: int = 0
    rows: int = 0
    full: bool = False


def sample(tickets: Iterable[Ticket], max_rows: int) -> Sample:
    encoder = prefill = 0
    decoders: dict[Link, _Decoder] = defaultdict(_Decoder)
    for ticket in tickets:
        timeline, current = ticket.timeline, ticket.timeline.current
        stage = current and current.stage
        encoder += stage is Stage.PREPROCESS or timeline.encoding is not None
        prefill += timeline.needs_prefill
        if not (ticket.attempt and ticket.attempt.route):
            continue
        decoder = decoders[ticket.attempt.route.decode]
        if current and stage is Stage.QUEUE:
            decoder.full |= timeline.now() - current.start > _SHUT_OUT_SECONDS
            continue
        decoder.admitted += 1
        if stage is Stage.DECODE:
            decoder.decoding += 1
            decoder.rows += ticket.rows
    return Sample(encoder, prefill, sum(_filled(link, decoder, max_rows) for link, decoder in decoders.items()))


def _filled(link: Link, decoder: _Decoder, max_rows: int) -> float:
    """Only the worker knows what shared prefixes save, so its own count is divided among routers and requests."""
    if not decoder.decoding:
        return 0
    held = 1 if decoder.full else link.status.pages_held * link.card.page_tokens / max(link.card.kv_tokens, 1)
    ours = link.load / max(link.status.requests, link.load)
    return max(min(held, 1) * ours * decoder.decoding / decoder.admitted, decoder.rows / max_rows)


class Demand:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._samples: deque[tuple[float, Sample]] = deque()

    def tick(self, now: float, tickets: Iterable[Ticket]) -> None:
        if self._samples and now - self._samples[-1][0] < _SAMPLE_SECONDS:
            return
        self._samples.append((now, sample(tickets, self._max_rows)))
        while now - self._samples[0][0] > MEAN_SECONDS:
            self._samples.popleft()

    def mean(self) -> Sample:
        samples = [each for _, each in self._samples] or [Sample(0, 0, 0)]
        return Sample(*map(statistics.fmean, zip(*samples, strict=True)))
