"""The decode scheduler: admission, continuous batching of groups, and preemption."""

import bisect
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from tercet_common.errors import InvalidRequestError
from tercet_core.batch import Batch
from tercet_core.site import ROUTER, Role, Site
from tercet_decode.group import Group, State
from tercet_decode.intake import Intake
from tercet_decode.search import Picks, Search
from tercet_decode.selection import Selector
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb


class Decode(Role):
    signals = ("job", "kv_offer")

    def __init__(
        self,
        site: Site,
        intake: Intake,
        selector: Selector,
        *,
        max_rows: int,
        draft_rows: int,
        state_pages: int,
        short_context: int | None,
    ) -> None:
        """Drafts fill a step up to `draft_rows`."""
        self._site = site
        self._intake = intake
        self._selector = selector
        self._max_rows = max_rows
        self._draft_rows = draft_rows
        self._group_of = partial(Group, state_pages=state_pages, short_context=short_context, drafts=draft_rows > 0)
        self._groups: dict[int, Group] = {}
        self._waiting: list[Group] = []  # both by rank
        self._admitted: list[Group] = []

    def on_job(self, signal: pb.Signal) -> None:
        self._intake.open(signal.attempt, signal.job, self._queue)

    def _queue(self, search: Search) -> None:
        group, total = self._group_of(search), self._site.kv.total
        # Output that has become prompt may round up to a page more than the router counted, and never fills it.
        if group.most_pages > total + bool(search.job.resumed):
            raise InvalidRequestError(f"The request needs {group.most_pages} KV pages, and the pool has {total}.")
        self._groups[search.attempt] = group
        bisect.insort(self._waiting, group, key=attrgetter("rank"))

    def on_kv_offer(self, signal: pb.Signal) -> None:
        offer = signal.kv_offer
        if not (group := self._groups.get(signal.attempt)):
            return
        if offer.HasField("handoff"):
            group.handoff = offer.handoff
        group.reads += 1
        if signal.sender == self._site.id:
            self._arrived(group)
        else:
            pages = group.pages[offer.index : offer.index + len(offer.pages)]
            self._site.pull(signal, "kv", offer, pages, partial(self._arrived, group))

    def _arrived(self, group: Group) -> None:
        group.reads -= 1
        if group.state == State.FILLING and not group.reads and group.handoff is not None:
            group.fill(self._site.kv, group.handoff)
            if not group.search.max_tokens:
                self._site.after_device(partial(self._end_empty, group))  # behind the prompt's logprobs

    def _end_empty(self, group: Group) -> None:
        attempt, choices = group.search.attempt, range(group.search.job.n)
        self._site.tokens += [pb.Tokens(attempt=attempt, choice=choice, finish_reason=api.LENGTH) for choice in choices]
        self._finish(group)

    def needs_commit(self) -> bool:
        may_draft = self._spare_rows() > 0
        return any(group.needs_commit(may_draft) for group in self._admitted)

    def _spare_rows(self) -> int:
        """Drafts get what a small step has left, and nothing once others fill half of it."""
        if 2 * len(self._admitted) > self._draft_rows:
            return 0
        rows = sum(group.search.rows for group in self._admitted)
        return self._draft_rows - rows if 2 * rows <= self._draft_rows else 0

    def plan(self, batch: Batch) -> None:
        pool, spare, starved, stepping = self._site.kv, self._spare_rows(), False, []
        for group in list(self._admitted):
            if not group.wants_step:
                continue
            if group.outgrown:
                self._hand_back(group)
            elif group.grow(pool, may_take=not starved):  # what comes free is for the first who waits
                stepping.append(group)
                if spare:
                    spare -= group.draft(pool, spare, may_take=not self._waiting)  # no guess is worth another's page
            elif not starved:
                starved = True
                self._preempt_for(group)
        # A batch has its drafts last, and neighbours read a common prefix once.
        for group in sorted(stepping, key=lambda group: (len(group.search.draft), group.pages[0])):
            group.add_to(batch)
        if self._waiting and not starved:
            self._admit()

    def _hand_back(self, group: Group) -> None:
        """The router starts an attempt with the long frequencies, once it has all that the short ones chose."""
        if group.chosen_at is None:
            failed = pb.Failed(cause=pb.Failed.OUTGROWN, message="The sequence has become long.")
            failed.so_far.extend(group.search.so_far())
            self._site.give_up(group.search.attempt, failed)

    def _preempt_for(self, group: Group) -> None:
        """The first group can always go on, since it fits the pool alone. The last one waits for the others."""
        last = self._admitted[-1]
        if last is not group and not self._site.freeing:
            failed = pb.Failed(cause=pb.Failed.PREEMPTED, message="The KV pool is full.")
            self._site.give_up(last.search.attempt, failed)
            self.end(last.search.attempt)

    def _admit(self) -> None:
        """A group admitted now can join this very step, so the rows of the step's drafts count too."""
        site, rows = self._site, sum(group.search.scored for group in self._admitted)
        while self._waiting:
            group = self._waiting[0]
            rows += group.search.rows
            if rows > self._max_rows or (cached := group.reserve(site.kv)) is None:
                return
            bisect.insort(self._admitted, self._waiting.pop(0), key=attrgetter("rank"))
            attempt, job = group.search.attempt, group.search.job
            own_pages = group.pages if job.prefill == site.id else []
            order = pb.Prefill(prompt=job.prompt, encoder=job.encoder, pages_present=cached, pages=own_pages)
            site.send(attempt, ROUTER, accepted=pb.Accepted())
            site.send(attempt, job.prefill, prefill=order)

    def launch(self, batch: Batch, hidden: Any) -> bool:
        groups = [group for group in self._admitted if group.hidden_rows or group.state == State.JOINING]
        if not groups:
            return False
        picks = self._selector.launch(groups, hidden[: batch.decoding] if batch.decoding else None)
        for group in groups:
            group.hidden_rows = None
            if group.state == State.JOINING:
                group.state = State.RUNNING
                self._site.free(self._site.kv, [group.pages.pop()])
        self._site.after_device(partial(self._commit, groups, picks))
        return True

    def _commit(self, groups: list[Group], picks: Callable[[], list[Picks]]) -> None:
        for group, chosen in zip(groups, picks(), strict=True):
            group.chosen_at = None
            if group.state == State.ENDED:
                continue
            try:
                group.commit(chosen, self._site.tokens)
            except Exception as error:
                self._site.fail(group.search.attempt, error)
            if group.search.done:
                self._finish(group)

    def _finish(self, group: Group) -> None:
        assert group.handoff is not None
        last = self._site.tokens[-1]
        last.last, last.cached_tokens = True, group.handoff.cached_tokens
        self.end(group.search.attempt)

    def end(self, attempt: int) -> None:
        self._intake.end(attempt)
        if group := self._groups.pop(attempt, None):
            (self._waiting if group.state == State.WAITING else self._admitted).remove(group)
            group.state = State.ENDED
            self._site.free(self._site.kv, group.held)

    def close(self) -> None:
        self._intake.close()
