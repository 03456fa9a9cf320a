"""The decode scheduler: admission, continuous batching of groups, and preemption."""

import bisect
import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tercet_common.errors import InvalidRequestError
from tercet_common.states import states_held
from tercet_common.vocabulary import Vocabulary
from tercet_core.batch import Batch
from tercet_core.pages import pages_for, prefix_keys, slots_of
from tercet_core.site import ROUTER, Role, Site
from tercet_decode.beams import Beams
from tercet_decode.drafts import Drafter
from tercet_decode.grammars import GrammarCompiler
from tercet_decode.group import Group, State
from tercet_decode.penalties import Penalties
from tercet_decode.processors import Processor
from tercet_decode.sampling import Sampling
from tercet_decode.search import Picks, Search
from tercet_decode.selection import Selector
from tercet_decode.states import States
from tercet_decode.tails import Tails
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb

_HEADROOM = 16  # output tokens a row that are reserved with the prompt


def _source(prompt: pb.Prompt) -> pb.ImageLayout:
    """An encoder-decoder's prompt travels as one image would: every token stands for an embedding."""
    digest = hashlib.sha256(repr((prompt.cache_salt, list(prompt.tokens))).encode()).digest()
    return pb.ImageLayout(hash=digest, tokens=prompt.tokens, embeddings=len(prompt.tokens), end=len(prompt.tokens))


class Decode(Role):
    signals = ("job", "kv_offer")

    def __init__(
        self,
        site: Site,
        selector: Selector,
        vocabulary: Vocabulary,
        grammars: GrammarCompiler,
        processors: Mapping[str, Processor],
        max_rows: int,
        start_token: int | None,
        short_context: int | None = None,
        draft_rows: int = 0,
        state_pages: int = 0,
    ) -> None:
        """`start_token` is an encoder-decoder's, and `short_context` is long-rope's.

        Drafts fill a step up to `draft_rows`. A recurrent state takes `state_pages`, and could not take a draft back.
        """
        self._site = site
        self._selector = selector
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._processors = processors
        self._max_rows = max_rows
        self._start_token = start_token
        self._short_context = short_context
        self._draft_rows = draft_rows if start_token is None and not state_pages else 0
        self._state_pages = state_pages
        self._compiling: set[int] = set()
        self._groups: dict[int, Group] = {}
        self._waiting: list[Group] = []  # both by rank
        self._admitted: list[Group] = []

    def on_job(self, signal: pb.Signal) -> None:
        if not signal.job.grammar.WhichOneof("kind"):
            return self._queue(signal.attempt, signal.job, None)
        grammar = self._grammars.compile(signal.job.grammar)
        self._compiling.add(signal.attempt)

        def compiled() -> None:
            if signal.attempt in self._compiling:
                self._compiling.remove(signal.attempt)
                try:
                    self._queue(signal.attempt, signal.job, grammar.result())
                except Exception as error:
                    self._site.fail(signal.attempt, error)

        self._site.when_done(grammar, compiled)

    def _queue(self, attempt: int, job: pb.Job, grammar: Any) -> None:
        pieces = self._vocabulary.spelling(job.skip_special_tokens)
        search = (Beams if job.HasField("beams") else Sampling)(attempt, job, pieces, grammar)
        if self._start_token is not None:
            search.prompt = np.array([self._start_token], np.int32)  # what processors see before the output
            job.prompt.images.append(_source(job.prompt))
        needed = pages_for(len(job.prompt.tokens)) + 1 + pages_for(search.rows * (job.max_tokens - job.resumed))
        needed += self._pages_for_states(search)
        if needed > self._site.kv.total + bool(job.resumed):
            raise InvalidRequestError(f"The request needs {needed} KV pages, and the pool has {self._site.kv.total}.")
        search.processors = [(name, self._processors[name].bind(job.request_id)) for name in job.logits_processors]
        if self._short_context and len(job.prompt.tokens) > self._short_context:
            job.prompt.long_rope = True
        keys = prefix_keys(job.prompt, np.array(job.prompt.tokens, np.int32))
        rank = (job.prompt.priority, job.prompt.arrival)
        self._groups[attempt] = group = Group(
            search, Penalties(search), rank, keys, [], slots_of([]), Tails(search.rows, [])
        )
        if self._draft_rows and search.rows == 1 and group.penalties.idle and not search.processors:
            group.drafter = Drafter(search)  # processors would need each guessed position's own history
        bisect.insort(self._waiting, group, key=lambda group: group.rank)

    def _pages_for_states(self, search: Search) -> int:
        return states_held(search.rows, isinstance(search, Beams)) * self._state_pages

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
        if group.state != State.FILLING or group.reads or group.handoff is None:
            return
        self._site.kv.publish(group.keys, group.pages)
        if not group.search.max_tokens:
            self._site.after_device(partial(self._end_empty, group))  # behind the prompt's logprobs
        elif self._start_token is None:
            group.state, group.position = State.JOINING, group.handoff.next_position
        else:
            group.state = State.RUNNING

    def _end_empty(self, group: Group) -> None:
        attempt, choices = group.search.attempt, range(group.search.job.n)
        self._site.tokens += [pb.Tokens(attempt=attempt, choice=choice, finish_reason=api.LENGTH) for choice in choices]
        self._finish(group)

    def needs_commit(self) -> bool:
        """Only the host can say how much of a draft held, what to draft next, and which beams met a stop string."""
        may_draft = self._spare_rows() > 0
        for group in self._admitted:
            search = group.search
            if group.chosen_at is None:
                continue
            if search.draft or (isinstance(search, Beams) and search.job.stops.strings):
                return True
            if may_draft and group.drafter and group.drafter.has_guess():
                return True
        return False

    def _spare_rows(self) -> int:
        """Drafts get what a small step has left, and nothing once others fill half of it."""
        if 2 * len(self._admitted) > self._draft_rows:
            return 0
        rows = sum(group.search.rows for group in self._admitted)
        return self._draft_rows - rows if 2 * rows <= self._draft_rows else 0

    def plan(self, batch: Batch) -> None:
        starved, spare, drafting, plain = False, self._spare_rows(), [], []
        for group in list(self._admitted):
            search, tails = group.search, group.tails
            pending = group.chosen_at is not None
            if group.state != State.RUNNING or search.output.length + pending >= search.max_tokens:
                continue
            position = group.position + tails.length
            if position == self._short_context:
                if not pending:  # so the router has every token that was chosen with the short frequencies
                    self._site.give_up(search.attempt, pb.Failed.OUTGROWN, "The sequence has become long.")
                continue
            if not tails.grow(self._site.kv, may_take=not starved):  # what comes free is for the first who waits
                if not starved:
                    self._preempt_for(group)
                starved = True
                continue
            if spare and not pending and self._draft(group, spare):
                spare -= len(search.draft)
                drafting.append(group)
            else:
                plain.append(group)
        for group in sorted(plain, key=lambda group: group.pages[0]):  # neighbours read a common prefix once
            search, tails = group.search, group.tails
            position = group.position + tails.length - 1
            ids = search.last_tokens() if group.chosen_at is None else group.chosen_at
            first = batch.add_group(group.slots, tails.filled, position, ids, isinstance(search, Beams))
            if group.states:
                batch.carry(group.states.advance())
            group.hidden_rows = list(range(first, first + search.rows))
        for group in drafting:
            ids, slots = group.search.last_tokens() + group.search.draft, np.append(group.slots, group.tails.filled)
            first = batch.add_draft(ids, slots, group.position + group.tails.length - len(ids))
            group.hidden_rows = list(range(first, first + len(ids)))
        if self._waiting and not starved:
            # A group admitted now can join this very step, beside its drafts.
            rows = sum(group.search.scored for group in self._admitted)
            while self._waiting and (rows := rows + self._waiting[0].search.rows) <= self._max_rows:
                if not self._admit(self._waiting[0]):
                    break

    def _draft(self, group: Group, most: int) -> bool:
        search, used = group.search, group.position + group.tails.length
        if not group.drafter or search.output.length < search.min_tokens:
            return False
        if self._short_context and used <= self._short_context:
            most = min(most, self._short_context - used)
        tokens, matchers = group.drafter.propose(min(most, search.max_tokens - search.output.length - 1))
        # A guess is not worth another request's page.
        fitting = sum(group.tails.grow(self._site.kv, may_take=not self._waiting) for _ in tokens)
        search.draft, search.draft_matchers = tokens[:fitting], matchers[:fitting]
        return fitting > 0

    def _preempt_for(self, group: Group) -> None:
        """The first group can always go on, since it fits the pool alone. The last one waits for the others."""
        last = self._admitted[-1]
        if last is not group and not self._site.freeing:
            self._site.give_up(last.search.attempt, pb.Failed.PREEMPTED, "The KV pool is full.")
            self.end(last.search.attempt)

    def _admit(self, group: Group) -> bool:
        site, search, job = self._site, group.search, group.search.job
        length = len(job.prompt.tokens)
        for_keys = pages_for(length)
        for_prompt, fixed = for_keys + self._state_pages + 1, for_keys + self._pages_for_states(search) + 1
        for_output = pages_for(search.rows * min(max(job.max_tokens - job.resumed - 1, 0), _HEADROOM))
        if not (taken := site.kv.take(min(fixed + for_output, site.kv.total), group.keys)):
            return False
        pages, cached = taken
        group.state, group.pages = State.FILLING, pages[:for_prompt]
        group.slots, group.tails = slots_of(group.pages)[:length], Tails(search.rows, pages[fixed:])
        if self._state_pages:
            group.states = States(
                group.pages[for_keys:-1], pages[for_prompt:fixed], search.rows, isinstance(search, Beams)
            )
        self._waiting.remove(group)
        bisect.insort(self._admitted, group, key=lambda group: group.rank)
        own_pages = group.pages if job.prefill == site.id else []
        order = pb.Prefill(prompt=job.prompt, encoder=job.encoder, pages_present=cached, pages=own_pages)
        site.send(search.attempt, ROUTER, accepted=pb.Accepted())
        site.send(search.attempt, job.prefill, prefill=order)
        return True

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
            group.chosen_at, search = None, group.search
            if group.state == State.ENDED:
                continue
            before = search.output.length
            try:
                parents = search.commit(chosen, self._site.tokens)
            except Exception as error:
                self._site.fail(search.attempt, error)
                continue
            if search.done:
                self._finish(group)
            elif search.draft and group.drafter:
                kept = search.output.length - before - 1
                group.tails.shrink(len(search.draft) - kept)
                group.drafter.learn(len(search.draft), kept)
                search.draft, search.draft_matchers = [], []
            elif parents is None:
                pass
            elif isinstance(search, Beams):
                # A slot that the next step has already taken belongs to the new row, not to its parent.
                group.tails.fork(parents, group.tails.length - bool(group.hidden_rows))
                if group.states and not group.hidden_rows:  # else the device has already followed the parents
                    group.states.fork(parents)
            else:
                group.tails.keep(parents)
                if group.states:
                    group.states.keep(parents)
                group.hidden_rows = group.hidden_rows and [group.hidden_rows[row] for row in parents]

    def _finish(self, group: Group) -> None:
        assert group.handoff is not None
        last = self._site.tokens[-1]
        last.last, last.cached_tokens = True, group.handoff.cached_tokens
        self.end(group.search.attempt)

    def end(self, attempt: int) -> None:
        self._compiling.discard(attempt)
        if group := self._groups.pop(attempt, None):
            (self._waiting if group.state == State.WAITING else self._admitted).remove(group)
            group.state = State.ENDED
            self._site.free(
                self._site.kv, group.pages + group.tails.pages + (group.states.pages if group.states else [])
            )

    def close(self) -> None:
        self._grammars.close()
