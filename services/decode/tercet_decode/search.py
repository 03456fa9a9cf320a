"""What sampling and beam search share: each row's history, grammar matcher and stop state, which fork together."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tercet_common.errors import InternalError, InvalidRequestError, TercetError
from tercet_core.logprobs import Alternatives
from tercet_decode.grammars import Matchers
from tercet_decode.tails import Table
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb


@dataclass(slots=True)
class Picks:
    """What the device chose for a search: one entry a row, or for beams one a candidate, best first."""

    tokens: Any
    scores: Any  # after penalties and masks; for beams, summed over the whole output
    logprobs: Any  # the model's own
    parents: Any = None
    alternatives: Alternatives | None = None
    first_alternative: int = 0


class StopStrings:
    def __init__(self, strings: Sequence[str], pieces: Sequence[bytes]) -> None:
        self._strings = [string.encode() for string in strings]
        self._kept = max(map(len, self._strings))
        self._pieces = pieces

    def advance(self, recent: bytes, token: int) -> tuple[bytes, bool]:
        """Take the end of a row's text. Return the new end, and whether the token completes a stop string."""
        text = recent + self._pieces[token]
        found = any(text.find(string, max(len(recent) - len(string) + 1, 0)) >= 0 for string in self._strings)
        return text[-self._kept :], found


class Search:
    forks: ClassVar[bool] = False
    """Whether a row may go on from another. If not, rows only leave."""

    def __init__(self, attempt: int, job: pb.Job, rows: int, pieces: Sequence[bytes], grammar: Any) -> None:
        self.attempt = attempt
        self.job = job
        self.rows = rows
        self.live = rows
        """Rows from here on are dead. They are still computed, and never returned."""
        self.max_tokens = job.max_tokens
        self.min_tokens = job.stops.min_tokens
        self.stop_tokens = frozenset(job.stops.tokens)
        self.top = job.logprobs if job.HasField("logprobs") else None
        self.processors: list[tuple[str, Callable[..., None]]] = []
        self.done = False
        self.draft: list[int] = []
        """Guessed tokens in the step in flight. Each has a further row of scores, and under a grammar a matcher."""
        self.draft_matchers: list[Any] = []
        self.pieces = pieces

        tokens = np.array(job.prompt.tokens, np.int32)
        asked, resumed = np.split(tokens, [len(tokens) - job.resumed])
        self.prompt = np.array([job.start_token], np.int32) if job.HasField("start_token") else asked
        """What the output grows from."""
        self.output = Table(rows)
        ebnf, tag = job.grammar.ebnf, _unescaped(job.grammar.structural_tag)
        self.matchers = Matchers(grammar, rows, job.stops.tokens, "max_tokens" in ebnf + tag) if grammar else None
        self.has_own_rules = bool(ebnf) or '"grammar"' in tag
        """Whether the grammar has rules that the user wrote."""
        self.unmatched = int(job.penalties.HasField("forced_first_token"))
        """How many of the first tokens bypass the grammar."""
        self._stop_strings = StopStrings(job.stops.strings, pieces) if job.stops.strings else None
        self._recent = [b""] * rows
        for token in resumed.tolist():
            self._retrace([token])

    @property
    def scored(self) -> int:
        """Its rows of scores in the step in flight."""
        return self.rows + len(self.draft)

    def forced(self) -> Sequence[tuple[int, int]]:
        """Rows that must now repeat a token of an earlier attempt, with the token."""
        raise NotImplementedError

    def commit(self, picks: Picks, reports: list[pb.Tokens]) -> np.ndarray | None:
        """Take in a step's choice. Return the row that each row now comes from, unless that is itself."""
        raise NotImplementedError

    def needs_host(self) -> bool:
        """Whether the device cannot tell from its own selection how the rows go on."""
        return bool(self.draft)

    def so_far(self) -> list[pb.Tokens]:
        """What an attempt under other frequencies needs, beside the router's journal, to go on from here."""
        raise NotImplementedError

    def last_tokens(self) -> list[int]:
        return self.output.filled[:, -1].tolist() if self.output.length else [int(self.prompt[-1])] * self.rows

    def histories(self, last: int | None = None) -> np.ndarray:
        """[rows, length]: prompt and output, or their `last` tokens."""
        output = self.output.filled
        prompt = self.prompt
        if last is not None:
            prompt = prompt[max(len(prompt) + output.shape[1] - last, 0) :]
            output = output[:, max(output.shape[1] - last, 0) :]
        return np.concatenate([np.broadcast_to(prompt, (self.rows, len(prompt))), output], axis=1, dtype=np.int64)

    def _retrace(self, tokens: list[int]) -> None:
        """Give each row a token that an earlier attempt chose for it."""
        rows, live = range(self.live), tokens[: self.live]
        self._spell(rows, live)
        self._advance(rows, live, rows)
        self.output.append(tokens)

    def _spell(self, parents: Sequence[int], tokens: Sequence[int]) -> list[bool]:
        """Whether each token completes a stop string. `_advance` then picks from the texts that this leaves."""
        if not self._stop_strings:
            return [False] * len(tokens)
        advanced = [
            self._stop_strings.advance(self._recent[row], token) for row, token in zip(parents, tokens, strict=True)
        ]
        self._recent = [recent for recent, _ in advanced]
        return [found and self.output.length >= self.min_tokens for _, found in advanced]

    def _advance(self, parents: Sequence[int], tokens: Sequence[int], kept: Sequence[int]) -> None:
        """Go on with these tokens, which were entries `kept` of those spelled."""
        if self._stop_strings:
            self._recent = [self._recent[entry] for entry in kept]
        if self.matchers and self.output.length >= self.unmatched:
            self.matchers.advance(parents, tokens)

    def _logprob(self, picks: Picks, entry: int, row: int) -> api.Logprob:
        top = picks.alternatives.of(picks.first_alternative + row, self.top) if picks.alternatives and self.top else []
        return api.Logprob(token=picks.tokens[entry], logprob=picks.logprobs[entry], top=top)

    def _dead_end(self, picks: Picks) -> TercetError:
        if np.isnan(picks.logprobs).any():
            return InternalError("The model's logits are not numbers.")
        return InvalidRequestError(
            f"No token is left to choose after {self.output.length} tokens: between them, the grammar, the logits "
            "processors and the bans rule out every one."
        )


def _unescaped(tag: str) -> str:
    """To search it for names: JSON may write any of their letters as an escape."""
    return re.sub(r"\\u00([5-7][0-9a-fA-F])", lambda escape: chr(int(escape[1], 16)), tag)
