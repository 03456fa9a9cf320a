"""A group: the rows that grow from one prompt, and the pages that they hold.

Its life is `reserve`, `fill`, and then for each step `grow`, perhaps `draft`, `add_to` and `commit`.
"""

import hashlib
from enum import Enum, auto

import numpy as np

from tercet_common.states import states_held
from tercet_core.batch import Batch
from tercet_core.footprint import Footprint, rank_of
from tercet_core.pages import Pages, pages_for, slots_of
from tercet_decode.drafts import Drafter
from tercet_decode.penalties import Penalties
from tercet_decode.search import Picks, Search
from tercet_decode.states import States
from tercet_decode.tails import Tails
from tercet_proto import workers_pb2 as pb

_HEADROOM = 16  # output tokens a row that are reserved with the prompt


class State(Enum):
    WAITING = auto()  # for pages
    FILLING = auto()  # prefill is computing the prompt, or it is on its way here
    JOINING = auto()  # its first token is chosen in the next selection
    RUNNING = auto()
    ENDED = auto()


class Group:
    def __init__(self, search: Search, *, state_pages: int, short_context: int | None, drafts: bool) -> None:
        prompt = search.job.prompt
        if search.job.HasField("start_token"):
            prompt.images.append(_source(prompt))
        if short_context and len(prompt.tokens) > short_context:
            prompt.long_rope = True
        self.search = search
        self.penalties = Penalties(search)
        self.rank = rank_of(prompt)
        self.state = State.WAITING
        self.pages: list[int] = []
        """The prompt's. The last, with its final hidden row, is given back once the group has joined."""
        self.slots = slots_of([])
        self.reads = 0
        """Transfers under way."""
        self.handoff: pb.Handoff | None = None
        self.hidden_rows: list[int] | None = None
        """Where the forward pass in flight has each row."""
        self.chosen_at: int | None = None
        """Its first row in the selection that the host has yet to commit."""
        self._footprint = Footprint(prompt, state_pages)
        self._fixed = self._footprint.size + (states_held(search.rows, search.forks) - 1) * state_pages
        self._first_position = 0
        self._short_context = short_context
        self._tails = Tails(search.rows, [])
        self._states: States | None = None
        # Penalties and processors would need each guessed position's own history.
        plain = search.rows == 1 and self.penalties.idle and not search.processors
        self._drafter = Drafter(search) if drafts and plain else None

    @property
    def most_pages(self) -> int:
        return self._fixed + pages_for(self.search.rows * (self.search.max_tokens - self.search.job.resumed))

    @property
    def held(self) -> list[int]:
        return self.pages + self._tails.pages + (self._states.pages if self._states else [])

    def reserve(self, pool: Pages) -> int | None:
        """Return how many of the prompt's pages came from the cache, or None if the pool has no room."""
        search, footprint = self.search, self._footprint
        headroom = min(max(search.max_tokens - search.job.resumed - 1, 0), _HEADROOM)
        if not (taken := pool.take(min(self._fixed + pages_for(search.rows * headroom), pool.total), footprint.keys)):
            return None
        pages, cached = taken
        self.state, self.pages = State.FILLING, pages[: footprint.size]
        self.slots, self._tails = (
            slots_of(self.pages)[: len(footprint.tokens)],
            Tails(search.rows, pages[self._fixed :]),
        )
        if state := pages[footprint.state]:
            self._states = States(state, pages[footprint.size : self._fixed], search.rows, search.forks)
        return cached

    def fill(self, pool: Pages, handoff: pb.Handoff) -> None:
        """The whole prompt is here. An encoder-decoder has no hidden row of it, and begins with a step of its own."""
        pool.publish(self._footprint.keys, self.pages)
        if not self.search.max_tokens:
            return
        if self.search.job.HasField("start_token"):
            self.state = State.RUNNING
        else:
            self.state, self._first_position = State.JOINING, handoff.next_position

    @property
    def wants_step(self) -> bool:
        pending = self.chosen_at is not None
        return self.state == State.RUNNING and self.search.output.length + pending < self.search.max_tokens

    @property
    def outgrown(self) -> bool:
        """Under long-rope, one more token would change the keys of all before it."""
        return self._first_position + self._tails.length == self._short_context

    def needs_commit(self, may_draft: bool) -> bool:
        """Whether only the host can say what its next step holds."""
        if self.chosen_at is None:
            return False
        return self.search.needs_host() or bool(may_draft and self._drafter and self._drafter.has_guess())

    def grow(self, pool: Pages, may_take: bool) -> bool:
        """Make room for the step's token in each row, if the pool has it."""
        return self._tails.grow(pool, may_take)

    def draft(self, pool: Pages, most: int, may_take: bool) -> int:
        """Guess up to `most` tokens to follow the step's own, and return how many."""
        if not self._drafter or self.chosen_at is not None:
            return 0
        if self._short_context and (short := self._short_context - self._first_position - self._tails.length) >= 0:
            most = min(most, short)
        tokens, matchers = self._drafter.propose(most)
        fitting = sum(self._tails.grow(pool, may_take) for _ in tokens)
        self.search.draft, self.search.draft_matchers = tokens[:fitting], matchers[:fitting]
        return fitting

    def add_to(self, batch: Batch) -> None:
        search, tails = self.search, self._tails
        position = self._first_position + tails.length - len(search.draft) - 1
        if search.draft:
            first = batch.add_draft(search.last_tokens() + search.draft, np.append(self.slots, tails.filled), position)
        else:
            ids = search.last_tokens() if self.chosen_at is None else self.chosen_at
            first = batch.add_group(self.slots, tails.filled, position, ids, search.forks)
            if self._states:
                batch.carry(self._states.advance())
        self.hidden_rows = list(range(first, first + search.scored))

    def commit(self, picks: Picks, reports: list[pb.Tokens]) -> None:
        """Give the search a step's choice, and have the pages follow its rows."""
        search, before = self.search, self.search.output.length
        parents = search.commit(picks, reports)
        if search.done:
            return
        if search.draft and self._drafter:
            kept = search.output.length - before - 1
            self._tails.shrink(len(search.draft) - kept)
            self._drafter.learn(len(search.draft), kept)
            search.draft, search.draft_matchers = [], []
        elif parents is not None:
            (self._fork if search.forks else self._keep)(parents)

    def _fork(self, parents: np.ndarray) -> None:
        """A step that is already in flight has followed the parents on the device, and its slots are the new rows'."""
        self._tails.fork(parents, self._tails.length - bool(self.hidden_rows))
        if self._states and not self.hidden_rows:
            self._states.fork(parents)

    def _keep(self, rows: np.ndarray) -> None:
        self._tails.keep(rows)
        if self._states:
            self._states.keep(rows)
        self.hidden_rows = self.hidden_rows and [self.hidden_rows[row] for row in rows]


def _source(prompt: pb.Prompt) -> pb.ImageLayout:
    """An encoder-decoder's prompt travels as one image would: every token stands for an embedding."""
    digest = hashlib.sha256(repr((prompt.cache_salt, list(prompt.tokens))).encode()).digest()
    return pb.ImageLayout(hash=digest, tokens=prompt.tokens, embeddings=len(prompt.tokens), end=len(prompt.tokens))
