"""Choosing every row's next token on the device, without waiting for it."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tercet_common.errors import InternalError, InvalidRequestError
from tercet_core.devices import download, upload
from tercet_core.kernels.sampling import draw
from tercet_core.kernels.scores import best, mask, score
from tercet_core.logprobs import Alternatives
from tercet_core.runner import Runner
from tercet_decode.beams import Beams
from tercet_decode.grammars import fill_masks
from tercet_decode.group import Group, State
from tercet_decode.penalties import Edits
from tercet_decode.sampling import Sampling
from tercet_decode.search import Picks, Search

Raw = Callable[[Tensor, Tensor], Tensor]
"""The model's own log-probabilities, by row and token."""
_MOST_SORTED = 1024  # a larger top-k is found apart, or every other row would be sorted as far


def _cohort(group: Group) -> tuple[int, int]:
    """Beam searches of one shape are ranked together. All other rows come before them."""
    return (group.search.rows, len(group.search.stops)) if isinstance(group.search, Beams) else (0, 0)


class Selector:
    def __init__(self, runner: Runner, vocabulary: int, fail: Callable[[int, BaseException], None]) -> None:
        self._runner = runner
        self._device = runner.device
        self._vocabulary = vocabulary
        self._fail = fail

    def warm_up(self) -> None:
        """Compile the kernels, and have torch load its own."""
        source = torch.zeros(2, dtype=torch.int64, device=self._device)
        scores, _ = score(self._runner.logits(self._runner.final_rows[source]), source, 1, self._vocabulary)
        mask(scores, source, source.new_full((2, self._mask_words()), -1, dtype=torch.int32))
        draw(scores, scores.new_ones(2, 3), source.new_zeros(2, 3, dtype=torch.int32))
        tokens = best(scores[None], scores.new_zeros(1, 2), 4)[2]
        torch.searchsorted(source[None], tokens).argsort(stable=True)

    def launch(self, groups: list[Group], hidden: Tensor | None) -> Callable[[], list[Picks]]:
        """Sorts `groups` into the order of their rows. Call the result, for their picks, once the device is done."""
        groups.sort(key=_cohort)
        firsts = list(accumulate((group.search.scored for group in groups), initial=0))
        logits, sources = self._logits(groups, hidden)
        plain = sum(group.search.scored for group in groups if isinstance(group.search, Sampling))
        scores, lse = score(logits, sources, plain, self._vocabulary)
        self._constrain(groups, firsts, scores)

        def raw(rows: Tensor, tokens: Tensor) -> Tensor:
            return logits[sources[rows], tokens] - lse[rows]

        readers, start = [], 0
        for (width, _), cohort in groupby(groups, key=_cohort):
            searches = [group.search for group in cohort]
            rows = slice(firsts[start], firsts[start + len(searches)])
            if width:
                readers.append(self._rank(cast(list[Beams], searches), scores, rows, raw))
            else:
                readers.append(self._draw(cast(list[Sampling], searches), scores[rows], raw))
            start += len(searches)

        listed, alternatives = [], None
        for group, first in zip(groups, firsts, strict=False):
            group.chosen_at = first
            listed.append(range(first, first + group.search.scored * bool(group.search.top)))
        if any(listed):
            wanted = upload(np.array([row for some in listed for row in some]), self._device)
            logprobs = logits[sources[wanted], : self._vocabulary] - lse[wanted, None]
            alternatives = Alternatives(logprobs, max(group.search.top or 0 for group in groups))

        def read() -> list[Picks]:
            picks = [one for reader in readers for one in reader()]
            if alternatives:
                for one, first in zip(picks, accumulate(map(len, listed), initial=0), strict=False):
                    one.alternatives, one.first_alternative = alternatives, first
            return picks

        return read

    def _logits(self, groups: Sequence[Group], hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """The logits, and each row's place in them. All rows of a joining group start from its prompt's last row."""
        sources: list[int] = []
        pages: list[int] = []
        for group in groups:
            if group.state == State.JOINING:
                sources += [len(pages) + (0 if hidden is None else len(hidden))] * group.search.rows
                pages.append(group.pages[-1])
            else:
                sources += group.hidden_rows or ()
        both = upload(np.array(sources + pages), self._device)
        if pages:
            joining = self._runner.final_rows[both[len(sources) :]]
            hidden = joining if hidden is None else torch.cat([hidden, joining])
        assert hidden is not None
        return self._runner.logits(hidden), both[: len(sources)]

    def _constrain(self, groups: Sequence[Group], firsts: Sequence[int], scores: Tensor) -> None:
        """Built-in processors, then registered ones, then the grammar, which thus has the last word."""
        edits, matchers, timed = Edits(), [], []
        masked: list[int] = []
        for group, first in zip(groups, firsts, strict=False):
            group.penalties.list_edits(edits, first)
        edits.apply(scores)
        for group, first in zip(groups, firsts, strict=False):
            search = group.search
            if search.processors:
                self._process(search, scores[first : first + search.rows])
            if search.matchers and search.output.length >= search.unmatched:
                own = search.matchers.rows[: search.live] + search.draft_matchers
                if search.has_own_rules:
                    timed.append((search.attempt, search.matchers, own, first))
                else:
                    masked += range(first, first + len(own))
                    matchers += own
        if not masked and not timed:
            return
        count = len(masked) + sum(len(own) for _, _, own, _ in timed)
        bits = torch.empty(count, self._mask_words(), dtype=torch.int32, pin_memory=scores.is_cuda)
        if masked:
            fill_masks(matchers, bits[: len(masked)])
        for attempt, owner, own, first in timed:
            try:
                owner.fill_timed(own, bits[len(masked) :])
            except InvalidRequestError as error:
                self._fail(attempt, error)
            masked += range(first, first + len(own))
        mask(scores, upload(np.array(masked), self._device), bits.to(self._device, non_blocking=True))

    def _mask_words(self) -> int:
        return math.ceil(self._runner.model.width / 32)

    def _process(self, search: Search, scores: Tensor) -> None:
        for name, processor in search.processors:
            try:
                processor(scores[: search.live, : self._runner.model.width], search.histories()[: search.live])
            except Exception as error:
                message = f"The logits processor {name} raised {type(error).__name__}: {error}"
                self._fail(search.attempt, InternalError(message, "logits_processors"))
                break
        scores.nan_to_num_(nan=-math.inf, posinf=1e30, neginf=-math.inf).clamp_(max=1e30)
        scores[:, self._vocabulary :] = -math.inf

    def _draw(self, searches: list[Sampling], scores: Tensor, raw: Raw) -> Callable[[], list[Picks]]:
        counts = [search.scored for search in searches]
        knobs = upload(np.array([search.knobs for search in searches], np.float32).repeat(counts, axis=0), self._device)
        keys = np.array(
            [
                (*seed, search.output.length + ahead)
                for search in searches
                for seed in search.seeds
                for ahead in range(len(search.draft) + 1)
            ],
            np.int32,
        )
        if any(search.has_floor for search in searches):
            self._set_floors(searches, scores, knobs)
        tokens = draw(scores, knobs, upload(keys, self._device)).clamp_(max=self._vocabulary - 1)
        self._runner.chosen[0, : len(tokens)] = tokens
        rows = torch.arange(len(tokens), device=self._device)
        results = [download(result) for result in (tokens, scores[rows, tokens], raw(rows, tokens))]

        def read() -> list[Picks]:
            tokens, scores, logprobs = (result.tolist() for result in results)
            spans = zip(accumulate(counts, initial=0), accumulate(counts), strict=False)
            return [Picks(tokens[start:end], scores[start:end], logprobs[start:end]) for start, end in spans]

        return read

    def _set_floors(self, searches: list[Sampling], scores: Tensor, knobs: Tensor) -> None:
        """Top-k and min-p each come down to a least score."""
        asked = [search.job.sampling if search.has_floor else None for search in searches for _ in range(search.scored)]
        given = [(row, one.top_k, one.min_p, one.top_p) for row, one in enumerate(asked) if one]
        places, top_k, min_p, top_p = np.array(given).T
        top_k[top_k > min(_MOST_SORTED, self._vocabulary - 1)] = 0
        rows, kth = upload(np.array([places, top_k], np.int64), self._device)
        scores, temperature = scores[rows], knobs[rows, :1]
        top = best(scores[:, None], torch.zeros_like(temperature), max(int(top_k.max()), 1))[0]
        by_k = top.gather(1, (kth[:, None] - 1).clamp(min=0)).masked_fill(kth[:, None] == 0, -math.inf)
        start = 0
        for search in (search for search in searches if search.has_floor):
            own, start = slice(start, start + search.scored), start + search.scored
            if _MOST_SORTED < search.job.sampling.top_k < self._vocabulary:
                by_k[own] = scores[own].kthvalue(scores.shape[1] + 1 - search.job.sampling.top_k, keepdim=True).values
        by_p = top[:, :1] + temperature * upload(min_p.astype(np.float32), self._device)[:, None].log()
        least = torch.maximum(by_k, by_p)
        knobs[rows, 2:] = least.nextafter(torch.full_like(least, -math.inf))
        if ((min_p > 0) & (top_p < 1)).any():
            # The nucleus is a share of what top-k leaves, before min-p takes more away.
            weights = ((scores - top[:, :1]) / temperature).exp()
            before, after = ((weights * (scores >= floor)).sum(1, keepdim=True) for floor in (by_k, least))
            knobs[rows, 1:2] *= before / after

    def _rank(self, searches: list[Beams], scores: Tensor, rows: slice, raw: Raw) -> Callable[[], list[Picks]]:
        width = searches[0].rows
        so_far = upload(np.stack([search.scores for search in searches]), self._device)
        values, parents, tokens = best(scores[rows].view(len(searches), width, -1), so_far, searches[0].candidates)
        tokens.clamp_(max=self._vocabulary - 1)  # a dead row needs some token that the model knows
        candidates = torch.stack([tokens, parents])
        survivors = candidates[:, :, :width]
        if len(searches[0].stops):
            stops = upload(np.stack([search.stops for search in searches]), self._device)
            stopped = torch.searchsorted(stops, tokens, right=True) - torch.searchsorted(stops, tokens)
            kept = stopped.argsort(stable=True)[:, :width]
            survivors = candidates.gather(2, kept.expand(2, -1, -1))
        self._runner.chosen[:, rows] = survivors.flatten(1)
        firsts = torch.arange(rows.start, rows.stop, width, device=self._device)[:, None]
        results = [download(result) for result in (tokens, values, raw(firsts + parents, tokens), parents)]
        return lambda: [Picks(*one) for one in zip(*results, strict=True)]
