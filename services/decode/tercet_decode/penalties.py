"""The built-in processors, in transformers' order.

The host knows every row's history by the time scores are edited, so it lists the places to change, and the device
changes them for the whole batch with one operation a kind.
"""

from collections import defaultdict
from enum import IntEnum
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tercet_core.devices import upload
from tercet_decode.search import Search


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

    def add(self, edit: Edit, rows: np.ndarray, tokens: np.ndarray, amounts: np.ndarray | float = 0.0) -> None:
        """The three broadcast together."""
        if np.size(tokens):
            self._listed[edit].append([array.ravel() for array in np.broadcast_arrays(rows, tokens, amounts)])

    def apply(self, scores: Tensor) -> None:
        flat = scores.view(-1)
        for edit, listed in sorted(self._listed.items()):
            rows, tokens, values = (np.concatenate(column) for column in zip(*listed, strict=True))
            places = upload(rows * scores.shape[1] + tokens, scores.device)
            if edit in (Edit.BAN, Edit.SUPPRESS):
                flat.index_fill_(0, places, -torch.inf)
            elif edit in (Edit.FORCE, Edit.ALLOW, Edit.REPEAT):
                kept = flat[places]
                scores.index_fill_(0, upload(np.unique(rows), scores.device), -torch.inf)
                flat[places] = kept.zero_() if edit == Edit.FORCE else kept
            else:
                amounts = upload(values.astype(np.float32), scores.device)
                if edit == Edit.SCALE:
                    old = flat[places]
                    flat[places] = torch.where(old < 0, old * amounts, old / amounts)
                elif edit == Edit.SUBTRACT_ONCE:
                    flat[places] -= amounts
                else:
                    flat.index_add_(0, places, amounts, alpha=1 if edit == Edit.BIAS else -1)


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
        self._bad = [np.array(list(alike)) for _, alike in groupby(sorted(bad, key=len), key=len)]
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
            edits.add(Edit.SCALE, rows, output, self._repetition)
        if asked.presence:
            edits.add(Edit.SUBTRACT_ONCE, rows, output, asked.presence)
        if asked.frequency:
            edits.add(Edit.SUBTRACT, rows, output, asked.frequency)
        if asked.no_repeat_ngram_size:
            repeating, tokens = _ngram_ends(search.histories(), asked.no_repeat_ngram_size)
            edits.add(Edit.BAN, first_row + repeating, tokens)
        for sequences in self._bad:
            recent = search.histories(sequences.shape[1] - 1)
            if recent.shape[1] == sequences.shape[1] - 1:
                matching, which = (recent[:, None] == sequences[:, :-1]).all(axis=2).nonzero()
                edits.add(Edit.BAN, first_row + matching, sequences[which, -1])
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
