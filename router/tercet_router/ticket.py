"""One request, from admission to its last token, over as many attempts as that takes.

The logic is a state machine that never waits: the dispatcher calls `advance` and the `on_` methods. The coroutines
only wait for its results.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, Self

from tercet_common.errors import InternalError, InvalidRequestError, TercetError, UnavailableError
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb
from tercet_router import placement
from tercet_router.attempt import Attempt
from tercet_router.journal import Journal, StrayedError
from tercet_router.links import Link
from tercet_router.timeline import Stage, Timeline

if TYPE_CHECKING:
    from tercet_router.dispatch import Dispatcher

log = logging.getLogger(__name__)

MOST_CRASHES = 3
"""Workers of the same roles that may die under a request with no new token in between."""
MOST_LOSSES = 16
"""Attempts that a request may lose in all, to dead workers and failed transfers."""
MOST_UNREAD = 1024
"""Steps that a reader may fall behind. Then its request gives up its pages until it has caught up."""


class Ticket:
    def __init__(self, dispatcher: "Dispatcher", timeline: Timeline) -> None:
        self.timeline = timeline
        self.prompt_logprobs: Sequence[api.Logprob] = ()
        self.attempt: Attempt | None = None
        self.image_bytes = 0
        self.priority = self.rows = 0
        self.arrival = time.time()
        self._dispatcher = dispatcher
        self._describe: pb.Describe | None = None
        self._layouts: Sequence[pb.ImageLayout] | None = None
        self._job: pb.Job | None = None
        self._journal = Journal()
        self._unread: list[pb.Tokens] = []
        self._most_unread = MOST_UNREAD
        self._crashes: list[str] = []
        self._losses = 0
        self._accepted = self._decoding = self._paused = self._over = False
        self._error: TercetError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._finish()
        self.timeline.longest_choice = self._journal.longest
        self._dispatcher.close(self)

    async def describe(self, describe: pb.Describe) -> Sequence[pb.ImageLayout]:
        self._dispatcher.admit_images(self, sum(len(image.data) for image in describe.images))
        self._describe, self.priority = describe, describe.priority
        self.advance()
        await self._until(lambda: self._layouts is not None)
        return self._layouts or ()

    async def start(self, job: pb.Job) -> None:
        """Return once a decode worker has accepted the job."""
        job.prompt.arrival, self.priority = self.arrival, job.prompt.priority
        self._job, self.rows = job, max(job.beams.width, job.n)
        self._most_unread = MOST_UNREAD * max(job.n, 1)
        self.advance()
        await self._until(lambda: self._accepted)

    async def __aiter__(self) -> AsyncIterator[list[pb.Tokens]]:
        """All that has queued up, and never a token twice."""
        while True:
            await self._until(self._unread.__len__)
            reports, self._unread = self._unread, []
            if self._paused:
                self._paused = False
                self.advance()
            yield reports
            if reports[-1].last:
                return

    def advance(self) -> None:
        """Send what can be sent now, or else queue for a change among the workers."""
        if self._over or self._paused:
            return
        dispatcher = self._dispatcher
        if self._most_crashes() == MOST_CRASHES - 1 and not dispatcher.last_attempts.enter(self):
            dispatcher.decoded_images.leave(self)  # the request whose turn it is may need the place
            return self.timeline.enter(Stage.QUEUE)
        if self._describe and not (self.attempt and self.attempt.encoder):
            self._place_images(self._describe)
        elif self._job and not (self.attempt and (self.attempt.route or not self.attempt.described)):
            self._place_job(self._job)

    def on_tokens(self, report: pb.Tokens) -> None:
        if not self._decoding and self.attempt and self.attempt.route and self._job:
            self._decoding = self._accepted = True
            self.timeline.on_decoding(self.attempt.route, self._job.HasField("beams"))
            self.attempt.leave_to_decode()
        try:
            if not self._journal.record(report):
                return
        except StrayedError:
            self._losses += 1
            return self._retry("strayed", "it did not repeat what was delivered")
        if self._crashes:
            self._crashes.clear()
            self._dispatcher.last_attempts.leave(self)
        self._unread.append(report)
        if report.last and self._job:
            report.cached_tokens = min(report.cached_tokens, len(self._job.prompt.tokens) - 1)
            self._finish()
        elif len(self._unread) >= self._most_unread and not report.finish_reason:
            self._paused = True
            self._end_attempt("slow_reader")
        self._wake()

    def on_signal(self, sender: Link, signal: pb.Signal) -> None:
        kind = signal.WhichOneof("kind")
        route = self.attempt.route if self.attempt else None
        if kind == "mark" and route:
            return self.timeline.on_mark(route, signal.mark)
        if kind == "described" and self.attempt:
            self.attempt.described = True
            if not self._job:
                self.timeline.enter(Stage.PREPARE)
            if self._layouts is None:
                self._layouts = signal.described.images
            self.advance()
        elif kind == "accepted" and route and self._job:
            self._accepted = True
            self.timeline.on_accepted(route, self._job.prompt)
            self._dispatcher.decoded_images.leave(self)
        elif kind == "prompt_scores":
            self.prompt_logprobs = signal.prompt_scores.logprobs
        elif kind == "failed":
            self._on_failed(sender, signal.failed)
        self._wake()

    def on_lost(self, link: Link) -> None:
        """A worker that the attempt needs is gone."""
        if self.attempt and link in self.attempt.reached and link.status.state != "draining":
            self._crashes.append(link.roles)
            self._losses += 1
        if self._most_crashes() >= MOST_CRASHES:
            self.fail(InternalError(f"{MOST_CRASHES} workers in a row died while serving this request."))
        else:
            self._retry("worker_lost", f"worker {link.id} was lost")

    def fail(self, error: TercetError) -> None:
        self._error = error
        self._finish()
        self._wake()

    def _most_crashes(self) -> int:
        return max(map(self._crashes.count, self._crashes), default=0)

    def _on_failed(self, sender: Link, failed: pb.Failed) -> None:
        if failed.cause == pb.Failed.PREEMPTED:
            self._retry("preempted", failed.message)
        elif failed.cause == pb.Failed.OUTGROWN and self._job:
            self._job.prompt.long_rope = True
            self._job.prompt.ClearField("logprobs")  # they have come, and the long frequencies would give others
            self._job.so_far.extend(failed.so_far)
            self._retry("long_rope", failed.message)
        elif failed.cause == pb.Failed.LOST:
            self._losses += 1
            sender.introduced.clear()  # another router may have told it to forget a peer
            self._retry("transfer_failed", failed.message)
        else:
            kind = InvalidRequestError if failed.cause == pb.Failed.INVALID else InternalError
            self.fail(kind(failed.message, failed.field))

    def _retry(self, cause: str, reason: str) -> None:
        if self._losses >= MOST_LOSSES:
            self.fail(UnavailableError(f"The request was tried {MOST_LOSSES} times. The last time, {reason}."))
            return
        level = logging.DEBUG if cause == "preempted" else logging.INFO
        log.log(level, "retrying: %s", reason, extra=self.timeline.log_fields | {"cause": cause})
        self._end_attempt(cause)
        self.advance()

    def _place_images(self, describe: pb.Describe) -> None:
        dispatcher = self._dispatcher
        if not dispatcher.encoders:
            dispatcher.hold(self)
            dispatcher.decoded_images.leave(self)
        elif dispatcher.decoded_images.enter(self):
            encoder = placement.choose_encoder(dispatcher.encoders, describe)
            self._open_attempt().describe(encoder, describe)
            return self.timeline.enter(Stage.PREPROCESS, "encoder", encoder)
        else:
            dispatcher.held.pop(self, None)
        self.timeline.enter(Stage.QUEUE)

    def _place_job(self, original: pb.Job) -> None:
        dispatcher = self._dispatcher
        encoder = self.attempt.encoder if self.attempt else None
        options = placement.routes(dispatcher.usable, [encoder]) if encoder else dispatcher.text_routes
        if options:
            job = pb.Job()
            job.CopyFrom(original)
            self._journal.resume(job, dispatcher.facts.model)
            route, tokens = placement.choose_route(options, job.prompt, dispatcher.settings.prefix_cache)
            (self.attempt or self._open_attempt()).start(route, job, tokens)
            self.timeline.enter(Stage.QUEUE, "decode", route.decode)
        elif encoder:  # its partners have gone since it was chosen
            self._end_attempt()
            self.advance()
        else:
            dispatcher.hold(self)
            self.timeline.enter(Stage.QUEUE)

    def _open_attempt(self) -> Attempt:
        self.attempt = Attempt(self.timeline.request_id)
        self.timeline.begin_attempt()
        self._dispatcher.attempts[self.attempt.id] = self
        self._dispatcher.held.pop(self, None)
        return self.attempt

    def _end_attempt(self, retry_cause: str = "") -> None:
        if self.attempt:
            self.timeline.end_attempt(retry_cause)
            if retry_cause:
                self._dispatcher.retries.labels(retry_cause).inc()
            del self._dispatcher.attempts[self.attempt.id]
            self.attempt.end()
            self.attempt, self._decoding = None, False

    def _finish(self) -> None:
        self._over = True
        self._end_attempt()
        self._dispatcher.held.pop(self, None)
        self._dispatcher.last_attempts.leave(self)
        self._dispatcher.decoded_images.leave(self)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def _until(self, reached: Callable[[], object]) -> None:
        while not reached():
            if self._error:
                raise self._error
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
