"""The router's inner side: it knows the workers, admits requests, and hands each report to its ticket.

Only `run` touches the network. `joined`, `heard`, `lost` and `tick` can as well be called by a simulation.
"""

import asyncio
import logging
import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry

from tercet_common.errors import InvalidRequestError, OverloadedError, UnavailableError
from tercet_common.settings import Settings
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb
from tercet_router import links, metrics, placement
from tercet_router.demand import Demand
from tercet_router.gate import Gate
from tercet_router.links import Link
from tercet_router.ticket import Ticket
from tercet_router.timeline import Timeline

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_IMAGE_BUDGET = 16
"""A router keeps the images of open requests, up to this many times `max_request_bytes`."""
_MOST_IMAGE_BYTES = 15 << 27
"""They may all go to an encoder in one message, and protobuf ends at 2 GiB."""
_DECODED_AHEAD = 48
"""Requests whose images are decoded before they have KV pages. Pixels take far more room than files."""


class Dispatcher:
    def __init__(self, settings: Settings, addresses: Sequence[str]) -> None:
        """The caller may change the workers' `addresses` at any time, and they are followed."""
        self.settings = settings
        self.facts = pb.Card()
        """Empty until workers that match each other can serve a request; their fingerprint is then the cluster's."""
        self.usable: list[Link] = []
        """The workers that take new attempts."""
        self.encoders: list[Link] = []
        self.text_routes: list[placement.Route] = []
        self.tickets: dict[Ticket, float] = {}
        """The open ones, and since when."""
        self.attempts: dict[int, Ticket] = {}
        self.held: dict[Ticket, float] = {}
        """Tickets that no worker can take, and since when."""
        self.last_attempts = Gate(1)
        """Requests on their last attempt take turns, so that one that kills workers takes no other with it."""
        self.decoded_images = Gate(_DECODED_AHEAD, spare=_DECODED_AHEAD // 4)
        self._addresses = addresses
        self._links: dict[str, Link] = {}
        self._image_bytes = 0
        self._may_encode = "e" in (settings.workers or "e").lower()
        self._now = self._last_loss = 0.0

        self.demand = Demand(settings.max_rows)
        self.registry = CollectorRegistry()
        self.registry.register(metrics.Gauges(self))
        self.retries = metrics.retry_counter(self.registry)

    async def run(self) -> None:
        """Keep a stream open to each worker. A stream outlives its address's listing, so the head may be away."""
        streams: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                streams = {address: stream for address, stream in streams.items() if not stream.done()}
                for address in set(self._addresses) - streams.keys():
                    streams[address] = tasks.create_task(self._stream(address))
                self.tick(time.monotonic())
                await asyncio.sleep(_POLL_SECONDS)

    @property
    def ready(self) -> bool:
        return bool(self.text_routes)

    def card(self) -> pb.Card:
        """The model's facts, with the smallest pools of the paired workers."""
        if not self.facts.HasField("model"):
            raise UnavailableError("The model is still loading. Try again when /health answers 200.")
        return self.facts

    def cluster(self, published: bool = False) -> api.Cluster:
        """With `published`, only the workers that have picked this router for their metrics."""
        cluster = api.Cluster()
        for _, link in sorted(self._links.items()):
            if published and not link.published:
                continue
            cluster.workers.append(link.status)
            if self.facts.HasField("model") and not link.paired:
                cluster.workers[-1].state = "mismatched"
        return cluster

    def open(self, request_id: str, timeline: Timeline | None = None) -> Ticket:
        """Use the ticket in a `with` statement: leaving it frees all that the request holds."""
        if len(self.tickets) >= self.settings.max_requests:
            raise OverloadedError(f"The server has {len(self.tickets)} requests, its --max-requests. Try again soon.")
        ticket = Ticket(self, timeline or Timeline(request_id))
        self.tickets[ticket] = self._now
        return ticket

    # For tickets.

    def close(self, ticket: Ticket) -> None:
        del self.tickets[ticket]
        self._image_bytes -= ticket.image_bytes

    def admit_images(self, ticket: Ticket, size: int) -> None:
        if not self._may_encode:
            raise InvalidRequestError("This server has no encoder for images: add e to its --workers.", "messages")
        if self._image_bytes + size > min(_IMAGE_BUDGET * self.settings.max_request_bytes, _MOST_IMAGE_BYTES):
            raise OverloadedError("Too many images are waiting. Try again soon.")
        self._image_bytes += size
        ticket.image_bytes += size

    def hold(self, ticket: Ticket) -> None:
        self.held.setdefault(ticket, max(self.tickets[ticket], self._last_loss))

    # For links.

    def joined(self, link: Link) -> None:
        if earlier := self._links.get(link.id):
            self.lost(earlier)
        self._links[link.id] = link
        log.info("worker %s joined, on %s", link.id, link.status.device)
        ours = self.facts.fingerprint or next(iter(self._links.values())).card.fingerprint
        theirs = link.card.fingerprint
        for field in sorted({*ours, *theirs}):
            if (expected := ours.get(field)) != (found := theirs.get(field)):
                log.error("worker %s does not match the others: its %s is %s, not %s", link.id, field, found, expected)
        self._pair(link)
        self._survey()

    def heard(self, link: Link, reports: pb.Reports) -> None:
        attempts = self.attempts
        if reports.HasField("status"):
            state, link.status, link.published = link.status.state, reports.status, reports.publish_status
            if link.status.state != state:
                self._last_loss = self._now  # one that drains takes no more attempts
                self._survey()
        for signal in reports.signals:
            ticket = attempts.get(signal.attempt)
            if ticket and ticket.attempt and link.id in ticket.attempt.links:
                if signal.receiver:
                    ticket.attempt.relay(link, signal)
                else:
                    ticket.on_signal(link, signal)
        for tokens in reports.tokens:
            if ticket := attempts.get(tokens.attempt):
                ticket.on_tokens(tokens)

    def lost(self, link: Link) -> None:
        if self._links.get(link.id) is not link:
            return
        del self._links[link.id]
        self._last_loss = self._now
        for other in self._links.values():
            other.report_lost(link)
        self._survey()
        if self.ready:  # otherwise requests wait for it to come back, and must fit it then
            self._take_facts(self.facts, [other for other in self._links.values() if other.paired])
        for ticket in list(self.attempts.values()):
            if ticket.attempt and link.id in ticket.attempt.links:
                ticket.on_lost(link)

    def tick(self, now: float) -> None:
        self._now = now
        self.demand.tick(now, self.attempts.values())
        limit = self.settings.recovery_timeout
        for ticket in [ticket for ticket, since in self.held.items() if now - since > limit]:
            ticket.fail(UnavailableError(f"No worker came back within {limit:g} s. See /cluster and the server's log."))

    async def _stream(self, address: str) -> None:
        try:
            await links.attach(address, self, self.settings.freeze_timeout)
        except Exception:
            log.exception("the stream to %s failed", address)
        await asyncio.sleep(5 * _POLL_SECONDS)

    def _pair(self, link: Link) -> None:
        fingerprint, model = link.card.fingerprint, link.card.model
        group = [other for other in self._links.values() if other.card.fingerprint == fingerprint]
        if self.facts.HasField("model"):
            if fingerprint != self.facts.fingerprint:
                return
        else:
            encodes = self._may_encode and (model.encoder_decoder or model.HasField("image_marker"))
            if not placement.routes(group, placement.with_role(group, "e") if encodes else [None]):
                return
        self._take_facts(link.card, group)
        for member in group:
            member.paired = True
        # Ahead of need, so that no request waits for NIXL's handshake.
        for encoder, prefill, decode in placement.routes(group, [None, *placement.with_role(group, "e")]):
            for reader, source in ((prefill, encoder), (decode, prefill)):
                if source and source is not reader:
                    reader.introduce(source)

    def _take_facts(self, card: pb.Card, group: list[Link]) -> None:
        """A request must fit the smallest pools in the group."""
        cards, old = [member.card for member in group], self.facts
        self.facts = pb.Card(
            fingerprint=card.fingerprint,
            model=card.model,
            page_tokens=card.page_tokens,
            kv_tokens=min((each.kv_tokens for each in cards if each.kv_tokens), default=old.kv_tokens),
            state_pages=max((each.state_pages for each in cards if each.kv_tokens), default=old.state_pages),
            embedding_tokens=min(
                (each.embedding_tokens for each in cards if each.embedding_tokens), default=old.embedding_tokens
            ),
        )

    def _survey(self) -> None:
        usable = self.usable = [link for link in self._links.values() if link.paired and link.status.state == "ready"]
        self.encoders = [link for link in placement.with_role(usable, "e") if placement.routes(usable, [link])]
        self.text_routes = placement.routes(usable, self.encoders if self.facts.model.encoder_decoder else [None])
        for ticket in list(self.held):
            ticket.advance()
