"""Beam search, by transformers' rules. The device ranks the candidates; this keeps the finished ones and ends it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tercet_decode.search import Picks, Search
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb


class _Trail(NamedTuple):
    """A beam's logprobs, last first. Beams share what they have in common."""

    logprob: api.Logprob
    earlier: "_Trail | None"


@dataclass(slots=True)
class _Beam:
    score: float
    tokens: list[int]
    trail: _Trail | None
    reason: "api.FinishReason" = api.UNFINISHED

    def report(self, start: int = 0, **fields: Any) -> pb.Tokens:
        tokens = self.tokens[start:]
        logprobs = _unwind(self.trail, len(tokens))
        return pb.Tokens(tokens=tokens, logprobs=logprobs, finish_reason=self.reason, score=self.score, **fields)


class Beams(Search):
    forks = True

    def __init__(self, attempt: int, job: pb.Job, pieces: Sequence[bytes], grammar: Any) -> None:
        super().__init__(attempt, job, job.beams.width, pieces, grammar)
        self.live = 1
        self.scores = np.full(self.rows, -np.inf, np.float32)
        self.scores[0] = 0
        self.stops = np.array(sorted(self.stop_tokens), np.int64)
        self.candidates = max(2, 1 + len(self.stops)) * self.rows
        """Enough that every row can go on, even if each one's stop tokens rank first."""
        self._trails: list[_Trail | None] = [None]
        self._finished: dict[object, _Beam] = {}  # best first
        self._agreed = 0  # tokens already reported
        self._delivered = job.forced[0].ids[:] if job.forced else []
        self._earlier: list[list[int]] = []  # [length, rows]: the tokens of the live beams that it took over
        self._take_over([beam for beam in job.so_far if self._fits_delivered(beam)])

    def so_far(self) -> list[pb.Tokens]:
        live = zip(self.output.filled[: self.live].tolist(), self.scores.tolist(), strict=False)
        trails = self._trails if self.top is not None else [None] * self.live
        beams = [_Beam(score, tokens, trail) for (tokens, score), trail in zip(live, trails, strict=True)]
        return [beam.report() for beam in (*beams, *self._finished.values())]

    def _fits_delivered(self, beam: pb.Tokens) -> bool:
        ends_early = beam.finish_reason and len(beam.tokens) <= len(self._delivered)
        return not ends_early and beam.tokens[: len(self._delivered)] == self._delivered[: len(beam.tokens)]

    def _take_over(self, reports: list[pb.Tokens]) -> None:
        """The beams keep their scores, and the first steps only compute their keys and values again."""
        beams = [_Beam(one.score, one.tokens[:], _wind(one.logprobs), one.finish_reason) for one in reports]
        if not (live := [beam for beam in beams if not beam.reason]):
            return
        self.live, self._trails = len(live), [beam.trail for beam in live]
        self.scores[: self.live] = [beam.score for beam in live]
        self._earlier = np.array([live[row % self.live].tokens for row in range(self.rows)]).T.tolist()
        self._finished = {self._key(beam.tokens): beam for beam in beams if beam.reason}

    def needs_host(self) -> bool:
        return self._stop_strings is not None or self.output.length < len(self._earlier)

    def forced(self) -> Sequence[tuple[int, int]]:
        place = self.output.length
        return [(row, self._delivered[place]) for row in range(self.live)] if place < len(self._delivered) else ()

    def commit(self, picks: Picks, reports: list[pb.Tokens]) -> np.ndarray | None:
        if self.output.length < len(self._earlier):
            self._retrace(self._earlier[self.output.length])
            return None
        if np.isnan(picks.scores[0]) or np.isnan(picks.logprobs[0]):
            raise self._dead_end(picks)
        length, viable = self.output.length + 1, int(np.isfinite(picks.scores).sum())
        stopped = self._stopped(picks, viable)
        ending = stopped | (length == self.max_tokens)
        if len(best_ending := np.flatnonzero(ending[: min(self.rows, viable)])):
            self._finish(picks, best_ending, stopped)

        # Without stop strings, these are the survivors that the device has already gone on with.
        kept = np.argsort(ending, kind="stable")[: self.rows]
        alive = kept[~ending[kept] & (kept < viable)]
        if not len(alive) or self._cannot_improve(picks.scores[alive[0]], length):
            if not self._finished:
                raise self._dead_end(picks)
            self._report_all(reports)
            return None

        self.live, parents = len(alive), picks.parents[kept]
        self.scores = picks.scores[kept]
        self.scores[self.live :] = -np.inf
        if self.top is not None:
            self._trails = [self._trail(picks, entry) for entry in alive]
        self._advance(picks.parents[alive].tolist(), picks.tokens[alive].tolist(), alive.tolist())
        self.output.fork(parents, length - 1)
        self.output.append(picks.tokens[kept])
        if self.job.stream:
            self._report_agreed(reports)
        return parents

    def _stopped(self, picks: Picks, viable: int) -> np.ndarray:
        """Whether each candidate stops. Stop strings are sought only until enough candidates are known to go on."""
        stopped = self.stops.searchsorted(picks.tokens, "right") > self.stops.searchsorted(picks.tokens)
        if not self._stop_strings:
            return stopped
        recent, count = self._recent, self.rows
        while True:
            self._recent, count = recent, min(2 * count, viable)
            stopped[:count] |= np.array(self._spell(picks.parents[:count], picks.tokens[:count]), bool)
            if count == viable or count - stopped[:count].sum() >= self.rows:
                return stopped

    def _trail(self, picks: Picks, entry: int) -> _Trail | None:
        parent = picks.parents[entry]
        return None if self.top is None else _Trail(self._logprob(picks, entry, parent), self._trails[parent])

    def _finish(self, picks: Picks, entries: np.ndarray, stopped: np.ndarray) -> None:
        scores = self._penalised(picks.scores[entries], self.output.length + 1).tolist()
        sequences = np.column_stack([self.output.filled[picks.parents[entries]], picks.tokens[entries]]).tolist()
        for entry, score, tokens in zip(entries.tolist(), scores, sequences, strict=True):
            key = self._key(tokens)
            if key not in self._finished or score > self._finished[key].score:
                reason = api.STOP if stopped[entry] else api.LENGTH
                self._finished[key] = _Beam(score, tokens, self._trail(picks, entry), reason)
        self._finished = dict(sorted(self._finished.items(), key=lambda item: -item[1].score)[: self.rows])

    def _key(self, tokens: list[int]) -> object:
        """A grammar often leaves several ways to spell one text, which then takes one place."""
        if not self.matchers:
            return object()
        return b"".join([self.pieces[token] for token in tokens if token not in self.stop_tokens])

    def _penalised(self, scores: Any, length: int) -> Any:
        return np.float64(scores) / np.float64(length) ** self.job.beams.length_penalty

    def _cannot_improve(self, best_live: float, length: int) -> bool:
        beams = self.job.beams
        if len(self._finished) < self.rows:
            return False
        if beams.early_stopping == api.Beams.WHEN_FULL:
            return True
        if beams.early_stopping == api.Beams.NEVER and beams.length_penalty > 0:
            length = self.max_tokens
        return self._penalised(best_live, length) <= next(reversed(self._finished.values())).score

    def _report_agreed(self, reports: list[pb.Tokens]) -> None:
        """Report what every candidate, live or finished, begins with: no later step can take that back."""
        live, end = self.output.filled[: self.live], self._agreed
        while end < live.shape[1] and (live[:, end] == live[0, end]).all():
            if any(len(done.tokens) <= end + 1 or done.tokens[end] != live[0, end] for done in self._finished.values()):
                break
            end += 1
        if end > self._agreed:
            logprobs = _unwind(self._trails[0], live.shape[1] - self._agreed)[: end - self._agreed]
            reports.append(
                pb.Tokens(attempt=self.attempt, tokens=live[0, self._agreed : end].tolist(), logprobs=logprobs)
            )
            self._agreed = end

    def _report_all(self, reports: list[pb.Tokens]) -> None:
        self.done = True
        for choice, done in enumerate(list(self._finished.values())[: self.job.n]):
            reports.append(done.report(0 if choice else self._agreed, attempt=self.attempt, choice=choice))


def _wind(logprobs: Sequence[api.Logprob]) -> _Trail | None:
    trail = None
    for logprob in logprobs:
        trail = _Trail(logprob, trail)
    return trail


def _unwind(trail: _Trail | None, count: int) -> list[api.Logprob]:
    """The last `count` logprobs, in order."""
    logprobs: list[api.Logprob] = []
    while trail and len(logprobs) < count:
        logprobs.append(trail.logprob)
        trail = trail.earlier
    return logprobs[::-1]
