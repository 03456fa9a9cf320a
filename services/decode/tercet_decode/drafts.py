"""Guessing a lone row's next tokens, so that one step can take several.

A draft is only more positions in the step. Each token is still drawn as it would have been, and the draft is kept as
far as it equals what was drawn, so the answer does not change.
"""

from array import array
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

    def propose(self, most: int) -> tuple[list[int], list[Any]]:
        """Up to `most` tokens, and under a grammar the matcher after each."""
        search = self._search
        if search.output.length < self._resume_at:
            return [], []
        matcher = search.matchers.rows[0] if search.matchers else None
        guesses = (matcher and matcher.find_jump_forward_tokens()) or self._continuation()
        tokens, matchers = [], []
        for token in guesses[: min(most, self._length)]:
            if token in search.stop_tokens:
                break
            if matcher:
                matcher = matcher.fork()
                if not matcher.accept_token(token):
                    break
                matchers.append(matcher)
            tokens.append(token)
        return tokens, matchers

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
                return array("i", seen[found + match * size :][: _LONGEST * size]).tolist()
        return []
