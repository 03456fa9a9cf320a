"""Guessing a lone row's next tokens, so that one step can take several.

A draft is only more positions in the step. Each token is still drawn as it would have been, and the draft is kept as
far as it equals what was drawn, so the answer does not change.
"""

from array import array
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from tercet_decode.search import Search

_MATCHES = (8, 3)  # how many of the last tokens must have occurred before; the longer is tried first
_LONGEST = 15
_LONGEST_PAUSE = 64


class Drafter:
    def __init__(self, search: Search) -> None:
        self._search = search
        self._seen = bytearray(search.prompt.tobytes())
        self._length = 3
        self._pause = 1
        self._resume_at = 0
        self._proposal: tuple[int, bool] = (-1, False)  # the output's length at the last one, and if it had a token

    def propose(self, most: int) -> tuple[list[int], list[Any]]:
        """Up to `most` tokens, and under a grammar the matcher after each."""
        length = self._search.output.length
        if length < max(self._resume_at, self._search.min_tokens):
            return [], []
        guesses = list(islice(self._guesses(), min(most, self._length, self._search.max_tokens - length - 1)))
        self._proposal = (length, bool(guesses))
        return [token for token, _ in guesses], [matcher for _, matcher in guesses if matcher]

    def has_guess(self) -> bool:
        length, guessed = self._proposal
        return guessed if length == self._search.output.length else bool(self.propose(1)[0])

    def _guesses(self) -> Iterator[tuple[int, Any]]:
        """The text that the grammar forces, or else a continuation as far as the grammar allows it."""
        search, matchers = self._search, self._search.matchers
        matcher = matchers.rows[0] if matchers else None

        def forced() -> int | None:
            return matchers.forced_token(matcher, search.pieces) if matchers and matcher else None

        first = forced()
        for token in self._continuation() if first is None else chain([first], iter(forced, None)):
            if token in search.stop_tokens:
                return
            if matchers and matcher and not matchers.accept(matcher := matcher.fork(), token):
                return
            yield token, matcher

    def learn(self, drafted: int, kept: int) -> None:
        """Drafts grow while they are right, and after each miss in a row the pause doubles."""
        self._length = min(2 * self._length, _LONGEST) if kept == drafted else max(kept + 1, self._length // 2)
        self._pause = 1 if kept else min(2 * self._pause, _LONGEST_PAUSE)
        self._resume_at = self._search.output.length + self._pause - 1

    def _continuation(self) -> list[int]:
        """What followed the last tokens where they last occurred, in the prompt or the output."""
        search, seen, size = self._search, self._seen, self._search.prompt.itemsize
        seen += search.output.filled[0, len(seen) // size - len(search.prompt) :].tobytes()
        for match in _MATCHES:
            found = seen.rfind(seen[-match * size :], 0, len(seen) - size)
            if found >= 0 and found % size == 0:
                return array("i", seen[found + match * size : found + (match + _LONGEST) * size]).tolist()
        return []
