"""Where one request's time went, by the router's clock: the one source of its metrics, its spans and its `timings`.

It hears of a request's turning points and never of a token. It holds none of the request's text.
"""

import time
from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum, auto

from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb
from tercet_router.links import Link
from tercet_router.placement import Route


class Stage(StrEnum):
    PREPARE = auto()  # the router checks, renders and tokenizes
    PREPROCESS = auto()  # an encoder decodes and resizes the images
    QUEUE = auto()  # for a worker, for the grammar to compile, or for decode's pages
    ENCODE = auto()
    PREFILL_QUEUE = auto()
    PREFILL = auto()
    TRANSFER = auto()
    DECODE = auto()


@dataclass(slots=True)
class Stretch:
    stage: Stage
    service: str
    worker: str
    attempt: int
    start: float
    end: float = 0
    bytes: int = 0


@dataclass(slots=True)
class Try:
    start: float
    end: float = 0
    given_up: str = ""
    """The cause of the retry that followed."""


class Timeline:
    """Times are seconds since the request came. Stages follow each other; only encodes and transfers run alongside."""

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        self.trace_id: str | None = None
        self.began_ns = time.time_ns()
        self._zero = time.perf_counter()
        self.stretches: list[Stretch] = []
        self.attempts: list[Try] = []
        self.current: Stretch | None = None
        self.encoding: Stretch | None = None
        self.first_token: float | None = None
        self.seconds = 0.0
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = self.images = self.cached_images = 0
        self.longest_choice = 0
        self._attempt = 0
        self._encodes_left: int | None = 0  # None until prefill has said how many it needs
        self._fresh_images = 0
        self._transfer: Stretch | None = None
        self._prefilled = False
        self.enter(Stage.PREPARE)

    def now(self) -> float:
        return time.perf_counter() - self._zero

    @property
    def log_fields(self) -> dict[str, object]:
        return {"request_id": self.request_id, "trace_id": self.trace_id}

    @property
    def needs_prefill(self) -> bool:
        """Whether it waits for the prefill worker, and for no encoder."""
        stage = self.current and self.current.stage
        return stage in (Stage.PREFILL_QUEUE, Stage.PREFILL) and self._encodes_left == 0

    def enter(self, stage: Stage, service: str = "router", worker: Link | None = None) -> None:
        if not self.current or (self.current.stage, self.current.service) != (stage, service):
            self._leave()
            self.current = self._add(stage, service, worker, self.now())

    def begin_attempt(self) -> None:
        self._leave()
        self.attempts.append(Try(self.now()))
        self._attempt = len(self.attempts)

    def end_attempt(self, cause: str) -> None:
        self._leave()
        self._end_encoding()
        self.attempts[-1].end, self.attempts[-1].given_up = self.now(), cause
        self._attempt, self._transfer = 0, None

    def on_accepted(self, route: Route, prompt: pb.Prompt) -> None:
        if not self.prompt_tokens:  # a later attempt's prompt may hold output
            self.prompt_tokens, self.images = len(prompt.tokens), len(prompt.images)
        self._encodes_left = None if route.encoder else 0
        self.enter(Stage.PREFILL_QUEUE, "prefill", route.prefill)

    def on_mark(self, route: Route, mark: pb.Mark) -> None:
        match mark.event:
            case pb.Mark.ENCODE_ASKED:
                self._encodes_left = self._fresh_images = mark.count
                if mark.count:
                    self._leave()
                    self.encoding = self._add(Stage.ENCODE, "encoder", route.encoder, self.now())
            case pb.Mark.EMBEDDINGS_CACHED:
                self._fresh_images = max(self._fresh_images - 1, 0)
            case pb.Mark.ENCODED if self._encodes_left:
                self._encodes_left -= 1
                if not self._encodes_left:
                    self._end_encoding()
                    if not self.current:
                        self.enter(Stage.PREFILL_QUEUE, "prefill", route.prefill)
            case pb.Mark.PREFILL_BEGUN:
                self.enter(Stage.PREFILL, "prefill", route.prefill)
            case pb.Mark.PREFILLED:
                self._leave()
                if not self._prefilled:  # a later attempt finds what the first has left in the caches
                    self._prefilled, self.cached_tokens = True, min(mark.count, self.prompt_tokens)
                    self.cached_images = max(self.images - self._fresh_images, 0)
                if route.prefill is route.decode:
                    self.enter(Stage.DECODE, "decode", route.decode)
            case pb.Mark.EMBEDDINGS_READ:
                self._add_read("prefill", route.prefill, mark)
            case pb.Mark.PAGES_READ:
                self._add_read("decode", route.decode, mark)
            case pb.Mark.PROMPT_READ:
                self._add_read("decode", route.decode, mark)
                self.enter(Stage.DECODE, "decode", route.decode)

    def on_decoding(self, route: Route, beams: bool) -> None:
        """An attempt's first tokens. Beams report only what they agree on, long after they chose their first."""
        self.enter(Stage.DECODE, "decode", route.decode)
        if self.first_token is None and self.current:
            self.first_token = self.current.start if beams else self.now()

    def close(self) -> None:
        self._leave()
        self.seconds = self.now()

    def totals(self) -> dict[Stage, float]:
        """Over all attempts."""
        totals: dict[Stage, float] = defaultdict(float)
        for stretch in self.stretches:
            totals[stretch.stage] += stretch.end - stretch.start
        return totals

    def token_gap(self) -> float | None:
        """The mean over the longest choice, pauses included."""
        if self.first_token is None or self.longest_choice < 2:
            return None
        return (max(stretch.end for stretch in self.stretches) - self.first_token) / (self.longest_choice - 1)

    def write(self, response: api.GenerateResponse) -> None:
        for each in sorted(self.stretches, key=lambda stretch: stretch.start):
            response.timings.add(
                stage=each.stage,
                start=each.start,
                seconds=each.end - each.start,
                worker=each.worker,
                attempt=each.attempt,
                bytes=each.bytes,
            )

    def _add(self, stage: Stage, service: str, worker: Link | None, start: float) -> Stretch:
        self.stretches.append(Stretch(stage, service, worker.id if worker else "", self._attempt, start))
        return self.stretches[-1]

    def _add_read(self, service: str, reader: Link, mark: pb.Mark) -> None:
        """Reads that overlap make one stretch, so that no moment is counted twice."""
        now, last = self.now(), self._transfer
        start = max(now - mark.seconds, self.attempts[-1].start)
        if not last or last.service != service or last.end < start:
            last = self._transfer = self._add(Stage.TRANSFER, service, reader, max(start, last.end if last else 0))
        last.end = now
        last.bytes += mark.count

    def _leave(self) -> None:
        if self.current:
            self.current.end, self.current = self.now(), None

    def _end_encoding(self) -> None:
        if self.encoding:
            self.encoding.end, self.encoding = self.now(), None
