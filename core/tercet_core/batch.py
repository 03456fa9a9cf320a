"""One step's tokens, and the one map from groups and chunks to rows. No tensors."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np


class Token(IntEnum):
    """The columns of `Layout.tokens`."""

    ID = 0
    PENDING = 1  # 1 if the id is still on the device, in row SOURCE of the last selection
    SOURCE = 2
    SLOT = 3  # where its key and value go
    INDEX = 4  # its place in its sequence
    REACH = 5  # the last place it may attend to
    PARTS = 6  # how many partial results its attention has, and
    FIRST_PART = 7  # where they lie; both are the attention kernel's to fill
    POSITION = 8  # and the next two: its rotary position on each axis
    RUN = 11  # its row of `Layout.runs`
    COLUMNS = 12


class Span(IntEnum):
    """The columns of `Layout.spans`. A span is some neighbouring tokens and a run of keys that all of them read."""

    QUERY = 0
    QUERIES = 1
    TABLE = 2  # where the keys' slots start in `Layout.table`
    KEYS = 3
    FIRST = 4  # the first key's place in its sequence
    FORK = 5  # if not 0, the slots start FORK * parent further on, and the token's own key is in its own slot
    PART = 6  # 1 for a row's tail, which is merged with its prompt
    COLUMNS = 8


class Run(IntEnum):
    """The columns of `Layout.runs`. A run is some neighbouring tokens that advance one recurrent state."""

    TOKEN = 0
    COUNT = 1
    FRESH = 2  # 1 if they start a prompt, and so from a state of zeros
    SOURCE = 3  # where the pages of the state before them start in `Layout.table`,
    FORK = 4  # but for FORK * parent
    TARGET = 5  # where those of the state after them do
    COLUMNS = 8


AXES = 3
_WORTH_SHARING = 128


@dataclass(slots=True)
class Layout:
    tokens: np.ndarray
    spans: np.ndarray
    table: np.ndarray
    runs: np.ndarray | None = None  # those of one token first


class Carry(NamedTuple):
    """[rows, pages] each: the recurrent states that a group's rows or a chunk read, and those that they write."""

    sources: np.ndarray
    targets: np.ndarray


@dataclass(slots=True)
class Chunk:
    """The last `len(tokens)` tokens of a prompt so far."""

    tokens: np.ndarray
    positions: np.ndarray  # [axes, tokens]
    reach: np.ndarray
    slots: np.ndarray  # of the whole prompt so far
    embedded: np.ndarray  # the tokens that stand for an embedding, and
    embedding_slots: np.ndarray  # where each embedding lies
    outputs: int  # how many of the last hidden rows are wanted
    carry: Carry | None = None
    stored: int = (
        0  # how many of the first tokens have their keys and values in shared pages, and only advance the state
    )


def ranks(counts: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


class Batch:
    """Groups are added first, then drafts, then chunks. The forward pass returns their rows in that order."""

    def __init__(self) -> None:
        self.rows = 0
        self.size = 0
        self.decoding = 0
        """The leading output rows that are decode's: those of groups, and of drafts, which come as chunks."""
        self._outputs = 0
        self._groups: list[tuple[int, ...]] = []
        self._known: list[int] = []
        self._tables: list[np.ndarray] = []
        self._chunks: list[Chunk] = []
        self._carries: list[Carry] = []

    def add_group(self, prompt: np.ndarray, tails: np.ndarray, position: int, ids: list[int] | int, forks: bool) -> int:
        """Add a token to each row of a group, and return the first row.

        `prompt` and `tails` ([rows, length], the new token last) are slots. `ids` are the tokens, or else the group's
        first row in a selection that the host has not seen. If that selection `forks`, a row's older slots are those
        listed for its parent.
        """
        rows, length = tails.shape
        if isinstance(ids, int):
            self._known += [0] * rows
            self._groups.append((rows, len(prompt), length, position, 1, ids, forks))
        else:
            self._known += ids
            self._groups.append((rows, len(prompt), length, position, 0, 0, 0))
        self._tables += (prompt, tails.ravel())
        self.rows = self.size = self.decoding = self._outputs = self.rows + rows
        return self.rows - rows

    def carry(self, carry: Carry) -> None:
        """Give the group just added its recurrent states. If it `forks`, a row reads the source of its parent."""
        self._carries.append(carry)

    def add_draft(self, ids: list[int], slots: np.ndarray, position: int) -> int:
        """Add a lone row's next token and the guesses after it, which have the last of `slots`."""
        places, nothing = np.arange(len(ids)), slots[:0]
        reach = places + len(slots) - len(ids)
        self.decoding += len(ids)
        return self.add_chunk(Chunk(np.array(ids), places[None] + position, reach, slots, nothing, nothing, len(ids)))

    def add_chunk(self, chunk: Chunk) -> int:
        """Return the first of the chunk's output rows."""
        self._chunks.append(chunk)
        if chunk.carry:
            self._carries.append(chunk.carry)
        self.size += len(chunk.tokens)
        self._outputs += chunk.outputs
        return self._outputs - chunk.outputs

    def outputs(self) -> np.ndarray:
        """The tokens whose hidden rows are wanted."""
        ends = self.rows + np.cumsum([len(chunk.tokens) for chunk in self._chunks], dtype=np.int64)
        wanted = [np.arange(end - chunk.outputs, end) for end, chunk in zip(ends, self._chunks, strict=True)]
        return np.concatenate([np.arange(self.rows), *wanted])

    def embeddings(self) -> np.ndarray | None:
        """[2, n]: the tokens that stand for an embedding, and the embeddings' slots."""
        found, start = [], self.rows
        for chunk in self._chunks:
            if len(chunk.embedded):
                found.append(np.stack([chunk.embedded + start, chunk.embedding_slots]))
            start += len(chunk.tokens)
        return np.concatenate(found, axis=1, dtype=np.int64) if found else None

    def layouts(self, cross: bool) -> list[Layout]:
        """One layout, or for an encoder-decoder two: the tails', and the prompts' for cross-attention. Its chunks
        attend to nothing."""
        whole = self._layout(joined=not cross)
        if not cross:
            return [self._with_runs(whole) if self._carries else whole]
        spans = whole.spans[whole.spans[:, Span.QUERY] < self.rows]
        tails, prompts = spans[spans[:, Span.PART] == 1], spans[spans[:, Span.PART] == 0]
        tails[:, Span.PART] = 0
        return [Layout(whole.tokens, tails, whole.table), Layout(whole.tokens.copy(), prompts, whole.table)]

    def _layout(self, joined: bool) -> Layout:
        tokens = np.zeros((self.size, Token.COLUMNS), np.int32)
        table = np.concatenate(self._tables + [chunk.slots for chunk in self._chunks], dtype=np.int32)
        spans = self._lay_out_groups(tokens[: self.rows], table, joined) if self._groups else []
        start, offset = self.rows, len(table) - sum(len(chunk.slots) for chunk in self._chunks)
        for chunk in self._chunks:
            count, keys = len(chunk.tokens), len(chunk.slots)
            own = tokens[start : start + count]
            own[:, Token.ID] = chunk.tokens
            own[chunk.stored :, Token.SLOT] = chunk.slots[-count:][chunk.stored :]
            own[:, Token.INDEX] = np.arange(keys - count, keys)
            own[:, Token.REACH] = chunk.reach
            own[:, Token.POSITION : Token.POSITION + AXES] = chunk.positions.T
            spans.append(_spans(np.array([start]), count, offset, keys))
            start, offset = start + count, offset + keys
        return Layout(tokens, np.concatenate(spans), table)

    def _lay_out_groups(self, tokens: np.ndarray, table: np.ndarray, joined: bool) -> list[np.ndarray]:
        groups = np.array(self._groups)
        rows, prompt, length = groups.T[:3]
        sizes = prompt + rows * length
        offsets = np.cumsum(sizes) - sizes
        # A lone row's tail follows its prompt in the table, so one span can cover both.
        joins = (rows == 1) & joined
        shared = _spans(np.cumsum(rows) - rows, rows, offsets, np.where(joins, sizes, prompt))

        rank, offsets = ranks(rows), np.repeat(offsets, rows)
        rows, prompt, length, position, pending, source, forks = np.repeat(groups, rows, axis=0).T
        own = offsets + prompt + rank * length
        tokens[:, Token.ID] = self._known
        tokens[:, Token.PENDING] = pending
        tokens[:, Token.SOURCE] = (source + rank) * pending
        tokens[:, Token.SLOT] = table[own + length - 1]
        tokens[:, Token.INDEX] = tokens[:, Token.REACH] = prompt + length - 1
        tokens[:, Token.POSITION : Token.POSITION + AXES] = position[:, None]
        starts = np.where(forks, offsets + prompt, own)
        tails = _spans(np.arange(len(tokens)), 1, starts, length, prompt, forks * length, 1)
        return [*(_share_prefixes(shared, table) if joined else [shared]), tails[(rows > 1) | (not joined)]]

    def _with_runs(self, layout: Layout) -> Layout:
        """Every row and every chunk is a run. The pages of their states go at the end of the table."""
        states = [carry.sources.ravel() for carry in self._carries] + [carry.targets.ravel() for carry in self._carries]
        table = np.concatenate([layout.table, *states], dtype=np.int32)
        counts = np.array([1] * self.rows + [len(chunk.tokens) for chunk in self._chunks])
        pages = self._carries[0].sources.shape[1]
        runs = np.zeros((len(counts), Run.COLUMNS), np.int32)
        runs[:, Run.TOKEN], runs[:, Run.COUNT] = np.cumsum(counts) - counts, counts
        runs[:, Run.FRESH] = layout.tokens[runs[:, Run.TOKEN], Token.INDEX] == 0
        runs[:, [Run.SOURCE, Run.TARGET]] = np.arange(len(layout.table), len(table), pages).reshape(2, -1).T
        if self._groups:
            rows, forks = np.array(self._groups).T[[0, -1]]
            runs[: self.rows, Run.FORK] = np.repeat(forks, rows) * pages
            runs[: self.rows, Run.SOURCE] -= ranks(rows) * runs[: self.rows, Run.FORK]
        order = np.argsort(counts > 1, kind="stable")
        layout.tokens[:, Token.RUN] = np.repeat(np.argsort(order), counts)
        return Layout(layout.tokens, layout.spans, table, runs[order])


def _spans(queries: np.ndarray, *columns: np.ndarray | int) -> np.ndarray:
    spans = np.zeros((len(queries), Span.COLUMNS), np.int32)
    for column, values in enumerate((queries, *columns)):
        spans[:, column] = values
    return spans


def _share_prefixes(spans: np.ndarray, table: np.ndarray) -> list[np.ndarray]:
    """Neighbouring lone rows that start with the same cached pages read them as a group reads its prompt."""
    long = (spans[:, Span.QUERIES] == 1) & (spans[:, Span.KEYS] > _WORTH_SHARING)
    probes = np.where(long, table[spans[:, Span.TABLE] + long * (_WORTH_SHARING - 1)], -1)
    if not (follows := long[1:] & (probes[1:] == probes[:-1])).any():
        return [spans]
    added = []
    for first, last in np.flatnonzero(np.diff(follows, prepend=False, append=False)).reshape(-1, 2):
        rests = spans[first : last + 1]
        (query, start), common = rests[0, [Span.QUERY, Span.TABLE]], rests[:, Span.KEYS].min()
        for other in rests[1:, Span.TABLE]:
            differs = table[other : other + common] != table[start : start + common]
            common = differs.argmax() if differs.any() else common
        if common:
            added.append(_spans(np.array([query]), len(rests), start, common))
            rests[:, [Span.TABLE, Span.KEYS, Span.FIRST, Span.PART]] += (common, -common, common, 1)
    return [spans, *added]


def cut_queries(spans: np.ndarray, tokens: np.ndarray, most: int) -> np.ndarray:
    """Spans of at most `most` queries, each without the keys that none of its queries reaches."""
    counts = -(-spans[:, Span.QUERIES] // most)
    tiles, skipped = np.repeat(spans, counts, axis=0), ranks(counts) * most
    tiles[:, Span.QUERY] += skipped
    tiles[:, Span.QUERIES] = np.minimum(tiles[:, Span.QUERIES] - skipped, most)
    reach = tokens[tiles[:, Span.QUERY] + tiles[:, Span.QUERIES] - 1, Token.REACH]
    tiles[:, Span.KEYS] = np.minimum(tiles[:, Span.KEYS], reach + 1 - tiles[:, Span.FIRST])
    return tiles
