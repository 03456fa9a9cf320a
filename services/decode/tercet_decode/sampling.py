"""Greedy and sampled choices: rows that never fork, and leave the group one by one."""

import hashlib
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tercet_decode.search import Picks, Search
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb

_LEAST_TOP_P = 1e-9  # leaves the likeliest token alone, as any less would, and is not 0 in float32


class Sampling(Search):
    def __init__(self, attempt: int, job: pb.Job, pieces: Sequence[bytes], grammar: Any) -> None:
        super().__init__(attempt, job, job.n, pieces, grammar)
        self.choices = list(range(job.n))
        """The choice in each row."""
        self.knobs = (job.sampling.temperature, max(job.sampling.top_p, _LEAST_TOP_P), -math.inf)
        self.has_floor = job.sampling.temperature > 0 and (job.sampling.top_k > 0 or job.sampling.min_p > 0)
        self.seeds: list[tuple[int, int]] = [
            struct.unpack("<ii", hashlib.blake2b(f"{job.sampling.seed} {choice}".encode(), digest_size=8).digest())
            for choice in self.choices
        ]
        # Only a beam of width 1 has a score: the sum of its tokens' logprobs, as each was when it was first chosen.
        self._sum, self._summed = (job.so_far[0].score, len(job.so_far[0].tokens)) if job.so_far else (0.0, 0)

    def forced(self) -> Sequence[tuple[int, int]]:
        earlier, place = self.job.forced, self.output.length
        if not earlier:
            return ()
        delivered = [earlier[choice].ids for choice in self.choices]
        return [(row, tokens[place]) for row, tokens in enumerate(delivered) if place < len(tokens)]

    def so_far(self) -> list[pb.Tokens]:
        scored = self.job.HasField("score_length_penalty")
        return [pb.Tokens(tokens=self.output.filled[0].tolist(), score=self._sum)] if scored else []

    def commit(self, picks: Picks, reports: list[pb.Tokens]) -> np.ndarray | None:
        if not self.draft:
            return self._commit_token(picks, reports)
        for place, token in enumerate(picks.tokens):
            one = slice(place, place + 1)
            first = picks.first_alternative + place
            self._commit_token(
                Picks([token], picks.scores[one], picks.logprobs[one], None, picks.alternatives, first), reports
            )
            if self.done or self.draft[one] != [token]:
                break
        return None

    def _commit_token(self, picks: Picks, reports: list[pb.Tokens]) -> np.ndarray | None:
        if not math.isfinite(sum(picks.scores)) or math.isnan(sum(picks.logprobs)):
            raise self._dead_end(picks)
        tokens, length, kept = picks.tokens, self.output.length + 1, []
        spelled_stop = self._spell(range(self.rows), tokens)
        if length > self._summed:
            self._sum += picks.logprobs[0]
        for row, choice in enumerate(self.choices):
            report = pb.Tokens(attempt=self.attempt, choice=choice, tokens=tokens[row : row + 1])
            reports.append(report)
            if self.top is not None:
                report.logprobs.append(self._logprob(picks, row, row))
            stops = tokens[row] in self.stop_tokens or spelled_stop[row]
            if not stops and length < self.max_tokens:
                kept.append(row)
                continue
            report.finish_reason = api.STOP if stops else api.LENGTH
            if self.job.HasField("score_length_penalty"):
                report.score = self._sum / length**self.job.score_length_penalty

        self.done = not kept
        if self.done:
            return None
        rows = None
        if len(kept) < self.rows:
            rows = np.array(kept)
            self.rows = self.live = len(kept)
            self.choices, self.seeds = [self.choices[row] for row in kept], [self.seeds[row] for row in kept]
            tokens = [tokens[row] for row in kept]
            self.output.keep(rows)
        self._advance(kept, tokens, kept)
        self.output.append(tokens)
        return rows
