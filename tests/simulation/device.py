"""A model without tensors. A slot holds one number, and a row's state is a hash of the slots that it attends to, so a
page that is read too early, too late or from the wrong place changes the answer."""

import functools
from concurrent.futures import Future
from itertools import accumulate

import numpy as np

from tercet_core.batch import Run, Span, Token
from tercet_core.lanes import Meter
from tercet_core.models.vision import Picture
from tercet_core.pages import PAGE, Pages
from tercet_core.transfer import TransferError
from tercet_decode.beams import Beams
from tercet_decode.group import State
from tercet_decode.search import Picks
from tercet_proto import workers_pb2 as pb

VOCABULARY, END, IMAGE = 12, 0, 100
_GARBAGE = -7


@functools.cache
def _scores(state):
    return -np.random.default_rng(state).exponential(2, VOCABULARY).astype(np.float32)


def scores_after(cells):
    return _scores(hash(tuple(cells)) % 4096)


def sample(cells, choice):
    """Often a repeat, so that drafts are made, and both hold and fail."""
    state = hash((tuple(cells), choice))
    return cells[-2] % VOCABULARY if state % 5 < 3 and len(cells) > 1 else state % VOCABULARY


def folded(state, cells):
    """What recurrent state is here."""
    return functools.reduce(lambda state, cell: (31 * state + cell + 1) % 1000003, cells, state)


def embeddings_of(data):
    """An image file here is two bytes: how many embeddings it has, and what it shows."""
    return [1000 * data[1] + place for place in range(data[0])]


class Pool(Pages):
    """Pages with their contents, which turn to garbage as a page is handed out."""

    def __init__(self, total):
        super().__init__(total, caching=True)
        self.cells = np.full((total + 1, PAGE), _GARBAGE)

    def take_fresh(self, count):
        before = list(self._counts)
        pages = super().take_fresh(count)
        assert len(set(pages)) == count and not any(before[page] for page in pages), "a page has two owners"
        self.cells[pages] = _GARBAGE
        return pages

    def write(self, slots, values):
        assert all(self._counts[page] or not page for page in set(np.asarray(slots) // PAGE)), "a free page is written"
        self.cells.ravel()[slots] = values


class Device:
    """Stands for Runner, Outputs, Selector and the tower."""

    def __init__(self, kv, embeddings, overlaps, state_pages):
        self.kv, self.embeddings, self.overlaps = kv, embeddings, overlaps
        self._state_pages = state_pages
        self._chosen = np.zeros((2, 1024), int)

    def forward(self, batch):
        (layout,) = batch.layouts(cross=False)
        tokens, cells = layout.tokens, self.kv.cells.ravel()
        ids, parents = self._chosen[:, tokens[:, Token.SOURCE]]
        ids = tokens[:, Token.ID] + ids * tokens[:, Token.PENDING]
        if (embedded := batch.embeddings()) is not None:
            ids[embedded[0]] = self.embeddings.cells.ravel()[embedded[1]]
        self.kv.write(tokens[:, Token.SLOT], ids)
        seen = {token: [] for token in batch.outputs().tolist()}
        for query, queries, table, keys, _, fork in layout.spans[:, : Span.PART].tolist():
            slots = layout.table[table + fork * parents[query] :][:keys].copy()
            if fork:
                slots[-1] = tokens[query, Token.SLOT]
            for token in seen.keys() & range(query, query + queries):
                seen[token] += cells[slots[: tokens[token, Token.REACH] + 1]].tolist()
        if self._state_pages:
            self._advance_states(layout, ids.tolist(), parents, seen)
        return list(seen.values())

    def _advance_states(self, layout, ids, parents, seen):
        """One run after another, so one that overwrites what a later one reads is found out."""
        for token, count, fresh, source, fork, target in layout.runs[:, : Run.TARGET + 1].tolist():
            old, new = (layout.table[at:][: self._state_pages] for at in (source + fork * parents[token], target))
            (before,) = {0} if fresh else set(self.kv.cells[old, 0].tolist())
            self.kv.write(new * PAGE, after := folded(before, ids[token : token + count]))
            if (last := token + count - 1) in seen:
                assert after == folded(0, seen[last]), "the state is of another history"

    def keep_final_rows(self, hidden, rows, pages):
        for row, page in zip(rows, pages, strict=True):
            self.kv.write([page * PAGE], hash(tuple(hidden[row])) % 1000003)

    def launch(self, groups, hidden):
        picks = []
        for group, first in zip(groups, accumulate((group.search.scored for group in groups), initial=0), strict=False):
            search, group.chosen_at = group.search, first
            if group.state == State.JOINING:
                rows = [self.kv.cells.ravel()[group.slots].tolist()] * search.rows
                assert self.kv.cells[group.pages[-1], 0] == hash(tuple(rows[0])) % 1000003, "the prompt was corrupted"
            else:
                rows = [hidden[row] for row in group.hidden_rows]
            if isinstance(search, Beams):
                totals = (np.array([scores_after(row) for row in rows]) + search.scores[:, None]).ravel()
                best = np.argsort(-totals, kind="stable")[: search.candidates]
                picks.append(Picks(best % VOCABULARY, totals[best], totals[best], best // VOCABULARY))
                kept = best[np.argsort(best % VOCABULARY == END, kind="stable")[: search.rows]]
                self._chosen[:, first : first + search.rows] = kept % VOCABULARY, kept // VOCABULARY
            else:
                tokens = [
                    sample(row, choice)
                    for row, choice in zip(rows, search.choices * (1 + len(search.draft)), strict=True)
                ]
                picks.append(Picks(tokens, [0.0] * len(rows), [0.0] * len(rows)))
                self._chosen[0, first : first + len(rows)] = tokens
        return lambda: picks

    def encode(self, pictures, slots):
        yield from (1.0, 1.0)
        self.embeddings.write(slots, np.concatenate([picture.pixels for picture in pictures]))


class Helpers:
    """Stands for the image sandbox and for NIXL. Whatever is asked of them happens in pieces, some time later."""

    def __init__(self, world, pools):
        self._world, self._pools, self._peers = world, pools, set()
        self.pending = []
        self.meter = Meter()

    def submit(self, data, *_, timeout, long=False):
        layout = pb.ImageLayout(hash=data, tokens=[IMAGE] * data[0], embeddings=data[0], placeholder=IMAGE)
        return self._later(iter([(layout.SerializeToString(), Picture(np.array(embeddings_of(data)), ""))]))

    def meet(self, peer):
        self._peers.add(peer.id)

    def forget(self, peer):
        self._peers.discard(peer)

    def read(self, peer, name, offer, pages):
        def pieces():
            source, target = self._world.hosts.get(peer), self._pools[name]
            for theirs, ours in zip(offer.pages, pages, strict=True):
                if peer not in self._world.hosts or peer not in self._peers or self._world.loses():
                    raise TransferError("the connection broke")
                target.write(np.arange(PAGE) + ours * PAGE, source.pools[name].cells[theirs])
                yield None
            if source.site.leases.stamps[offer.lease.slot] != offer.lease.stamp:
                raise TransferError("the lease ran out")
            yield len(pages)

        return self._later(pieces())

    def _later(self, pieces):
        self.pending.append((Future(), pieces))
        return self.pending[-1][0]

    def advance(self, random):
        future, pieces = entry = random.choice(self.pending)
        try:
            if not future.cancelled():
                if (result := next(pieces)) is None:
                    return
                future.set_result(result)
        except TransferError as error:
            future.set_exception(error)
        self.pending.remove(entry)
