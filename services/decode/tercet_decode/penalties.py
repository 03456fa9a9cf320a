"""The built-in processors, in transformers' order.

The host knows every row's history by the time scores are edited, so it lists the places to change, and the device
changes them for the whole batch with one operation a kind.
"""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from tercet_core.devices import upload
from tercet_decode.search import Search

_MOST_LISTED = 1 << 14


class Edit(IntEnum):
    """In the order in which they apply."""

    BIAS = 0
    SCALE = 1
    SUBTRACT_ONCE = 2  # however often the place is listed
    SUBTRACT = 3
    BAN = 4
    FORCE = 5  # the rest of the row is banned, and the place scores 0
    SUPPRESS = 6
    ALLOW = 7  # the rest of the row is banned
    REPEAT = 8  # the same, apart from what ALLOW did


class Edits:
    """One step's changes to scores [rows, padded]."""

    def __init__(self) -> None:
        self._listed: dict[Edit, list[list[np.ndarray]]] = defaultdict(list)
        self._columns: dict[Edit, list[tuple[slice, np.ndarray, np.ndarray]]] = defaultdict(list)

    def add(self, edit: Edit, rows: np.ndarray, tokens: np.ndarray, amounts: np.ndarray | float = 0.0) -> None:
        """The three broadcast together. If `rows` is a column, it holds neighbours."""
        if rows.ndim == 2 and tokens.ndim == 1 and rows.size * tokens.size > _MOST_LISTED:
            # Many tokens, the same in each row, are worth an operation of their own: the device repeats them.
            own = slice(rows[0, 0], rows[-1, 0] + 1)
            self._columns[edit].append((own, tokens, np.broadcast_to(amounts, tokens.shape)))
        elif tokens.size:
            self._listed[edit].append([array.ravel() for array in np.broadcast_arrays(rows, tokens, amounts)])

    def apply(self, scores: Tensor) -> None:
        for edit in sorted(self._listed.keys() | self._columns.keys()):
            if listed := self._listed.get(edit):
                rows, tokens, amounts = (np.concatenate(column) for column in zip(*listed, strict=True))
                _change(edit, scores, scores.view(1, -1), rows, rows * scores.shape[1] + tokens, amounts)
            for own, tokens, amounts in self._columns.get(edit, ()):
                _change(edit, scores, scores[own], np.arange(own.start, own.stop), tokens, amounts)


def _change(edit: Edit, scores: Tensor, view: Tensor, rows: np.ndarray, columns: np.ndarray, by: np.ndarray) -> None:
    """Change some columns of a view of the scores. They lie in `rows` of the scores themselves."""
    places = upload(columns.astype(np.int64, copy=False), scores.device).expand(len(view), -1)
    if edit in (Edit.BAN, Edit.SUPPRESS):
        view.scatter_(1, places, -torch.inf)
    elif edit in (Edit.FORCE, Edit.ALLOW, Edit.REPEAT):
        kept = view.gather(1, places)
        scores.index_fill_(0, upload(np.unique(rows), scores.device), -torch.inf)
        view.scatter_(1, places, kept.zero_() if edit == Edit.FORCE else kept)
    else:
        amounts = upload((-by if edit == Edit.SUBTRACT else by).astype(np.float32), scores.device).expand_as(places)
        if edit == Edit.SCALE:
            old = view.gather(1, places)
            view.scatter_(1, places, torch.where(old < 0, old * amounts, old / amounts))
        elif edit == Edit.SUBTRACT_ONCE:
            view.scatter_(1, places, view.gather(1, places) - amounts)
        else:
            view.scatter_add_(1, places, amounts)


class _Sequences:
    """Token sequences that no row may complete. A step's work does not grow with their number."""

    def __init__(self, sequences: Iterable[np.ndarray]) -> None:
        self._ends: dict[bytes, set[int]] = defaultdict(set)  # by the tokens before the last
        for sequence in sequences:
            self._ends[sequence[:-1].tobytes()].add(int(sequence[-1]))
        self._always = np.array(list(self._ends.pop(b"", ())), np.int64)
        self._sizes = sorted(set(map(len, self._ends)))

    def list_edits(self, edits: Edits, search: Search, rows: np.ndarray) -> None:
        edits.add(Edit.BAN, rows, self._always)
        if not self._sizes:
            return
        histories = search.histories(self._sizes[-1] // search.prompt.itemsize).astype(search.prompt.dtype)
        banned = [
            (row, token)
            for row, recent in enumerate(map(np.ndarray.tobytes, histories), rows[0, 0])
            for size in self._sizes
            if size <= len(recent)
            for token in self._ends.get(recent[-size:], ())
        ]
        if banned:
            edits.add(Edit.BAN, *np.array(banned).T)


class Penalties:
    """One request's."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._asked = asked = search.job.penalties
        self._repetition = asked.repetition if asked.HasField("repetition") else 1.0
        self._in_prompt = np.unique(search.prompt) if self._repetition != 1 else None
        self._bias = (np.array(list(asked.logit_bias), np.int64), np.array(list(asked.logit_bias.values())))
        self._stops, self._suppressed, self._allowed = (
            np.array(list(ids), np.int64) for ids in (search.stop_tokens, asked.suppress_tokens, asked.allowed_tokens)
        )
        bad = [list(one.ids) for one in asked.bad_sequences if len(one.ids) > 1 or set(one.ids) - search.stop_tokens]
        banned = [np.array(ids, search.prompt.dtype) for ids in bad]
        if 0 < asked.no_repeat_ngram_size <= len(search.prompt):  # so that no step searches the prompt
            banned += list(np.lib.stride_tricks.sliding_window_view(search.prompt, asked.no_repeat_ngram_size))
        self._banned = _Sequences(banned)
        self.idle = not search.job.forced and not any(
            (
                self._repetition != 1,
                asked.presence,
                asked.frequency,
                asked.logit_bias,
                bad,
                asked.no_repeat_ngram_size,
                asked.suppress_tokens,
                asked.allowed_tokens,
                asked.HasField("forced_first_token"),
                asked.HasField("forced_last_token"),
            )
        )

    def list_edits(self, edits: Edits, first_row: int) -> None:
        search, asked = self._search, self._asked
        length = search.output.length
        if self.idle and length >= search.min_tokens:
            return
        rows, output = first_row + np.arange(search.rows)[:, None], search.output.filled
        edits.add(Edit.BIAS, rows, *self._bias)
        if self._in_prompt is not None:
            edits.add(Edit.SCALE, rows, self._in_prompt, self._repetition)
            others = self._in_prompt.take(self._in_prompt.searchsorted(output), mode="clip") != output
            edits.add(Edit.SCALE, first_row + others.nonzero()[0], output[others], self._repetition)
        if asked.presence:
            edits.add(Edit.SUBTRACT_ONCE, rows, output, asked.presence)
        if asked.frequency:
            edits.add(Edit.SUBTRACT, rows, output, asked.frequency)
        if size := asked.no_repeat_ngram_size:
            repeating, tokens = _ngram_ends(search.histories(length + size - 1), size)
            edits.add(Edit.BAN, first_row + repeating, tokens)
        self._banned.list_edits(edits, search, rows)
        if length < search.min_tokens:
            edits.add(Edit.BAN, rows, self._stops)
        if length == search.max_tokens - 1 and asked.HasField("forced_last_token"):
            edits.add(Edit.FORCE, rows, np.array(asked.forced_last_token))
        elif length == 0 and asked.HasField("forced_first_token"):
            edits.add(Edit.FORCE, rows, np.array(asked.forced_first_token))
        edits.add(Edit.SUPPRESS, rows, self._suppressed)
        edits.add(Edit.ALLOW, rows, self._allowed)
        if forced := search.forced():
            repeating, tokens = np.array(forced).T
            edits.add(Edit.REPEAT, first_row + repeating, tokens)


def _ngram_ends(histories: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and tokens that would complete an n-gram which the row already has."""
    starts = max(histories.shape[1] - size + 1, 0)
    rows, places = (
        histories[:, :starts] == histories[:, starts : starts + 1] if size > 1 else histories >= 0
    ).nonzero()
    for offset in range(1, size - 1):
        if not len(rows):
            break
        same = histories[rows, places + offset] == histories[rows, starts + offset]
        rows, places = rows[same], places[same]
    return rows, histories[rows, places + size - 1]
