"""Where the recurrent state of each of a group's rows lies."""

import numpy as np

from tercet_core.batch import Carry


class States:
    """A state is a list of pages. A step reads one and writes another or the same, so a fork copies nothing apart."""

    def __init__(self, prompt: list[int], more: list[int], rows: int, forks: bool) -> None:
        """`prompt` is the prompt's state, and `more` the rest of the pages that `states_held` counts."""
        self.pages = more
        held = np.array(prompt + more, np.int32).reshape(-1, len(prompt))
        self._current = held[[0] * rows]
        self._next, self._after = held[-rows:], held[:rows] if forks else held[-rows:]

    def advance(self) -> Carry:
        """For a step that adds a token to each row."""
        carry = Carry(self._current, self._next)
        self._current, self._next, self._after = self._next, self._after, self._next
        return carry

    def fork(self, parents: np.ndarray) -> None:
        self._current = self._current[parents]

    def keep(self, rows: np.ndarray) -> None:
        self._current, self._next, self._after = self._current[rows], self._next[rows], self._after[rows]
